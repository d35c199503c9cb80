"""How long the supervisor waits for things."""

from dataclasses import dataclass, field

from xinf import settings


@dataclass(frozen=True, slots=True)
class Timing:
    """In seconds. `settings` explains each."""

    worker_timeout: float = field(default_factory=settings.worker_timeout_seconds)
    request_wait: float = field(default_factory=settings.request_wait_seconds)
    min_residence: float = field(default_factory=settings.min_residence_seconds)
    eviction_drain: float = field(default_factory=settings.eviction_drain_seconds)
