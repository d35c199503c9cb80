"""One context, and each operation as a check and a new value of it. Nothing here computes KV."""

from dataclasses import dataclass, replace
from typing import Self

from xinf.engine.engine import EngineInfo
from xinf.engine.history import History, without
from xinf.engine.request import Reading, check_token_ids
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat
from xinf.model.llm.contexts.conversation import Turn, with_messages
from xinf.model.llm.contexts.operations import Content, Embeddings, Outcome, SetMask
from xinf.model.llm.generation import MAX_SCORES
from xinf.model.llm.tokenizer import Tokenizer

MAX_HIDDEN_RANGES = 1024
MAX_HISTORY_BYTES = 32 * 2**20  # of embeddings and past masks


@dataclass(frozen=True, slots=True)
class Context:
    history: History = History()  # noqa: RUF009 - it is immutable
    turns: tuple[Turn, ...] = ()

    @property
    def length(self) -> int:
        return len(self.history.tokens)

    def outcome(self, computed_tokens: int, start: int) -> Outcome:
        mask, tokens = self.history.mask, self.history.tokens[start:]
        return Outcome(self.length, computed_tokens, mask.hidden, mask.dropped, tokens)

    def appended(
        self, content: Content, tokenizer: Tokenizer, engine: EngineInfo, max_length: int
    ) -> tuple[Self, int]:
        """With the position of its first new token. Slow for text."""
        if isinstance(content, Embeddings):
            _check_width(content, engine.embedding_width)
            return self._with(self.history.with_embeddings(content.rows)), self.length
        if isinstance(content, Chat):
            last = self.turns[-1] if self.turns else None
            start, new, turn = with_messages(
                tokenizer, self.history.tokens, last, content, max_length
            )
            history = self.history.truncated(start).extended(new)
            return replace(self, history=history, turns=(*self.turns, turn)), start
        tokens = tokenizer.encode(content, max_length, add_special_tokens=not self.length)
        check_token_ids(tokens, engine.vocab_size, "tokens")
        return self.extended(tokens), self.length

    def extended(self, tokens: tuple[int, ...]) -> Self:
        return replace(self, history=self.history.extended(tokens))

    def truncated(self, length: int) -> Self:
        if abs(length) > self.length:
            raise InvalidRequestError(
                f"length: the context has {self.length} tokens, so this should be from "
                f"{-self.length} to {self.length}, got {length}.",
                param="length",
            )
        length += self.length if length < 0 else 0
        turns = tuple(turn for turn in self.turns if turn.end <= length)
        return replace(self, history=self.history.truncated(length), turns=turns)

    def masked(self, change: SetMask) -> Self:
        for param, ranges in (("hide", change.hide), ("show", change.show)):
            if ranges and ranges[-1][1] > self.length:
                raise InvalidRequestError(
                    f"{param}: a range ends at {ranges[-1][1]}, but the context has "
                    f"{self.length} tokens.",
                    param=param,
                )
        shown = change.show
        if gone := without(shown, without(shown, self.history.mask.dropped)):
            raise InvalidRequestError(
                f"show: the tokens from {gone[0][0]} to {gone[0][1]} were dropped, for good.",
                param="show",
            )
        history = self.history.masked(change.hide, shown, drop=change.drop)
        if (count := len(history.mask.hidden)) > MAX_HIDDEN_RANGES:
            raise InvalidRequestError(
                f"hide: this would leave {count} hidden ranges, and the limit is "
                f"{MAX_HIDDEN_RANGES}.",
                param="hide",
            )
        return self._with(history)

    def located(self, asked: Reading, engine: EngineInfo) -> list[int]:
        """The positions of a reading, counted from the start."""
        if wrong := [at for at in asked.positions if not -self.length <= at < self.length]:
            raise InvalidRequestError(
                f"positions: there is no position {wrong[0]} among {self.length} tokens.",
                param="positions",
            )
        check_token_ids(asked.token_ids, engine.vocab_size, "token_ids")
        each = min(asked.top_k, engine.vocab_size) + len(asked.token_ids)
        each += engine.hidden_width if asked.hidden_state else 0
        if each * len(asked.positions) > MAX_SCORES:
            raise InvalidRequestError(
                f"positions: {len(asked.positions)} of them with {each} values each are over the "
                f"limit of {MAX_SCORES} values. Ask for fewer.",
                param="positions",
            )
        return [position % self.length for position in asked.positions]

    def _with(self, history: History) -> Self:
        if history.num_bytes > MAX_HISTORY_BYTES:
            raise InvalidRequestError(
                f"A context keeps its embeddings and past masks, to be rebuilt from. They would "
                f"take {history.num_bytes} bytes, and the limit is {MAX_HISTORY_BYTES}. "
                "Truncate it, or start another.",
                code="context_length_exceeded",
            )
        return replace(self, history=history)


def _check_width(given: Embeddings, width: int | None) -> None:
    if width is None:
        raise InvalidRequestError(
            "embeddings: this model's layers also read each token's id. Send tokens.",
            param="embeddings",
            code="unsupported_parameter",
        )
    if wrong := [len(row) // 4 for row in given.rows if len(row) != 4 * width]:
        raise InvalidRequestError(
            f"embeddings: each should have this model's {width} values, and one has {wrong[0]}.",
            param="embeddings",
        )
