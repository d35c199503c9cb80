"""An adapter's matrices, by the layer that each pair belongs to."""

from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor, nn

from xinf.engine.adapter import Adapter


@dataclass(frozen=True)
class LowRank:
    """A layer's output gains `x @ down.T @ up`. Both are float32, and `up` has been scaled."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs]


@dataclass(frozen=True)
class LoraWeights:
    layers: dict[nn.Module, LowRank]
    derived: dict[object, Any] = field(default_factory=dict)  # a kernel's form of them, by kernel


def weights_of(adapter: Adapter) -> LoraWeights:
    return cast(LoraWeights, adapter.weights)
