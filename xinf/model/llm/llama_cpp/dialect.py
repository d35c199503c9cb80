"""llama.cpp's own `/completion` route."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Request, SamplingParams, TokenScore
from xinf.model.llm.llama_cpp.unsent import Speller
from xinf.model.llm.llama_cpp.vision import FILLER, LlamaCppVision
from xinf.model.llm.llama_cpp.vocabulary import GgufVocabulary
from xinf.model.llm.outside.child import Child
from xinf.model.llm.outside.dialect import Dialect, Progress, Reader, refusal
from xinf.model.llm.outside.events import EngineError, post

NAME = "llama.cpp"
_RANDOM_SEED = 2**32 - 1
_GREEDY_BELOW = 1e-5
_LIKELY = 64  # candidates, among which a sampled token nearly always is


class LlamaCppDialect(Dialect):
    route = "/completion"

    def __init__(self, info: EngineInfo, vocabulary: GgufVocabulary) -> None:
        super().__init__(info)
        self.vocabulary = vocabulary
        self._speller = Speller(vocabulary.visible)

    def takes_turns(self, request: Request) -> bool:
        return _is_seeded(request.sampling)

    def body(self, request: Request) -> Mapping[str, Any]:
        if request.prompt_logprobs is not None:
            raise refusal(NAME, "echo", "cannot give the logprobs of a prompt's tokens")
        body = _sampling(request.sampling) | _penalties(request)
        body |= {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "cache_prompt": not _is_seeded(request.sampling),
            "stream": True,
            "return_tokens": True,
            "return_progress": True,  # or a long prompt would look like a hang
            "response_fields": ["tokens", "tokens_predicted", "stop_type"],
            "lora": [
                {"id": index, "scale": float(name == request.adapter)}
                for index, name in enumerate(self.info.adapters)
            ],
        }
        if request.images:
            if request.logprobs is not None:  # `_score` needs to send back half a character
                raise refusal(NAME, "logprobs", "cannot give them for a chat with images")
            assert isinstance(self.info.vision, LlamaCppVision)
            body["prompt"] = self.info.vision.as_json(self.illustrated(request))
        if request.logprobs is not None:
            body["n_probs"] = max(request.logprobs, 1)
        if request.constraint is not None:
            lark = request.constraint.lark
            header = "" if lark.startswith("%llguidance") else "%llguidance {}\n"
            body["grammar"] = header + lark
        return body

    def reader(self, request: Request) -> Reader:
        return _Stream(request, self._speller, self.vocabulary.stop_token_ids).read

    async def generate(
        self, child: Child, request: Request, report: Callable[[Progress], bool]
    ) -> None:
        """Makes up for the tokens that a stream leaves out (see `unsent`) once it has ended."""
        stream = _Stream(request, self._speller, self.vocabulary.stop_token_ids)
        held: list[Progress] = []  # from the first token that lacks the score that was asked for

        def on_event(event: Mapping[str, Any]) -> bool:
            progress = stream.read(event)
            if held or stream.lacks_scores:
                held.append(progress)
                report(Progress())
                return not request.stop_token_ids.isdisjoint(progress.token_ids)
            return report(progress)

        await post(child, self.route, self.body(request), on_event)
        known = [*request.prompt, *stream.token_ids]
        if stream.num_unsent and request.constraint is None:
            # It ended inside a character. A reply that is not streamed has every id.
            rest = replace(request, prompt=tuple(known), max_tokens=stream.num_unsent)
            reply = await self._ask(child, rest)
            held.append(Progress(tuple(reply["tokens"]), has_stopped=reply["stop_type"] == "eos"))
            known += reply["tokens"]
        position = len(known) - sum(len(progress.token_ids) for progress in held)
        for progress in held:
            scores = []
            if request.logprobs is not None:
                for at in range(len(progress.token_ids) - len(progress.scores)):
                    scores.append(await self._score(child, request, known[: position + at + 1]))
            position += len(progress.token_ids)
            report(replace(progress, scores=(*scores, *progress.scores)))

    async def _score(self, child: Child, request: Request, token_ids: Sequence[int]) -> TokenScore:
        """The last token's. A letter is forced in its place, to have the candidates sent."""
        *prompt, token_id = token_ids
        [plain, *_] = self._speller.spell(b"a")
        forcing = SamplingParams(temperature=0, logit_bias=((plain, 1e4),))
        again = Request(request.id, tuple(prompt), forcing, max_tokens=1, adapter=request.adapter)
        for count in (_LIKELY + (request.logprobs or 0), self.info.vocab_size):
            fields = ["completion_probabilities"]
            reply = await self._ask(child, replace(again, logprobs=count), response_fields=fields)
            top = _score(reply["completion_probabilities"][0], count).top
            if token_id in (logprobs := dict(top)):
                break
        return TokenScore(token_id, logprobs[token_id], top[: request.logprobs])

    async def _ask(self, child: Child, request: Request, **more: object) -> Any:
        body = {**self.body(request), "stream": False, **more}
        return await asyncio.to_thread(child.call, self.route, body)


