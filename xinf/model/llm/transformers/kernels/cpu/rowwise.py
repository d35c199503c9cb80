"""The operations between a layer's matrix products. Each treats every row alone."""

import math
from typing import Any, NamedTuple

from xinf.model.llm.transformers.kernels.cpu.jit import Floats, advance, exp, f32
from xinf.model.llm.transformers.kernels.cpu.program import Matrix, kernel, row_of, share


class RmsNorm(NamedTuple):
    """Normalize each of a row's `groups` runs of `width` values."""

    x: Matrix
    out: Matrix
    weight: Floats
    groups: int
    width: int
    epsilon: float


class Rotate(NamedTuple):
    """Apply rotary positions in place, pairing the two halves of each head."""

    x: Matrix
    cos: Matrix
    sin: Matrix
    heads: int
    width: int


class SiluGate(NamedTuple):
    """`up *= silu(gate)`."""

    gate: Matrix
    up: Matrix
    width: int


@kernel(RmsNorm)
def _rms_norm(operands: Any, batch: Any, part: int) -> None:
    op = operands[0]
    first, end = share(batch[0].rows, part, batch[0].parts)
    for row in range(first, end):
        for offset in range(0, op.groups * op.width, op.width):
            x, out = advance(row_of(op.x, row), offset), advance(row_of(op.out, row), offset)
            squares = f32(0)
            for i in range(op.width):
                squares += x[i] * x[i]
            scale = f32(1 / math.sqrt(squares / op.width + op.epsilon))
            for i in range(op.width):
                out[i] = x[i] * scale * op.weight[i]


@kernel(Rotate)
def _rotate(operands: Any, batch: Any, part: int) -> None:
    op = operands[0]
    first, end = share(batch[0].rows, part, batch[0].parts)
    for row in range(first, end):
        cos, sin = row_of(op.cos, row), row_of(op.sin, row)
        for head in range(op.heads):
            real = advance(row_of(op.x, row), head * op.width)
            imaginary = advance(real, op.width // 2)
            for i in range(op.width // 2):
                a, b = real[i], imaginary[i]
                real[i], imaginary[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]


@kernel(SiluGate)
def _silu_gate(operands: Any, batch: Any, part: int) -> None:
    op = operands[0]
    # By columns, so that each thread takes up the values that it has just computed.
    first, end = share(op.width, part, batch[0].parts)
    for row in range(batch[0].rows):
        gate, up = row_of(op.gate, row), row_of(op.up, row)
        for i in range(first, end):
            up[i] *= gate[i] / (f32(1) + exp(-gate[i]))
