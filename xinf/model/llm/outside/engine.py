"""A `TokenEngine` whose tokens come from a child. It runs on the model's event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import asdict

import httpx2

from xinf.engine.engine import EngineStats
from xinf.engine.request import FinishReason, Output, Request, check_request
from xinf.engine.scheduler import Totals
from xinf.errors import InvalidRequestError, LaunchError, OverloadedError, UnavailableError
from xinf.model.llm.outside.answer import Answer
from xinf.model.llm.outside.child import Child
from xinf.model.llm.outside.dialect import Dialect, Progress
from xinf.model.llm.outside.events import EngineError

logger = logging.getLogger(__name__)

_GATHER_SECONDS = 0.01  # for the rest of a step's tokens, which each come on their own connection
_DYING_SECONDS = 3  # from a broken connection to the exit that explains it


class OutsideEngine:
    """The child has at most `max_running` requests. The others wait here, oldest first."""

    def __init__(self, child: Child, dialect: Dialect, max_running: int, max_waiting: int) -> None:
        self.info = dialect.info
        self.child = child
        self.dialect = dialect
        self._max_running = max_running
        self._max_waiting = max_waiting
        self._emit: Callable[[list[Output]], None] = lambda _: None
        self._waiting: dict[str, Answer] = {}
        self._running: dict[str, tuple[Answer, asyncio.Task[None]]] = {}
        self._with_news: dict[str, Answer] = {}
        self._last_outputs: list[Output] = []
        self._flushing: asyncio.TimerHandle | None = None
        self._totals = Totals()
        self._last_progress = 0.0

    def warm_up(self) -> None:
        """Blocks until the engine has really generated. Call it off the event loop."""
        request = Request("warm-up", (0,), max_tokens=2)
        answer = Answer(request, self.info.context_length)
        _, error = asyncio.run(self._generate(answer, on_news=lambda _: None))
        if error or not answer.token_ids:
            raise LaunchError(error or self.child.explain("generated nothing"))

    def start(self, emit: Callable[[list[Output]], None]) -> None:
        self._emit = emit

    def submit(self, request: Request) -> None:
        check_request(request, self.info.context_length, self.info.vocab_size)
        answer = Answer(request, self.info.context_length)
        self.dialect.body(answer.remainder())  # for its refusals
        if self.child.has_ended:
            raise UnavailableError(f"{self.child.name} has died. The model is restarting.")
        if request.id in self._waiting or request.id in self._running:
            raise InvalidRequestError(
                f"The request {request.id!r} is still running. Use another id.", param="request_id"
            )
        held = len(self._waiting) + len(self._running)
        if held >= self._max_running + self._max_waiting:
            raise OverloadedError(
                f"The model's queue is full: it holds {held} requests. Try again shortly."
            )
        if not held:
            self._last_progress = time.monotonic()
        self._waiting[request.id] = answer
        self._admit()

    def abort(self, request_id: str) -> None:
        if request_id in self._running:
            answer, task = self._running[request_id]
            task.cancel()
            self._finish(answer, "abort")
        elif request_id in self._waiting:
            self._finish(self._waiting.pop(request_id), "abort")

    def stats(self) -> EngineStats:
        """The child's pages are its own affair, and a step is a batch of tokens from it."""
        now = time.monotonic()
        # A frozen child can hold up a prompt's tokenizing, and then no request is running.
        busy_since = [self._last_progress] if self._running else self.child.calls_started[:1]
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting),
            used_pages=0,
            cached_pages=0,
            total_pages=0,
            page_size=0,
            step_seconds=max(now - min(busy_since, default=now), 0.0),
            **asdict(self._totals),
        )

    def _admit(self) -> None:
        """After the child's death nothing is admitted: what waits can move to another replica."""
        for request_id, answer in list(self._waiting.items()):
            if len(self._running) == self._max_running or self.child.has_ended:
                return
            if not self._awaits_its_turn(answer.request):
                del self._waiting[request_id]
                self._running[request_id] = answer, asyncio.create_task(self._serve(answer))

    def _awaits_its_turn(self, request: Request) -> bool:
        if request.call_id is None or not self.dialect.takes_turns(request):
            return False
        return any(other.request.call_id == request.call_id for other, _ in self._running.values())

    async def _serve(self, answer: Answer) -> None:
        self._finish(answer, *await self._generate(answer, self._note_news))

    async def _generate(
        self, answer: Answer, on_news: Callable[[Answer], None]
    ) -> tuple[FinishReason, str | None]:
        try:
            while True:
                await self._call(answer, on_news)
                if answer.reason or not answer.has_stopped:
                    return answer.reason or "length", None
                if answer.request.constraint or not answer.has_grown:
                    return "stop", None
                # The engine stopped at a token that does not end this request.
        except EngineError as error:
            trouble = f"failed: {error}"
        except (OSError, httpx2.HTTPError) as error:
            trouble = f"did not answer: {error}"
        except Exception as error:
            logger.exception("Could not read an answer of %s", self.child.name)
            return "error", f"Could not read an answer of {self.child.name}: {error!r}"
        deadline = time.monotonic() + _DYING_SECONDS
        while not self.child.has_ended and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return "error", self.child.explain(trouble)

    async def _call(self, answer: Answer, on_news: Callable[[Answer], None]) -> None:
        def report(progress: Progress) -> bool:
            # The usage comes last, so hang up only on an engine that goes on generating.
            was_complete = answer.reason is not None
            answer.add(progress)
            on_news(answer)
            return was_complete and bool(progress.token_ids)

        await self.dialect.generate(self.child, answer.remainder(), report)

    def _note_news(self, answer: Answer) -> None:
        if answer.request.id in self._running:
            self._last_progress = time.monotonic()
            self._with_news[answer.request.id] = answer
            if len(self._with_news) == len(self._running):
                self._flush()
            else:
                self._flush_soon()

    def _finish(self, answer: Answer, reason: FinishReason, error: str | None = None) -> None:
        self._running.pop(answer.request.id, None)
        self._with_news.pop(answer.request.id, None)
        self._last_outputs.append(answer.take(reason, error))
        if answer.token_ids:
            self._totals.prompt_tokens += len(answer.request.prompt)
            self._totals.cached_prompt_tokens += answer.num_cached_tokens
        self._flush_soon()
        self._admit()

    def _flush_soon(self) -> None:
        if self._flushing is None:
            self._flushing = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._flush)

    def _flush(self) -> None:
        if self._flushing is not None:
            self._flushing.cancel()
        news = (answer.take() for answer in self._with_news.values())
        outputs = [*self._last_outputs, *(o for o in news if o.token_ids or o.prompt_scores)]
        self._with_news, self._last_outputs, self._flushing = {}, [], None
        if outputs:
            self._totals.steps += 1
            self._totals.generated_tokens += sum(len(output.token_ids) for output in outputs)
            self._emit(outputs)
