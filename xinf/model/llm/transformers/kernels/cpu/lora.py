"""Adds each chunk's own LoRA adapter to a matrix product, inside a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xinf.engine.adapter import Adapter
from xinf.engine.step import Chunk
from xinf.model.llm.transformers.adapters.weights import weights_of
from xinf.model.llm.transformers.kernels.cpu.jit import advance, f32, floats_at, ints_at, jit
from xinf.model.llm.transformers.kernels.cpu.program import Matrix, kernel, row_of, share


class AddLora(NamedTuple):
    """`out += x @ down.T @ up`, with the matrices at `site` in each chunk's table."""

    x: Matrix
    out: Matrix
    inputs: int
    outputs: int
    site: int


class Sites:
    """The layers that a program adapts, in the order of an adapter's table."""

    def __init__(self) -> None:
        self._layers: list[nn.Module] = []

    def add(self, layer: nn.Module) -> int:
        self._layers.append(layer)
        return len(self._layers) - 1

    def tables(self, chunks: Sequence[Chunk]) -> Tensor:
        """The address of each chunk's table, or 0."""
        return torch.tensor([self._table(c.adapter).data_ptr() if c.adapter else 0 for c in chunks])

    def _table(self, adapter: Adapter) -> Tensor:
        """[sites, 3]: the rank, and the addresses of `down` and `up`."""
        weights = weights_of(adapter)
        if self not in weights.derived:
            pairs = map(weights.layers.get, self._layers)
            weights.derived[self] = torch.tensor(
                [(len(p.up), p.down.data_ptr(), p.up.data_ptr()) if p else (0, 0, 0) for p in pairs]
            )
        table: Tensor = weights.derived[self]
        return table


@kernel(AddLora)
def _add_lora(operands: Any, batches: Any, part: int) -> None:
    op, batch = operands[0], batches[0]
    first, end = share(batch.rows, part, batch.parts)
    for number in range(batch.num_spans):
        if batch.adapters[number] == 0:
            continue
        span = advance(batch.spans, 4 * number)
        site = advance(ints_at(batch.adapters[number]), 3 * op.site)
        down, up = Matrix(floats_at(site[1]), op.inputs), Matrix(floats_at(site[2]), op.outputs)
        for row in range(max(first, span[0]), min(end, span[0] + span[1])):
            for rank in range(site[0]):
                amount = _dot(row_of(op.x, row), row_of(down, rank), op.inputs)
                _add_scaled(row_of(up, rank), amount, row_of(op.out, row), op.outputs)


@jit
def _dot(left: Any, right: Any, count: int) -> Any:
    total = f32(0)
    for i in range(count):
        total += left[i] * right[i]
    return total


@jit
def _add_scaled(source: Any, factor: Any, target: Any, count: int) -> None:
    for i in range(count):
        target[i] += source[i] * factor
