"""Matrix products with weights that stay as narrow as they were stored."""

from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from xinf.model.llm.transformers.kernels.cpu import int8
from xinf.model.llm.transformers.kernels.cpu.jit import Floats, advance, is_null
from xinf.model.llm.transformers.kernels.cpu.program import (
    Matrix,
    Operation,
    kernel,
    matrix,
    row_of,
    share,
)
from xinf.model.llm.transformers.kernels.cpu.tile import LANES, PANEL, TILE_ROWS, multiply_tile

# A block of the input and a block of a panel fit the L2 cache together.
_BLOCK_ROWS = 144
_BLOCK_DEPTH = 1024
_PREFETCH_ROWS = 64


class _Product(NamedTuple):
    x: Matrix
    out: Matrix
    bias: Floats
    scales: Floats  # if the weights are int8
    add: bool
    num_panels: int
    depth: int
    panel_stride: int  # in the pointer's elements
    panel_row_bytes: int


class _Float32Linear(NamedTuple):
    panels: Floats
    product: _Product


class _Float16Linear(NamedTuple):
    panels: Annotated[Any, types.CPointer(types.uint16)]
    product: _Product


class _BFloat16Linear(NamedTuple):
    panels: Annotated[Any, types.CPointer(types.uint32)]
    product: _Product


class _Int8Linear(NamedTuple):
    panels: Annotated[Any, types.CPointer(types.int16)]
    product: _Product


_OPERATIONS = {
    torch.float32: (_Float32Linear, PANEL),
    torch.float16: (_Float16Linear, PANEL),
    torch.bfloat16: (_BFloat16Linear, LANES),
    torch.int16: (_Int8Linear, PANEL),
}


def operations_for(dtype: torch.dtype) -> tuple[type, ...]:
    return (_Int8Linear, int8.Narrow) if dtype == torch.int8 else (_OPERATIONS[dtype][0],)


def panels_shape(weight: Tensor) -> tuple[int, int, int]:
    return -(-weight.shape[0] // PANEL), weight.shape[1], PANEL


def pack(weight: Tensor, panels: Tensor) -> None:
    """Copy `weight`, [outputs, depth], into `panels`."""
    if num_missing := -len(weight) % PANEL:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, num_missing))
    by_output(panels).copy_(weight.unflatten(0, (-1, 2, LANES)))


def by_output(panels: Tensor) -> Tensor:
    """A view of `panels` in the order of the weight's rows: [panels, 2, LANES, depth]."""
    if panels.dtype == torch.bfloat16:
        return torch.unflatten(panels, 2, (LANES, 2)).permute(0, 3, 2, 1)
    return torch.unflatten(panels, 2, (2, LANES)).permute(0, 2, 3, 1)


def linear(
    x: Tensor,
    panels: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    *,
    add: bool = False,
) -> Operation:
    """`out = x @ weight.T + bias`, or `+=`. `out` and `bias` must span whole panels.

    With `scales` the weights are int8, and `x` is a buffer that `int8.narrow` has filled.
    """
    num_panels, depth, _ = panels.shape
    widths = {out.shape[1], out.shape[1] if bias is None else len(bias)}
    inputs = depth if scales is None else int8.buffer_for(0, 2 * depth).shape[1]
    if x.shape[1] != inputs or widths != {num_panels * PANEL}:
        raise ValueError(f"panels {tuple(panels.shape)} do not map {x.shape[1]} to {widths}")
    operation, stride = _OPERATIONS[panels.dtype]
    sizes = num_panels, depth, stride, PANEL * panels.element_size()
    return operation(panels, _Product(matrix(x), matrix(out), bias, scales, add, *sizes))


@kernel(_Float32Linear, _Float16Linear, _BFloat16Linear, _Int8Linear)
def _linear(operands: Any, batch: Any, part: int) -> None:
    panels, op = operands[0]
    rows, stride = batch[0].rows, op.panel_stride
    first_panel, end_panel = share(op.num_panels, part, batch[0].parts)
    is_int8 = not is_null(op.scales)
    row_blocks = -(-rows // _BLOCK_ROWS)
    depth_blocks = -(-op.depth // (int8.BLOCK if is_int8 else _BLOCK_DEPTH))
    for row_block in range(row_blocks):
        first_row, end_row = share(rows, row_block, row_blocks)
        tiles = -(-(end_row - first_row) // TILE_ROWS)
        # A few rows stay in cache anyway, and then it is better to read each panel right through.
        panels_together = 1 if end_row - first_row <= 2 * TILE_ROWS else end_panel - first_panel
        for first in range(first_panel, end_panel, max(panels_together, 1)):
            for depth_block in range(depth_blocks):
                start, stop = share(op.depth, depth_block, depth_blocks)
                x = Matrix(advance(op.x.data, start), op.x.stride)
                if is_int8:  # whose blocks each have a scale
                    start, stop = (
                        depth_block * int8.BLOCK,
                        min((depth_block + 1) * int8.BLOCK, op.depth),
                    )
                    x = Matrix(int8.block_of(op.x.data, depth_block), op.x.stride)
                following = stop - start if panels_together == 1 else op.depth
                for number in range(first, first + panels_together):
                    panel = advance(panels, (number * op.depth + start) * stride)
                    for tile in range(tiles):
                        top, bottom = share(end_row - first_row, tile, tiles)
                        # Each tile prefetches its share of the next block of weights.
                        ahead = following + (stop - start) * tile // tiles
                        multiply_tile(
                            row_of(x, first_row + top), x.stride,
                            panel, stride,
                            advance(row_of(op.out, first_row + top), number * PANEL), op.out.stride,
                            bottom - top, stop - start, op.add != 0 or depth_block > 0,
                            advance(panel, (ahead if tiles > 1 else _PREFETCH_ROWS) * stride),
                            op.panel_row_bytes // tiles, advance(op.scales, number * PANEL),
                        )  # fmt: skip
    if not is_null(op.bias):
        for row in range(rows):
            out = row_of(op.out, row)
            for column in range(first_panel * PANEL, end_panel * PANEL):
                out[column] += op.bias[column]
