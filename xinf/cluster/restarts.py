"""When a launch whose replica crashed may start another, and when it gives up."""

from collections.abc import Collection
from dataclasses import dataclass

from xinf.errors import XinfError

DELAYS = (0.0, 1.0, 2.0, 4.0)  # after each crash in a row. One more is a crash loop
STABLE_SECONDS = 60.0  # a replica that served this long ends the row


@dataclass(frozen=True, slots=True)
class Crash:
    replica_id: str
    worker: str
    error: XinfError
    served_seconds: float


@dataclass(slots=True)
class Restarts:
    total: int = 0
    last: Crash | None = None
    _in_a_row: int = 0
    _not_before: float = 0.0
    _contemporaries: frozenset[str] = frozenset()

    def note(self, crash: Crash, siblings: Collection[str], now: float) -> None:
        """`siblings` are the launch's other replicas. If all die together, that is one crash."""
        self.last = crash
        if crash.served_seconds >= STABLE_SECONDS:
            self._in_a_row = 0
        if not self._in_a_row or crash.replica_id not in self._contemporaries:
            self._not_before = now + DELAYS[min(self._in_a_row, len(DELAYS) - 1)]
            self._in_a_row += 1
            self._contemporaries = frozenset(siblings)
        self.total += not self.has_given_up

    def forgive(self) -> None:
        self._in_a_row, self._not_before, self.last = 0, 0.0, None

    def allow_start(self, now: float) -> bool:
        return not self.has_given_up and now >= self._not_before

    @property
    def has_given_up(self) -> bool:
        return self._in_a_row > len(DELAYS)
