"""LoRA adapters as the engine sees them: weights that some requests add to the model's."""

from dataclasses import dataclass, field
from itertools import count

_serials = count()


@dataclass(frozen=True, eq=False, slots=True)
class Adapter:
    """A request holds its adapter, so unloading one disturbs nothing under way."""

    path: str
    weights: object = field(repr=False)  # for whatever runs the model
    serial: int = field(default_factory=_serials.__next__)  # unlike a name, never used twice
