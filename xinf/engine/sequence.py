"""A request's progress through the engine."""

from dataclasses import dataclass, field

from xinf.engine.request import FinishReason, Request


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase: only tokens known, scheduled and computed."""

    id: int
    request: Request
    tokens: list[int]
    max_length: int
    num_scheduled_tokens: int = 0  # computed, or in a step that has not returned
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # prefix hits at the first admission
    pages: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)  # the prefix id up to each full page
    is_finished: bool = False

    @property
    def num_unscheduled_tokens(self) -> int:
        return len(self.tokens) - self.num_scheduled_tokens

    @property
    def is_in_flight(self) -> bool:
        return self.num_scheduled_tokens > self.num_computed_tokens

    def append(self, token: int) -> FinishReason | None:
        """Add a sampled token, and say why the sequence ends there if it does."""
        self.tokens.append(token)
        if token in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None
