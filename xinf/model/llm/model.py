"""A language model as the API sees it: messages or text in, text out, on any backend."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

from xinf.engine.engine import EngineStats
from xinf.engine.request import FinishReason, Output, Request, check_token_ids
from xinf.errors import InvalidRequestError
from xinf.model.llm.backend import TokenEngine
from xinf.model.llm.chat import Chat
from xinf.model.llm.deltas import Delta, Finish, Text
from xinf.model.llm.detokenizer import Detokenizer
from xinf.model.llm.generation import Ending, GenerationRequest, Prompt
from xinf.model.llm.latency import TokenClock
from xinf.model.llm.stops import StopMatcher
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What is known only once a model is loaded."""

    abilities: tuple[str, ...]
    context_length: int
    device: str
    summary: str


class Sink(Protocol):
    """Where a request's results go: any number of texts, then one ending."""

    def write(self, request_id: str, deltas: list[Delta]) -> None: ...

    def end(self, request_id: str, ending: Ending) -> None: ...


@dataclass(slots=True)
class _Answer:
    """One request's output so far."""

    request: GenerationRequest
    sink: Sink
    detokenizer: Detokenizer
    stops: StopMatcher
    clock: TokenClock
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    unsent: list[str] = field(default_factory=list)

    def advance(self, output: Output, now: float) -> FinishReason | None:
        """Take in one step's tokens. Returns the finish reason if the answer is complete."""
        if output.token_ids:
            self.clock.tick(now, len(output.token_ids))
        self.cached_tokens = max(self.cached_tokens, output.num_cached_tokens)
        has_stop_token = output.finish_reason == "stop" and bool(output.token_ids)
        for token_id in output.token_ids[:-1] if has_stop_token else output.token_ids:
            self.completion_tokens += 1
            self.unsent.append(self.stops.push(self.detokenizer.push(token_id)))
            if self.stops.matched:
                return "stop"
        if output.finish_reason is not None:
            self.completion_tokens += has_stop_token
            self.unsent += [self.stops.push(self.detokenizer.held_text()), self.stops.held]
        return "stop" if self.stops.matched else output.finish_reason

    def send(self) -> None:
        if text := "".join(self.unsent):
            self.sink.write(self.request.id, [Delta(0, Text(text))])
        self.unsent.clear()

    def finish(self, reason: FinishReason, error: str | None) -> None:
        self.send()
        if reason != "error":
            self.sink.write(self.request.id, [Delta(0, Finish(reason))])
        counts = self.prompt_tokens, self.cached_tokens, self.completion_tokens
        self.sink.end(self.request.id, Ending(reason, *counts, error, self.clock.latency))


class LanguageModel:
    """Lives on an event loop. The engine's thread only hands its outputs over."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, engine: TokenEngine) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._engine = engine
        self._tokenizing: set[str] = set()
        self._answers: dict[str, _Answer] = {}
        self.info = ModelInfo(
            abilities=("generate", "chat") if tokenizer.can_chat else ("generate",),
            context_length=engine.info.context_length,
            device=engine.info.device,
            summary=engine.info.summary,
        )
        loop = asyncio.get_running_loop()

        def hand_over(outputs: list[Output]) -> None:
            if outputs:
                loop.call_soon_threadsafe(self._on_outputs, outputs, time.monotonic())

        engine.start(hand_over)

    async def submit(self, request: GenerationRequest, sink: Sink) -> None:
        """Returns once the request is admitted. If it raises, the sink hears nothing."""
        self._tokenizing.add(request.id)
        try:
            prompt = await asyncio.to_thread(
                self._tokenizer.encode, request.prompts[0], self.info.context_length
            )
            if request.id not in self._tokenizing:
                sink.end(request.id, Ending("abort", len(prompt)))
                return
        finally:
            self._tokenizing.discard(request.id)

        is_chat = isinstance(request.prompts[0], Chat)
        stop_ids = request.stop_token_ids
        if not request.ignore_eos:
            stop_ids |= self._tokenizer.stop_token_ids
        clock = TokenClock(time.monotonic())
        try:
            self._engine.submit(
                Request(request.id, prompt, request.sampling, request.max_tokens, stop_ids)
            )
        except InvalidRequestError as error:
            if is_chat and error.param == "prompt":
                error.param = "messages"
            raise
        self._answers[request.id] = _Answer(
            request,
            sink,
            Detokenizer(self._tokenizer.vocabulary.decode, continuing=() if is_chat else prompt),
            StopMatcher(request.stop + self._spec.stop if is_chat else request.stop),
            clock,
            prompt_tokens=len(prompt),
        )

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> tuple[int, ...]:
        encode = self._tokenizer.encode
        return await asyncio.to_thread(encode, prompt, self.info.context_length, add_special_tokens)

    async def detokenize(self, token_ids: tuple[int, ...]) -> str:
        check_token_ids(token_ids, self._engine.info.vocab_size, "tokens")
        return await asyncio.to_thread(self._tokenizer.vocabulary.decode, list(token_ids))

    def abort(self, request_id: str) -> None:
        self._tokenizing.discard(request_id)
        self._engine.abort(request_id)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def _on_outputs(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            answer = self._answers.get(output.request_id)
            if answer is None:  # it ended at a stop string, and the engine is a step behind
                continue
            error = output.error
            try:
                reason = answer.advance(output, now)
            except Exception as cause:  # one request's fault must not cost the others their step
                logger.exception("Could not decode the output of %s", output.request_id)
                reason, error = "error", f"Could not decode the model's output: {cause}"
            if reason is not None:
                if output.finish_reason is None:
                    self._engine.abort(output.request_id)
                self._answers.pop(output.request_id).finish(reason, error)
            elif answer.request.stream:
                answer.send()
