"""Rounds weights to int8 with a scale for each output, and their inputs to int16 in blocks.

Inputs keep 15 bits, so their outliers need no special care.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xinf.model.llm.transformers.kernels.cpu.jit import advance, f32, i32, jit, larger, shorts_at
from xinf.model.llm.transformers.kernels.cpu.program import Matrix, kernel, matrix, row_of, share

BLOCK = 512  # pairs that are summed as integers: 2 * BLOCK * 127 * _PEAK is under 2**31
_PEAK = 16383
_MARGIN = 16  # words before each block, of which the last is its scale


class Narrow(NamedTuple):
    x: Matrix
    out: Matrix
    depth: int


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, depth] as [outputs, pairs] of int16 that hold two int8 each, and the scales."""
    scales = weight.abs().amax(1).float().div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = weight.float().div(scales[:, None]).round_().to(torch.int8)
    return functional.pad(rounded, (0, weight.shape[1] % 2)).contiguous().view(torch.int16), scales


def dequantize(pairs: Tensor, scales: Tensor, depth: int) -> Tensor:
    return pairs.contiguous().view(torch.int8)[..., :depth] * scales[..., None]


def buffer_for(rows: int, depth: int) -> Tensor:
    pairs = -(-depth // 2)
    return torch.empty(rows, pairs + _MARGIN * -(-pairs // BLOCK))


def narrow(x: Tensor, buffer: Tensor) -> Narrow:
    return Narrow(matrix(x), matrix(buffer), x.shape[1])


@jit
def block_of(row: Any, number: int) -> Any:
    return advance(row, number * (BLOCK + _MARGIN) + _MARGIN)


@kernel(Narrow)
def _narrow(operands: Any, batch: Any, part: int) -> None:
    op = operands[0]
    first, end = share(batch[0].rows, part, batch[0].parts)
    for row in range(first, end):
        for start in range(0, op.depth, 2 * BLOCK):
            x, count = advance(row_of(op.x, row), start), min(2 * BLOCK, op.depth - start)
            block = block_of(row_of(op.out, row), start // (2 * BLOCK))
            peak, poison = f32(1e-30), f32(0)
            for i in range(count):
                peak = larger(peak, abs(x[i]))
                poison += x[i] * f32(0)  # so that a NaN shows in the product
            advance(block, -1)[0] = peak / f32(_PEAK) + poison
            out, factor = shorts_at(block), f32(_PEAK) / peak
            for i in range(count):
                out[i] = i32(np.rint(x[i] * factor))
            if count % 2:
                out[count] = 0