class _Stream:
    def __init__(self, request: Request, speller: Speller, end_tokens: frozenset[int]) -> None:
        self.token_ids: list[int] = []
        self.num_unsent = 0  # at its end
        self.lacks_scores = False
        self._request = request
        self._speller = speller
        self._end_tokens = end_tokens
        self._num_predicted = 0

    def read(self, event: Mapping[str, Any]) -> Progress:
        if "prompt_progress" in event:
            return Progress(num_cached_tokens=event["prompt_progress"]["cache"])
        count = event["tokens_predicted"] - self._num_predicted
        self._num_predicted += count
        if "stop_type" in event:
            self.num_unsent = count
            return Progress(has_stopped=event["stop_type"] == "eos" and not count)
        token_ids = tuple(event["tokens"])
        if count > 1:
            token_ids = self._speller.restore(event["content"], count, token_ids[0])
        self.token_ids += token_ids
        if self._request.constraint is not None:
            self._check_grammar(token_ids)
        if self._request.logprobs is None:
            return Progress(token_ids)
        score = _score(event["completion_probabilities"][0], self._request.logprobs)
        scores = (score,) if token_ids[-1:] == (score.token_id,) else ()
        self.lacks_scores |= len(scores) < len(token_ids)
        return Progress(token_ids, scores)

    def _check_grammar(self, token_ids: tuple[int, ...]) -> None:
        """llama.cpp only logs a grammar that it cannot compile, and generates without it."""
        constraint = self._request.constraint
        assert constraint is not None
        try:
            for token_id in token_ids:
                if token_id not in self._end_tokens:
                    constraint.accept(token_id)
        except Exception as error:
            raise EngineError(f"it did not keep to the grammar of {constraint.param}") from error


def _is_seeded(sampling: SamplingParams) -> bool:
    """Such a sample repeats only if its tokens are batched as they were before.

    Another batch moves the logits by about 0.01. llama.cpp draws one point on the cumulative
    distribution, so in a flat tail that is enough to land on another token.
    """
    return sampling.seed is not None and sampling.temperature >= _GREEDY_BELOW


def _sampling(sampling: SamplingParams) -> dict[str, Any]:
    """Its own order has the temperature last, and its defaults cut the tail off."""
    if sampling.temperature < _GREEDY_BELOW:
        return {"samplers": ["penalties", "top_k"], "top_k": 1}
    return {
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k, 2**31 - 1),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
    }


def _penalties(request: Request) -> dict[str, Any]:
    """llama.cpp counts the prompt's tokens as generated ones, so a bias takes that back."""
    sampling = request.sampling
    if sampling.frequency_penalty and sampling.repetition_penalty != 1:  # it would scale the bias
        raise refusal(NAME, "frequency_penalty", "cannot combine it with repetition_penalty")
    biases = dict(sampling.logit_bias)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = Counter(request.prompt)
        if request.images:
            del counts[FILLER]
        for token_id, count in counts.items():
            penalty = sampling.presence_penalty + sampling.frequency_penalty * count
            biases[token_id] = biases.get(token_id, 0.0) + penalty
    return {
        "logit_bias": [[token_id, float(bias)] for token_id, bias in biases.items()],
        "repeat_last_n": len(request.prompt) + (request.max_tokens or 0),
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }


def _score(entry: Mapping[str, Any], num_top: int) -> TokenScore:
    top = tuple((each["id"], each["logprob"]) for each in entry["top_logprobs"][:num_top])
    return TokenScore(entry["id"], entry["logprob"], top)
