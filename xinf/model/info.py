"""What is known of a model only once it is loaded."""

from dataclasses import dataclass
from typing import Self

from xinf.engine.engine import EngineInfo


@dataclass(frozen=True, slots=True)
class ModelInfo:
    abilities: tuple[str, ...]
    context_length: int
    device: str
    summary: str
    dimensions: int | None = None  # of an embedder's vectors
    fingerprint: str = ""  # which its worker adds

    @classmethod
    def of(cls, engine: EngineInfo, abilities: tuple[str, ...]) -> Self:
        return cls(abilities, engine.context_length, engine.device, engine.summary)
