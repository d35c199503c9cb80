"""One continuation of one prompt: from the engine's outputs to the parts of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from xinf.engine.request import FinishReason, Output, Request, TokenScore
from xinf.model.llm.budget import Budget
from xinf.model.llm.deltas import CallStart, Finish, Part, PromptCounts, ScoredToken, Scores, Text
from xinf.model.llm.detokenizer import Detokenizer
from xinf.model.llm.generation import GenerationRequest
from xinf.model.llm.latency import TokenClock
from xinf.model.llm.parsing.reply import Parser
from xinf.model.llm.stops import StopMatcher

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(slots=True)
class Choice:
    """Its tokens go through the detokenizer, the stop strings and the parser, in that order."""

    index: int
    asked: GenerationRequest
    request: Request  # the engine's
    detokenizer: Detokenizer
    stops: StopMatcher
    parser: Parser
    clock: TokenClock
    pieces: Sequence[bytes]  # by token id, if scores were asked for
    echo: str | None  # the prompt's text, until it has been delivered
    budget: Budget | None = None  # until it is spent
    sequel: Request | None = None  # the engine's request from then on
    reason: FinishReason | None = None  # once it has ended
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    has_called: bool = False

    @property
    def engine_id(self) -> str:
        return (self.sequel or self.request).id

    @property
    def is_over_budget(self) -> bool:
        if self.budget is None or not self.parser.is_reasoning:
            return False
        return self.reasoning_tokens >= self.budget.tokens

    def advance(self, output: Output, now: float) -> list[Part]:
        """Take in an output that is no error. If the choice ends, the last part is its `Finish`."""
        if output.token_ids:
            self.clock.tick(now, len(output.token_ids))
        if self.sequel is None:
            self.cached_tokens = max(self.cached_tokens, output.num_cached_tokens)
        if self.budget:
            self.budget.written.extend(output.token_ids)
        parts: list[Part] = []
        if self.asked.counts_first and output.token_ids and not self.completion_tokens:
            parts.append(PromptCounts(len(self.request.prompt), self.cached_tokens))
        if self.echo is not None and (output.token_ids or output.finish_reason != "abort"):
            parts += self._echo(self.echo, output.prompt_scores)
            self.echo = None
            if self.asked.max_tokens == 0:  # no engine runs a request for no token
                return parts + self._finish("length")

        has_stop_token = output.finish_reason == "stop" and bool(output.token_ids)
        for at, token_id in enumerate(output.token_ids[: -1 if has_stop_token else None]):
            self.completion_tokens += 1
            parts += self._parse(self.stops.push(self.detokenizer.push(token_id)))
            parts += self._scores(output.scores[at : at + 1])
            self.reasoning_tokens += self.parser.is_reasoning
            if self.stops.matched or self.parser.is_done:
                return parts + self._finish("stop")
        if output.finish_reason is None:
            return parts
        self.completion_tokens += has_stop_token
        parts += self._parse(self.stops.push(self.detokenizer.held_text()) + self.stops.held)
        if has_stop_token and self.asked.echo:
            # Harnesses ask for one token, and drop the last score to be left with the prompt's.
            parts += self._scores(output.scores[len(output.token_ids) - 1 :])
        return parts + self._finish("stop" if self.stops.matched else output.finish_reason)

    def _finish(self, reason: FinishReason) -> list[Part]:
        assert reason != "error"
        self.reason = reason
        parts = self._note_calls(self.parser.flush())
        if reason == "stop" and self.has_called:
            return [*parts, Finish("tool_calls")]
        stop_string = self.stops.matched if self.stops.matched in self.asked.stop else None
        return [*parts, Finish(reason, stop_string)]

    def _parse(self, text: str) -> list[Part]:
        return self._note_calls(self.parser.push(text)) if text else []

    def _note_calls(self, parts: list[Part]) -> list[Part]:
        self.has_called = self.has_called or any(isinstance(part, CallStart) for part in parts)
        return parts

    def _echo(self, text: str, scores: Sequence[TokenScore]) -> list[Part]:
        if self.asked.logprobs is None:
            return [Text(text)]
        prompt = self.request.prompt
        if len(scores) != len(prompt) - 1:
            raise ValueError(f"the engine scored {len(scores)} of {len(prompt) - 1} prompt tokens")
        piece = self.pieces[prompt[0]]
        # Clients find a token in the text by adding up the pieces, and an added BOS is not there.
        is_in_text = text.encode().lstrip().startswith(piece.strip())
        first = ScoredToken(piece if is_in_text else b"", None)
        return [Text(text), Scores((first, *map(self._spell, scores)))]

    def _scores(self, scores: Sequence[TokenScore]) -> list[Part]:
        is_wanted = scores and self.asked.logprobs is not None
        return [Scores(tuple(map(self._spell, scores)))] if is_wanted else []

    def _spell(self, score: TokenScore) -> ScoredToken:
        top = ((self.pieces[id_], finite(logprob)) for id_, logprob in score.top)
        return ScoredToken(self.pieces[score.token_id], finite(score.logprob), tuple(top))


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB  # NaN too
