"""The API's end of the long poll: one poll per replica feeds all of its requests."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self
from uuid import uuid4

from xinf.cluster.outbox import Batch
from xinf.cluster.replica import Replica
from xinf.errors import UnavailableError, XinfError
from xinf.model.llm.generation import Ending, GenerationRequest

MAX_UNREAD_CHARS = 2**20


class Generation:
    """An admitted request. Iterate for its text; `ending` is set when the iteration ends.

    A slow reader gets fewer and longer pieces, and holds nobody else up.
    """

    ending: Ending

    def __init__(self, link: "ReplicaLink", request_id: str, name: str | None) -> None:
        self.id = request_id
        self.name = name
        self._link = link
        self._unread = ""
        self._outcome: Ending | XinfError | None = None
        self._has_news = asyncio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not self._unread:
            if isinstance(self._outcome, XinfError):
                raise self._outcome
            if self._outcome is not None:
                self.ending = self._outcome
                raise StopAsyncIteration
            self._has_news.clear()
            await self._has_news.wait()
        text, self._unread = self._unread, ""
        return text

    def close(self) -> None:
        """Stop generating, if it has not ended. Call this when nobody is listening any more."""
        self._link.drop(self, Ending("abort"))

    def receive(self, text: str) -> None:
        if len(self._unread) > MAX_UNREAD_CHARS:
            error = XinfError(f"The client fell more than {MAX_UNREAD_CHARS} characters behind.")
            self._link.drop(self, error)
        else:
            self._unread += text
            self._has_news.set()

    def finish(self, outcome: Ending | XinfError) -> None:
        self._outcome = outcome
        self._has_news.set()


class ReplicaLink:
    """Polls only while it has requests, so an idle model costs nothing."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._caller = uuid4().hex
        self._cursor = 0
        self._generations: dict[str, Generation] = {}
        self._is_polling = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, request: GenerationRequest, name: str | None = None) -> Generation:
        """Returns once the model has admitted the request, and raises if it will not."""
        generation = self._generations[request.id] = Generation(self, request.id, name)
        try:
            await self.replica.submit(self._caller, request)
        except BaseException:
            generation.close()  # after a cancel or a timeout it may have been admitted
            raise
        if not self._is_polling:
            self._is_polling = True
            self._in_background(self._poll_while_needed())
        return generation

    async def abort(self, name: str) -> bool:
        """End the requests with this id or name. Each still gets its text so far."""
        found = [g.id for g in self._generations.values() if name in (g.id, g.name)]
        for request_id in found:
            await self.replica.abort(request_id)
        return bool(found)

    def drop(self, generation: Generation, outcome: Ending | XinfError) -> None:
        if self._generations.pop(generation.id, None) is not None:
            generation.finish(outcome)
            self._in_background(self._abort_quietly(generation.id))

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
            for generation in list(self._generations.values()):
                self.drop(generation, error)
        finally:
            self._is_polling = False

    def _deliver(self, batch: Batch) -> None:
        self._cursor = batch.cursor
        for request_id, text in batch.texts.items():
            if generation := self._generations.get(request_id):
                generation.receive(text)
        for request_id, ending in batch.endings.items():
            if generation := self._generations.pop(request_id, None):
                failed = ending.reason == "error"
                generation.finish(
                    XinfError(ending.error or "The model failed.") if failed else ending
                )

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
