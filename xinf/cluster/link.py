"""The API's end of the long poll: one poll per replica feeds all of its requests."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar
from uuid import uuid4

from xinf.cluster.outbox import Batch
from xinf.cluster.replica import Replica
from xinf.errors import UnavailableError, XinfError
from xinf.model.llm.deltas import Delta, coalesce, size_of
from xinf.model.llm.generation import MAX_SCORES, Ending, GenerationRequest
from xinf.model.tasks import Answer, Task

MAX_UNREAD = MAX_SCORES  # characters and log probabilities
MAX_MOVES = 2  # a request that crashes its replica must not go on to crash all of them
_MAX_CALL_BYTES = 8 * 2**20  # of tasks that travel together

T = TypeVar("T")
Request = GenerationRequest | Task[Any]


class Generation:
    """An admitted request. Iterate for its deltas; `ending` is set when the iteration ends.

    A slow reader gets fewer and longer pieces, and holds nobody else up. If its replica is lost
    before any delta has come, `move` has another admit it, and the reader never knows. A task is a
    request with no deltas, whose ending is its `Answer`.
    """

    ending: Ending

    def __init__(
        self,
        request: Request,
        name: str | None = None,
        move: Callable[["Generation"], Coroutine[Any, Any, None]] | None = None,
        on_end: Callable[["Generation"], None] = lambda _: None,
    ) -> None:
        self.id = request.id
        self.name = name
        self.request = request
        self.link: ReplicaLink | None = None  # while a replica has it
        self._move = move
        self._on_end = on_end
        self._attempts = 0
        self._moves_left = MAX_MOVES
        self._moving: asyncio.Task[None] | None = None
        self._unread: list[Delta] = []
        self._unread_size = 0
        self._outcome: Ending | XinfError | None = None
        self._has_news = asyncio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._unread:
            if isinstance(self._outcome, XinfError):
                raise self._outcome
            if self._outcome is not None:
                self.ending = self._outcome
                raise StopAsyncIteration
            self._has_news.clear()
            await self._has_news.wait()
        deltas, self._unread, self._unread_size = self._unread, [], 0
        return deltas

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    async def wait(self) -> Ending:
        async for _ in self:
            pass
        return self.ending

    def close(self) -> None:
        """Stop generating, if it has not ended. Call this when nobody is listening any more."""
        self.finish(Ending("abort"))

    async def abort(self) -> None:
        """Stop generating, but deliver the text so far."""
        self._moves_left = 0
        if self.link is None or self.link.is_admitting(self):
            self.close()
        else:
            await self.link.replica.abort(self.request.id)

    def next_attempt(self) -> Request:
        """Each has an id of its own, so that news of an earlier one is not taken for it."""
        if self._attempts:
            self.request = replace(self.request, id=f"{self.id}.{self._attempts}")
        self._attempts += 1
        return self.request

    def receive(self, deltas: list[Delta]) -> None:
        self._moves_left = 0
        if self._unread_size > MAX_UNREAD:
            behind = f"more than {MAX_UNREAD} characters or log probabilities behind"
            self.finish(XinfError(f"The client fell {behind}."))
        else:
            coalesce(self._unread, deltas)
            self._unread_size += size_of(deltas)
            self._has_news.set()

    def lose_replica(self, error: XinfError) -> None:
        if self._move is not None and self._moves_left and isinstance(error, UnavailableError):
            self._moves_left -= 1
            self._moving = asyncio.create_task(self._finish_on_error(self._move))
        else:
            self.finish(error)

    def finish(self, outcome: Ending | XinfError) -> None:
        if self._outcome is None:
            self._outcome = outcome
            if self.link is not None:
                self.link.drop(self)
            if self._moving is not None:
                self._moving.cancel()
            self._has_news.set()
            self._on_end(self)

    async def _finish_on_error(self, move: Callable[[Self], Coroutine[Any, Any, None]]) -> None:
        try:
            await move(self)
        except XinfError as error:
            self.finish(error)


class ReplicaLink:
    """Polls only while it has requests, so an idle model costs nothing."""

    def __init__(
        self, replica: Replica, explain: Callable[[XinfError], XinfError] = lambda error: error
    ) -> None:
        """`explain` rewords the error of a replica that can no longer be polled."""
        self.replica = replica
        self._explain = explain
        self.last_failure = float("-inf")  # by the event loop's clock
        self._caller = uuid4().hex
        self._cursor = 0
        self._generations: dict[str, Generation] = {}  # by the id of the attempt
        self._admissions: dict[str, asyncio.Future[XinfError | None]] = {}  # those unanswered
        self._unsent: deque[Task[Any]] = deque()
        self._is_sending = self._is_polling = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def load(self) -> int:
        return len(self._generations)

    def is_admitting(self, generation: Generation) -> bool:
        """Whether it is a task that the replica may not have yet, which an abort would miss."""
        return isinstance(generation.request, Task) and generation.request.id in self._admissions

    async def admit(self, generation: Generation) -> None:
        """Returns once the model has admitted the request, and raises if it will not."""
        request = generation.next_attempt()
        self._generations[request.id], generation.link = generation, self
        verdict = self._admissions[request.id] = asyncio.get_running_loop().create_future()
        if isinstance(request, Task):
            self._enqueue(request)
        else:
            self._in_background(self._submit(request))  # so that `fail` can end the wait
        try:
            if error := await verdict:
                raise error
        except BaseException:
            if generation.link is self:
                self.drop(generation)  # after a cancel it may have been admitted
            raise
        finally:
            self._admissions.pop(request.id, None)

    async def ask(self, question: Callable[[Replica], Awaitable[T]]) -> T:
        try:
            return await question(self.replica)
        except UnavailableError:
            self.last_failure = asyncio.get_running_loop().time()
            raise

    def drop(self, generation: Generation) -> None:
        """Forget the request, and have the replica end it."""
        del self._generations[generation.request.id]
        generation.link = None
        self._in_background(self._abort_quietly(generation.request.id))

    def fail(self, error: XinfError) -> None:
        """The replica is lost. Its requests move to another, or end with `error`."""
        self.last_failure = asyncio.get_running_loop().time()
        for request_id, generation in list(self._generations.items()):
            self.drop(generation)
            if not self._answer(request_id, error):
                generation.lose_replica(error)

    def _answer(self, request_id: str, verdict: XinfError | None) -> bool:
        """False if nobody was waiting for it."""
        waiting = self._admissions.pop(request_id, None)
        if waiting is None or waiting.done():
            return False
        # Now, and not when `admit` resumes: until then it could be moved, or be given text.
        if verdict is not None and (generation := self._generations.get(request_id)):
            self.drop(generation)
        waiting.set_result(verdict)
        return True

    async def _submit(self, request: GenerationRequest) -> None:
        try:
            await self.ask(lambda replica: replica.submit(self._caller, request))
        except XinfError as error:
            self._answer(request.id, error)
        else:
            self._answer(request.id, None)
            self._keep_polling()

    def _enqueue(self, task: Task[Any]) -> None:
        self._unsent.append(task)
        if not self._is_sending:
            self._is_sending = True
            self._in_background(self._send_tasks())

    async def _send_tasks(self) -> None:
        """A call costs as much as a small task, so those that arrive during one share the next."""
        try:
            while tasks := self._take_unsent():
                try:
                    refusals = await self.ask(lambda r: r.submit_tasks(self._caller, tasks))
                except XinfError as error:
                    refusals = {task.id: error for task in tasks}
                for task in tasks:
                    self._answer(task.id, refusals.get(task.id))
                if len(refusals) < len(tasks):
                    self._keep_polling()
        finally:
            self._is_sending = False

    def _take_unsent(self) -> list[Task[Any]]:
        tasks, size = [], 0
        while self._unsent and size < _MAX_CALL_BYTES:
            if (task := self._unsent.popleft()).id in self._generations:
                tasks.append(task)
                size += task.num_bytes
            else:  # it has ended already, and `admit` still waits
                self._answer(task.id, None)
        return tasks

    def _keep_polling(self) -> None:
        if not self._is_polling:
            self._is_polling = True
            self._in_background(self._poll_while_needed())

    async def _abort_quietly(self, request_id: str) -> None:
        with suppress(UnavailableError):  # if it is not dead, the lease ends the request
            await self.replica.abort(request_id)

    async def _poll_while_needed(self) -> None:
        try:
            while self._generations:
                try:
                    batch = await self.replica.poll(self._caller, self._cursor)
                except UnavailableError:  # perhaps only the connection; the cursor loses nothing
                    batch = await self.replica.poll(self._caller, self._cursor)
                self._deliver(batch)
        except XinfError as error:
            self.fail(self._explain(error))
        finally:
            self._is_polling = False

    def _deliver(self, batch: Batch) -> None:
        self._cursor = batch.cursor
        for request_id in (*batch.deltas, *batch.endings) if self._admissions else ():
            self._answer(request_id, None)  # the news has overtaken the admission
        for request_id, deltas in batch.deltas.items():
            if generation := self._generations.get(request_id):
                generation.receive(deltas)
        for request_id, ending in batch.endings.items():
            if generation := self._generations.pop(request_id, None):
                generation.link = None
                generation.finish(_outcome(ending))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _outcome(ending: Ending) -> Ending | XinfError:
    if isinstance(ending, Answer) and ending.failure:
        return ending.failure
    return XinfError(ending.error or "The model failed.") if ending.reason == "error" else ending
