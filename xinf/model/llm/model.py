"""A language model as the API sees it: messages or text in, deltas out, on any backend."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from xinf.engine.engine import Engine, EngineStats
from xinf.engine.request import Output, check_token_ids
from xinf.errors import InvalidRequestError, OverloadedError, UnavailableError
from xinf.model.info import ModelInfo
from xinf.model.llm.adapters import AdapterShelf
from xinf.model.llm.answer import Answer, Sink
from xinf.model.llm.backend import TokenEngine
from xinf.model.llm.chat import Chat
from xinf.model.llm.choice import Choice
from xinf.model.llm.contexts.desk import ContextDesk
from xinf.model.llm.generation import Ending, GenerationRequest, Prompt
from xinf.model.llm.images.intake import Intake
from xinf.model.llm.planner import Planner
from xinf.model.llm.spelling import Spelling
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.spec import ModelSpec

logger = logging.getLogger(__name__)


class LanguageModel:
    """Lives on an event loop. The engine's thread only hands its outputs over."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, engine: TokenEngine) -> None:
        self.info = ModelInfo.of(engine.info, tokenizer.abilities)
        self._name = spec.name
        self._tokenizer = tokenizer
        self._engine = engine
        self._spelling = Spelling(tokenizer.vocabulary, engine.info.vocab_size)
        self._planner = Planner(spec, tokenizer, self._spelling, engine.info)
        self._intake = Intake(spec.name, "vision" in tokenizer.abilities, engine.info.why_no_vision)
        self._planning: set[str] = set()
        self._answers: dict[str, Answer] = {}
        self._live: dict[str, tuple[Answer, Choice]] = {}  # by the id of the engine's request
        self._contexts: ContextDesk | None = None
        self._adapters: AdapterShelf | None = None
        if isinstance(engine, Engine):
            self._contexts = ContextDesk(engine, tokenizer, self._planner)
            self._adapters = AdapterShelf(engine, self._contexts.lose_adapter)
        loop = asyncio.get_running_loop()

        def hand_over(outputs: list[Output]) -> None:
            if outputs:
                loop.call_soon_threadsafe(self._on_outputs, outputs, time.monotonic())

        engine.start(hand_over)

    @property
    def contexts(self) -> ContextDesk:
        if self._contexts is None or self._engine.info.why_no_contexts:
            raise InvalidRequestError(
                f"{self._name} cannot keep contexts: {self._engine.info.why_no_contexts}. They "
                "need the packed runner of the Transformers engine.",
                param="model",
                code="unsupported_operation",
            )
        return self._contexts

    @property
    def adapters(self) -> AdapterShelf:
        assert self._adapters is not None, "only a backend with `changes_adapters` is asked"
        return self._adapters

    async def require_adapter(self, name: str | None, path: str | None) -> None:
        if name is not None and path is not None and self._adapters is not None:
            await self._adapters.require(name, path)
        if name is not None and name not in self._engine.info.adapters:
            known = ", ".join(self._engine.info.adapters) or "none"
            raise InvalidRequestError(
                f"{self._name} has no adapter named {name!r:.80}. It has {known}.",
                param="lora_name",
            )

    async def submit(self, request: GenerationRequest, sink: Sink) -> None:
        """Returns once all its choices are admitted. If it raises, the sink hears nothing."""
        if request.context_id is not None:
            await self.contexts.generate(request, request.context_id, sink)
            return
        self._planning.add(request.id)
        try:
            await self.require_adapter(request.adapter, request.adapter_path)
            choices = await self._plan(request)
            if request.id not in self._planning:
                sink.end(request.id, Ending("abort"))
                return
            self._admit(choices)
        except InvalidRequestError as error:
            if error.param == "prompt" and any(isinstance(p, Chat) for p in request.prompts):
                error.param = "messages"
            raise
        finally:
            self._planning.discard(request.id)
        answer = self._answers[request.id] = Answer(request, choices, sink)
        self._live.update((choice.request.id, (answer, choice)) for choice in choices)

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> tuple[int, ...]:
        encode, context_length = self._tokenizer.encode, self._engine.info.context_length
        if isinstance(prompt, Chat) and prompt.images:
            return await self._intake.run(prompt, lambda chat: encode(chat, context_length))
        return await asyncio.to_thread(encode, prompt, context_length, add_special_tokens)

    async def detokenize(self, token_ids: tuple[int, ...]) -> str:
        def spell() -> str:
            check_token_ids(token_ids, self._engine.info.vocab_size, "tokens")
            return self._spelling.text(token_ids)

        return await asyncio.to_thread(spell)

    def abort(self, request_id: str) -> None:
        self._planning.discard(request_id)
        if self._contexts:
            self._contexts.abort(request_id)
        if answer := self._answers.get(request_id):
            for choice in answer.choices:
                choice.budget = None  # or a late output could start its sequel
                if choice.reason is None:
                    self._engine.abort(choice.engine_id)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    async def _plan(self, request: GenerationRequest) -> list[Choice]:
        plan = self._planner.plan
        match request.prompts:
            case [Chat() as chat] if chat.images:
                return await self._intake.run(chat, lambda c: plan(replace(request, prompts=(c,))))
        return await asyncio.to_thread(plan, request)

    def _admit(self, choices: Sequence[Choice]) -> None:
        """All or nothing."""
        for count, choice in enumerate(choices):
            try:
                self._engine.submit(choice.request)
            except Exception as error:
                for admitted in choices[:count]:
                    self._engine.abort(admitted.request.id)
                if isinstance(error, OverloadedError) and count and not self._live:
                    raise InvalidRequestError(  # trying again would never help
                        f"This request has {len(choices)} choices, but the model's queue holds "
                        f"{count}. Ask for fewer, or launch it with more --max-queued-requests.",
                        param="n" if choice.asked.n > 1 else "prompt",
                    ) from None
                raise

    def _on_outputs(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            if output.request_id not in self._live:  # a context's, or the engine is a step behind
                if self._contexts:
                    self._contexts.take(output)
                continue
            answer, choice = self._live[output.request_id]
            if output.finish_reason == "error":
                self._end(answer, output.error or "The model failed.")
                continue
            try:
                answer.write(choice, choice.advance(output, now))
                if choice.reason is None and choice.is_over_budget:
                    self._close_reasoning(answer, choice, now)
            except Exception as error:  # one request's fault must not cost the others their step
                logger.exception("Could not read the output of %s", output.request_id)
                self._end(answer, f"Could not read the model's output: {error}")
                continue
            if choice.reason is not None:
                del self._live[choice.engine_id]
                if output.finish_reason is None:
                    self._engine.abort(choice.engine_id)
                if answer.is_complete:
                    self._end(answer)

    def _close_reasoning(self, answer: Answer, choice: Choice, now: float) -> None:
        budget = choice.budget
        assert budget is not None
        if (sequel := budget.sequel(choice.request)) is None:
            choice.budget = None
            return
        try:
            self._engine.submit(sequel)
        except (OverloadedError, UnavailableError, InvalidRequestError):  # or its adapter is gone
            return  # it reasons on, and its next token tries again
        self._engine.abort(choice.request.id)
        self._live[sequel.id] = self._live.pop(choice.request.id)
        choice.budget, choice.sequel = None, sequel
        answer.write(choice, choice.advance(Output(sequel.id, budget.closing), now))

    def _end(self, answer: Answer, error: str | None = None) -> None:
        del self._answers[answer.id]
        for choice in answer.choices:
            if self._live.pop(choice.engine_id, None):
                self._engine.abort(choice.engine_id)
        answer.end(error)
