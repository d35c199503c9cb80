"""When a request's tokens came. Timed where they are made, since they travel on in batches."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

# The upper bounds of a histogram's buckets, in seconds. One more bucket holds the rest.
BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 150.0),
)


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0  # the sum of all that was observed

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += times
        self.seconds += seconds * times

    def add(self, other: "Histogram") -> None:
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.seconds += other.seconds


@dataclass(frozen=True, slots=True)
class Latency:
    first_token_seconds: float  # from admission
    between_tokens: Histogram


def combined(of_choices: Iterable[Latency | None]) -> Latency | None:
    """A request's first token is that of its quickest choice."""
    timed = [latency for latency in of_choices if latency is not None]
    if not timed:
        return None
    between_tokens = Histogram()
    for latency in timed:
        between_tokens.add(latency.between_tokens)
    return Latency(min(latency.first_token_seconds for latency in timed), between_tokens)


class TokenClock:
    def __init__(self, admitted: float) -> None:
        self.latency: Latency | None = None  # until the first token
        self._last = admitted

    def tick(self, now: float, tokens: int) -> None:
        """Tokens that come together share the wait for them."""
        if self.latency is None:
            self.latency = Latency(now - self._last, Histogram())
        else:
            self.latency.between_tokens.observe((now - self._last) / tokens, tokens)
        self._last = now
