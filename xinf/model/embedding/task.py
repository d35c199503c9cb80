"""What an embedder is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal

from xinf.model.tasks import Task

Role = Literal["query", "document"]


@dataclass(frozen=True)
class Truncation:
    """What a request says of a text that is too long."""

    is_allowed: bool | None = None  # `None` leaves it to the launch
    max_tokens: int | None = None  # in place of the model's own limit


@dataclass(frozen=True, slots=True)
class Vectors:
    rows: list[bytes]  # little-endian float32
    prompt_tokens: int


@dataclass(frozen=True)
class Embedding(Task[Vectors]):
    kind = "embedding"

    texts: tuple[str, ...]
    prompt_name: str | None = None
    role: Role | None = None
    dimensions: int | None = None
    normalize: bool = True
    truncation: Truncation = field(default_factory=Truncation)

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.texts))
