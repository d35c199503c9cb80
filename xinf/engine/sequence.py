"""A request's progress through the engine."""

from bisect import bisect_left
from dataclasses import dataclass, field

from xinf.engine.adapter import Adapter
from xinf.engine.drafts import Drafter
from xinf.engine.guide import Guide
from xinf.engine.request import FinishReason, Output, Prediction, Request, TokenScore
from xinf.engine.vision import Encodable


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase: only tokens known, scheduled and computed."""

    id: int
    request: Request
    tokens: list[int]
    max_length: int
    guide: Guide | None = None
    adapter: Adapter | None = None
    num_scheduled_tokens: int = 0  # computed, or in a step that has not returned
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # prefix hits at the first admission
    num_run_tokens: int = 0
    pages: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)  # the prefix id up to each full page
    prompt_scores: list[TokenScore] = field(default_factory=list)  # until its first output
    awaited: list[Encodable] = field(default_factory=list)  # images sent to be encoded for it
    drafter: Drafter = field(default_factory=Drafter)
    is_finished: bool = False

    # Of a context's request.
    predictions: list[Prediction] = field(default_factory=list)
    logits: object = None  # after its last token, if it does not sample
    has_sound_pages: bool = True  # until a step fails
    last_output: Output | None = None  # held back until its pages are parked

    @property
    def num_unscheduled_tokens(self) -> int:
        return max(len(self.tokens) - self.num_scheduled_tokens, 0)

    @property
    def is_in_flight(self) -> bool:
        return self.num_scheduled_tokens > self.num_computed_tokens

    @property
    def is_computed(self) -> bool:
        return self.num_computed_tokens == len(self.tokens)

    @property
    def owes_prompt_scores(self) -> bool:
        request = self.request
        return request.prompt_logprobs is not None and len(self.tokens) == len(request.prompt)

    @property
    def max_reused_tokens(self) -> int:
        """Pages hold no logits, so a token whose logits it needs is computed again."""
        if self.owes_prompt_scores:
            return 0
        reading = self.request.reading
        return reading.positions[0] if reading else len(self.tokens) - 1

    def end_of_mask(self, position: int) -> int:
        """It gets pages one mask at a time, since it may have more tokens than the pool holds."""
        return self.request.history.end_of_mask(position, len(self.tokens))

    def positions_to_read(self, start: int, end: int) -> tuple[int, ...]:
        if (reading := self.request.reading) is None:
            return ()
        first, last = (bisect_left(reading.positions, at) for at in (start, end))
        return reading.positions[first:last]

    def end_of_block(self, end: int) -> int:
        """The first place, from `end` on, where a chunk may end."""
        for span in self.request.images:
            for block in span.image.blocks:
                if span.start + block.start < end < span.start + block.stop:
                    end = span.start + block.stop
        return end

    def append(self, token: int) -> FinishReason | None:
        """Add a sampled token, and say why the sequence ends there if it does."""
        self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        if self.guide is not None:
            self.guide.advance(token)
        return None
