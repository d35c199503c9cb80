"""Adds each request's adapter to its own rows, as stock modules compute a mixed batch."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from xinf.engine.adapter import Adapter
from xinf.model.llm.transformers.adapters.weights import LowRank, weights_of
from xinf.model.llm.transformers.hooks import after

Owners = Callable[[nn.Module, int], Tensor]
"""For a layer and the number of rows that it was given: the chunk that each row belongs to."""


@contextmanager
def adapted(
    adapters: Sequence[Adapter | None], owners: Owners, only: Container[nn.Module] | None = None
) -> Iterator[None]:
    """`adapters` has each chunk's."""
    with ExitStack() as hooks:
        for adapter in filter(None, set(adapters)):
            rows = _Rows(torch.tensor([each is adapter for each in adapters]), owners)
            for layer, pair in weights_of(adapter).layers.items():
                if only is None or layer in only:
                    hooks.enter_context(after(layer, partial(_add, layer, pair, rows)))
        yield


class _Rows:
    """One adapter's. Nearly all layers have the same owners, so each lookup is kept."""

    def __init__(self, is_own_chunk: Tensor, owners: Owners) -> None:
        self._is_own_chunk = is_own_chunk
        self._owners = owners
        self._found: dict[Tensor, Tensor] = {}

    def of(self, layer: nn.Module, output: Tensor) -> Tensor:
        owners = self._owners(layer, len(output))
        if owners not in self._found:
            self._found[owners] = self._is_own_chunk[owners].nonzero()[:, 0].to(output.device)
        return self._found[owners]


def _add(layer: nn.Module, pair: LowRank, rows: _Rows, x: Tensor, output: Tensor) -> Tensor:
    flat = output.flatten(0, -2)
    own = rows.of(layer, flat)
    if isinstance(layer, nn.Embedding):
        narrow = pair.down.T[x.flatten()[own]]
    else:
        narrow = x.flatten(0, -2)[own].float() @ pair.down.T
    return flat.index_add_(0, own, (narrow @ pair.up).to(flat.dtype)).view(output.shape)
