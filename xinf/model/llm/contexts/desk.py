"""A replica's contexts: keeps each one's log, and has the engine compute what an operation needs.

An operation changes a context only once it has succeeded, and the engine's pages are then trimmed
to match. So they never hold more than the log says, and the log alone can replace them.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from xinf.engine.engine import Engine
from xinf.engine.request import Output, Reading, Request
from xinf.errors import InvalidRequestError, XinfError
from xinf.model import tasks
from xinf.model.llm.answer import Answer, Sink
from xinf.model.llm.choice import Choice, finite
from xinf.model.llm.contexts.context import Context
from xinf.model.llm.contexts.operations import (
    DELETED,
    EXPIRED,
    Append,
    Fork,
    Operation,
    Outcome,
    SetMask,
    Truncate,
    gone,
)
from xinf.model.llm.generation import Ending, GenerationRequest
from xinf.model.llm.planner import Planner
from xinf.model.llm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class _AbortedError(Exception):
    pass


@dataclass(eq=False)
class _Slot:
    id: str
    adapter: str | None
    idle_timeout: float
    context: Context = field(default_factory=Context)
    computed_tokens: int = 0
    problem: str | None = None  # why it is gone
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    timer: asyncio.TimerHandle | None = None

    def outcome(self, start: int | None = None) -> Outcome:
        start = self.context.length if start is None else start
        return self.context.outcome(self.computed_tokens, start)


@dataclass(eq=False)
class _Call:
    """An operation under way."""

    id: str
    slot: _Slot
    is_aborted: bool = False
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)


class ContextDesk:
    """Lives on the event loop."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, planner: Planner) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._planner = planner
        self._slots: dict[str, _Slot] = {}
        self._calls: dict[str, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def create(self, context_id: str, adapter: str | None, idle_timeout: float) -> None:
        self._add(_Slot(context_id, adapter, idle_timeout))

    def describe(self, context_id: str) -> Outcome:
        return self._find(context_id).outcome(start=0)

    def delete(self, context_id: str) -> None:
        if slot := self._slots.pop(context_id, None):
            self._end(slot, DELETED)
            if slot.timer:
                slot.timer.cancel()

    def lose_adapter(self, name: str) -> None:
        for slot in self._slots.values():
            if slot.adapter == name:
                self._end(slot, f"its adapter {name!r} was unloaded, so it cannot be rebuilt")

    def start(self, operation: Operation, sink: Sink) -> None:
        """Whatever is wrong with it, apart from a context that is gone, is in its answer."""
        call = self._open(operation.id, operation.context_id)
        self._in_background(self._answer(call, self._perform(call, operation), sink))

    async def generate(self, asked: GenerationRequest, context_id: str, sink: Sink) -> None:
        """Returns once the engine has admitted it."""
        call = self._open(asked.id, context_id)
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        work = self._generate(call, asked, sink, admitted)
        self._in_background(self._answer(call, work, sink, admitted))
        await asyncio.shield(admitted)

    def abort(self, call_id: str) -> None:
        if call := self._calls.get(call_id):
            call.is_aborted = True
            self._engine.abort(call_id)

    def take(self, output: Output) -> None:
        if call := self._calls.get(output.request_id):
            call.outputs.put_nowait(output)

    def _open(self, call_id: str, context_id: str) -> _Call:
        call = self._calls[call_id] = _Call(call_id, self._find(context_id))
        return call

    async def _answer(
        self,
        call: _Call,
        work: Coroutine[Any, Any, Ending],
        sink: Sink,
        admitted: asyncio.Future[None] | None = None,
    ) -> None:
        failure = None
        try:
            async with call.slot.lock:
                ending = await work
        except _AbortedError:
            ending = Ending("abort")
        except XinfError as error:
            failure = error
        except Exception as error:
            logger.exception("An operation on a context failed")
            failure = XinfError(f"The operation failed: {error!r}")
        del self._calls[call.id]
        self._renew(call.slot)
        if failure := gone(call.slot.problem) if call.slot.problem else failure:
            ending = tasks.Answer("error", failure=failure)
        if admitted is not None and not admitted.done():
            if failure:
                admitted.set_exception(failure)
                return
            admitted.set_result(None)
        sink.end(call.id, ending)

    async def _perform(self, call: _Call, operation: Operation) -> Ending:
        slot = call.slot
        match operation:
            case Append():
                return await self._append(call, operation)
            case Fork():
                await self._settle(call)
                fork = _Slot(operation.new_id, slot.adapter, operation.idle_timeout, slot.context)
                with self._engine.parking() as parking:
                    parking.fork(slot.id, self._add(fork).id)
            case Truncate():
                self._commit(slot, slot.context.truncated(operation.length))
            case SetMask():
                masked = slot.context.masked(operation)
                if operation.drop:  # while what the last token sees is still there
                    await self._settle(call)
                self._commit(slot, masked)
        return tasks.Answer("stop", result=slot.outcome())

    async def _append(self, call: _Call, append: Append) -> Ending:
        slot, info = call.slot, self._engine.info
        max_length = self._engine.max_length(slot.context.history)
        context, start = await asyncio.to_thread(
            slot.context.appended, append.content, self._tokenizer, info, max_length
        )
        self._check_room(context, context.length)
        reading, positions = append.reading, []
        if reading is not None:
            positions = context.located(reading, info)
            reading = replace(reading, positions=tuple(sorted(set(positions))))
        with self._rolled_back(slot, start):
            last = await self._compute(call, context, reading) if context.length else Output("")
        self._commit(slot, context)
        found = dict(zip(reading.positions if reading else (), last.predictions, strict=True))
        outcome = replace(slot.outcome(start), predictions=tuple((p, found[p]) for p in positions))
        num_new, num_cached = context.length - start, max(last.num_cached_tokens - start, 0)
        return tasks.Answer("stop", num_new, num_cached, result=outcome)

    async def _generate(
        self, call: _Call, asked: GenerationRequest, sink: Sink, admitted: asyncio.Future[None]
    ) -> Ending:
        slot, context = call.slot, call.slot.context
        choice = await self._plan(slot, asked)
        request = replace(choice.request, id=call.id, logprobs=asked.logprobs)
        outputs = self._submit(call, context, request)
        admitted.set_result(None)
        answer = Answer(asked, [choice], sink)
        tokens: list[int] = []
        logprobs: list[float] = []
        with self._rolled_back(slot, context.length):
            async for output in outputs:
                tokens += output.token_ids
                logprobs += [finite(score.logprob) for score in output.scores]
                if choice.reason is None:
                    answer.write(choice, choice.advance(output, time.monotonic()))
                    if choice.reason is not None:  # by a stop string
                        self._engine.abort(call.id)
        count = choice.completion_tokens
        self._commit(slot, context.extended(tuple(tokens[:count])))
        ending = answer.close()
        counts = {each.name: getattr(ending, each.name) for each in fields(ending)}
        outcome = replace(slot.outcome(context.length), logprobs=tuple(logprobs[:count]))
        return tasks.Answer(**counts, result=outcome)

    async def _plan(self, slot: _Slot, asked: GenerationRequest) -> Choice:
        context = slot.context
        if not context.length:
            raise InvalidRequestError("The context is empty. Append to it first.")
        max_length = self._check_room(context, context.length + 1)
        asked = replace(asked, prompts=(context.history.tokens,), logprobs=None)
        [choice] = await asyncio.to_thread(self._planner.plan, asked, max_length)
        return choice

    async def _settle(self, call: _Call) -> None:
        """Compute whatever is missing, up to the logits after the last token."""
        slot = call.slot
        with self._engine.parking() as parking:
            is_ready = parking.is_ready(slot.id, slot.context.length)
        if slot.context.length and not is_ready:
            with self._rolled_back(slot, slot.context.length):
                await self._compute(call, slot.context, None)
        self._check_wanted(call)

    async def _compute(self, call: _Call, context: Context, reading: Reading | None) -> Output:
        request = Request(call.id, context.history.tokens, max_tokens=0, reading=reading)
        [last] = [output async for output in self._submit(call, context, request)]
        if last.finish_reason == "abort" or call.slot.problem:
            raise _AbortedError
        return last

    def _submit(self, call: _Call, context: Context, request: Request) -> AsyncIterator[Output]:
        self._check_wanted(call)
        slot, history = call.slot, context.history
        self._engine.submit(
            replace(request, context_id=slot.id, history=history, adapter=slot.adapter)
        )
        return self._outputs(call)

    async def _outputs(self, call: _Call) -> AsyncIterator[Output]:
        while True:
            output = await call.outputs.get()
            if output.finish_reason is not None:
                call.slot.computed_tokens += output.num_run_tokens
            if output.finish_reason == "error":
                raise XinfError(output.error or "The model failed.")
            yield output
            if output.finish_reason is not None:
                return

    def _check_wanted(self, call: _Call) -> None:
        if call.is_aborted or call.slot.problem:
            raise _AbortedError

    def _check_room(self, context: Context, length: int) -> int:
        max_length = self._engine.max_length(context.history)
        if length > max_length:
            raise InvalidRequestError(
                f"This takes the context to {length} tokens, and it can have {max_length}. "
                "Truncate it, drop some of its tokens, or launch the model with a larger "
                "--context-length.",
                code="context_length_exceeded",
            )
        return max_length

    @contextmanager
    def _rolled_back(self, slot: _Slot, length: int) -> Iterator[None]:
        """The block computes what follows `length` tokens. If it fails, none of that is kept."""
        self._trim(slot, length)
        with ExitStack() as undo:
            undo.callback(self._trim, slot, length)
            yield
            undo.pop_all()

    def _commit(self, slot: _Slot, context: Context) -> None:
        slot.context = context
        self._trim(slot, context.length)

    def _trim(self, slot: _Slot, length: int) -> None:
        with self._engine.parking() as parking:
            if slot.problem:
                parking.forget(slot.id)
            else:
                parking.trim(slot.id, slot.context.history, length)

    def _add(self, slot: _Slot) -> _Slot:
        self._slots[slot.id] = slot
        self._renew(slot)
        return slot

    def _find(self, context_id: str) -> _Slot:
        if (slot := self._slots.get(context_id)) is None:
            raise gone(EXPIRED)
        if slot.problem:
            raise gone(slot.problem)
        self._renew(slot)
        return slot

    def _renew(self, slot: _Slot) -> None:
        def expire() -> None:
            if not slot.lock.locked():  # or the operation's end renews it
                self.delete(slot.id)

        if slot.timer:
            slot.timer.cancel()
        if slot.id in self._slots:
            slot.timer = asyncio.get_running_loop().call_later(slot.idle_timeout, expire)

    def _end(self, slot: _Slot, problem: str) -> None:
        slot.problem = problem
        self._trim(slot, 0)
        for call in self._calls.values():
            if call.slot is slot:
                self._engine.abort(call.id)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
