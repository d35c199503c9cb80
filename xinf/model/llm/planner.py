"""From a request to its choices, each with a request that the engine can run."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Request, SamplingParams, check_request
from xinf.errors import InvalidRequestError
from xinf.model.llm.budget import Budget
from xinf.model.llm.chat import Chat
from xinf.model.llm.choice import Choice
from xinf.model.llm.detokenizer import Detokenizer
from xinf.model.llm.generation import MAX_CHOICES, MAX_SCORES, GenerationRequest, Prompt
from xinf.model.llm.grammar import GrammarCompiler, GrammarConstraint
from xinf.model.llm.latency import TokenClock
from xinf.model.llm.parsing.reply import Grammar, ReplyPlan
from xinf.model.llm.spelling import Spelling
from xinf.model.llm.stops import StopMatcher
from xinf.model.llm.tokenizer import Prepared, Tokenizer
from xinf.model.spec import ModelSpec


class Planner:
    """Slow, so for threads other than the event loop's. It refuses what no engine could run."""

    def __init__(
        self, spec: ModelSpec, tokenizer: Tokenizer, spelling: Spelling, engine: EngineInfo
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._spelling = spelling
        self._engine = engine
        stop_token_ids = frozenset(i for i in tokenizer.stop_token_ids if i < engine.vocab_size)
        self._compiler = GrammarCompiler(tokenizer.vocabulary, spelling, stop_token_ids)

    def plan(self, asked: GenerationRequest, max_length: int | None = None) -> list[Choice]:
        """`max_length` is for a context, which can be longer for the tokens it has dropped."""
        self._check(asked)
        context_length = max_length or self._engine.context_length
        has_budget = asked.reasoning_budget is not None
        prepared = [
            self._tokenizer.prepare(prompt, context_length, asked.format, has_budget)
            for prompt in asked.prompts
        ]
        requests = [self._request(asked, each, context_length) for each in prepared]
        plans = [each.plan for each in prepared]
        requests = _within_score_limit(asked, requests, context_length)
        compiled = cache(partial(self._compile, asked))

        def constrain(grammar: Grammar | None) -> GrammarConstraint | None:
            return compiled(grammar).copy() if grammar else None

        choices: list[Choice] = []
        for prompt, request, plan in zip(asked.prompts, requests, plans, strict=True):
            echo = self._text(prompt, request.prompt) if asked.echo else None
            for number in range(asked.n):
                own = replace(
                    request,
                    id=f"{asked.id}/{len(choices)}",
                    sampling=_reseeded(asked.sampling, number),
                    constraint=constrain(plan.grammar),
                )
                choice = self._choice(len(choices), asked, own, plan, echo)
                if plan.shortcut and asked.reasoning_budget is not None:
                    closing, rest = plan.shortcut.closing, constrain(plan.shortcut.grammar)
                    choice.budget = Budget(asked.reasoning_budget, closing, rest, context_length)
                choices.append(choice)
        return choices

    def _check(self, asked: GenerationRequest) -> None:
        if not 1 <= (count := len(asked.prompts) * asked.n) <= MAX_CHOICES:
            raise InvalidRequestError(
                f"A request can have 1 to {MAX_CHOICES} choices, but its prompts times n make "
                f"{count}. Send them in several requests.",
                param="n" if asked.n != 1 else "prompt",
            )

    def _request(self, asked: GenerationRequest, prompt: Prepared, context_length: int) -> Request:
        own_stops = frozenset() if asked.ignore_eos else self._tokenizer.stop_token_ids
        request = Request(
            id=asked.id,
            prompt=prompt.tokens,
            sampling=asked.sampling,
            max_tokens=1 if asked.echo and asked.max_tokens == 0 else asked.max_tokens,
            stop_token_ids=asked.stop_token_ids | own_stops,
            logprobs=asked.logprobs,
            prompt_logprobs=asked.logprobs if asked.echo else None,
            adapter=asked.adapter,
            call_id=asked.id,
            shares_prompt=asked.n > 1,
            images=prompt.images,
        )
        check_request(request, context_length, self._engine.vocab_size)
        return request

    def _compile(self, asked: GenerationRequest, grammar: Grammar) -> GrammarConstraint:
        if asked.ignore_eos:
            raise InvalidRequestError(
                f"ignore_eos cannot be used with {grammar.param}, which allows nothing after its "
                "end. Leave one of them out.",
                param="ignore_eos",
            )
        return self._compiler.compile(grammar)

    def _text(self, prompt: Prompt, token_ids: Sequence[int]) -> str:
        return prompt if isinstance(prompt, str) else self._spelling.text(token_ids)

    def _choice(
        self,
        index: int,
        asked: GenerationRequest,
        request: Request,
        plan: ReplyPlan,
        echo: str | None,
    ) -> Choice:
        prompt = asked.prompts[index // asked.n]
        is_chat = isinstance(prompt, Chat)
        is_new_turn = isinstance(prompt, Chat) and not prompt.continue_final_message
        continuing = () if is_new_turn else request.prompt
        decode = self._tokenizer.vocabulary.decode
        return Choice(
            index=index,
            asked=asked,
            request=request,
            detokenizer=Detokenizer(decode, continuing, plan.visible_tokens),
            stops=StopMatcher(asked.stop + self._spec.stop if is_chat else asked.stop),
            parser=plan.new_parser(),
            clock=TokenClock(time.monotonic()),
            pieces=() if asked.logprobs is None else self._spelling.pieces(),
            echo=echo,
        )


def _reseeded(sampling: SamplingParams, number: int) -> SamplingParams:
    """The first choice keeps the seed. Counting up from it would share choices between seeds."""
    if sampling.seed is None or number == 0:
        return sampling
    digest = hashlib.blake2b(f"{sampling.seed} {number}".encode(), digest_size=4).digest()
    return replace(sampling, seed=int.from_bytes(digest) >> 1)  # every engine takes 31 bits


def _within_score_limit(
    asked: GenerationRequest, requests: list[Request], context_length: int
) -> list[Request]:
    """Bound the scores that are held at once: the prompts', and unless streamed the replies'."""
    if asked.logprobs is None:
        return requests
    limit = MAX_SCORES // (asked.n * (1 + asked.logprobs))  # in tokens, over the prompts
    held = sum(len(request.prompt) for request in requests) if asked.echo else 0
    if not asked.stream:
        if asked.max_tokens is None:
            share = max((limit - held) // len(requests), 1)
            requests = [replace(request, max_tokens=share) for request in requests]
        held += sum(min(r.max_tokens or 0, context_length - len(r.prompt)) for r in requests)
    if held > limit:
        raise InvalidRequestError(
            f"This reply could hold {held * asked.n * (1 + asked.logprobs)} log probabilities, and "
            f"the limit is {MAX_SCORES}. Ask for fewer choices, tokens or alternatives.",
            param="logprobs",
        )
    return requests
