"""The operations between a layer's matrix products. All take contiguous tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from xinf.engine.options import PAGE_SIZE

_GATE_TILE = 1024


def store(pool: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Write `rows`, [rows, heads, width], to their slots. A negative slot is padding."""
    _, heads, width = rows.shape
    _store[(len(rows),)](
        pool, rows.contiguous(), slots, PAGE=PAGE_SIZE, **_head_sizes(heads, width)
    )


def add_and_norm(hidden: Tensor, addend: Tensor | None, norm: Any) -> Tensor:
    """Add to `hidden` in place, and return its RMS norm."""
    out, width = torch.empty_like(hidden), hidden.shape[1]
    sizes = {"WIDTH": width, "TILE": triton.next_power_of_2(width)}
    _add_and_norm[(len(hidden),)](hidden, addend, norm.weight, out, norm.variance_epsilon, **sizes)
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, norm: Any) -> None:
    """Apply rotary positions in place to [rows, heads, width], after each head's `norm`, if any."""
    weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    _rotate[(len(x),)](x, cos, sin, weight, epsilon, **_head_sizes(x.shape[1], x.shape[2] // 2))


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """`up *= silu(gate)`."""
    _silu_gate[(triton.cdiv(up.numel(), _GATE_TILE),)](gate, up, up.numel(), TILE=_GATE_TILE)
    return up


def _head_sizes(heads: int, width: int) -> dict[str, int]:
    tiles = {"HEAD_TILE": triton.next_power_of_2(heads), "TILE": triton.next_power_of_2(width)}
    return {"HEADS": heads, "WIDTH": width, **tiles}


@triton.jit
def _store(
    pool, rows, slots, PAGE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, head, column = (
        tl.program_id(0),
        tl.arange(0, HEAD_TILE)[:, None],
        tl.arange(0, TILE)[None, :],
    )
    slot = tl.load(slots + row)
    if slot < 0:
        return
    is_real = (head < HEADS) & (column < WIDTH)
    values = tl.load(rows + (row * HEADS + head) * WIDTH + column, is_real)
    place = (slot // PAGE * HEADS + head) * PAGE + slot % PAGE
    tl.store(pool + place * WIDTH + column, values, is_real)


@triton.jit
def _add_and_norm(hidden, addend, weight, out, epsilon, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    at, is_real = tl.program_id(0) * WIDTH + column, column < WIDTH
    x = tl.load(hidden + at, is_real, 0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + at, is_real, 0).to(tl.float32)
        tl.debug_barrier()  # on a narrow row several warps load each value
        tl.store(hidden + at, x, is_real)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(out + at, normed * tl.load(weight + column, is_real, 0).to(tl.float32), is_real)


@triton.jit
def _rotate(
    x, cosines, sines, weight, epsilon,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """WIDTH is half a head's."""
    row, head, column = (
        tl.program_id(0),
        tl.arange(0, HEAD_TILE)[:, None],
        tl.arange(0, TILE)[None, :],
    )
    in_half = column < WIDTH
    at, is_real = x + (row * HEADS + head) * 2 * WIDTH + column, (head < HEADS) & in_half
    a, b = tl.load(at, is_real, 0).to(tl.float32), tl.load(at + WIDTH, is_real, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * WIDTH) + epsilon)[:, None]
        a *= scale * tl.load(weight + column, in_half, 0).to(tl.float32)
        b *= scale * tl.load(weight + WIDTH + column, in_half, 0).to(tl.float32)
    cos = tl.load(cosines + row * 2 * WIDTH + column, in_half, 0).to(tl.float32)
    sin = tl.load(sines + row * 2 * WIDTH + column, in_half, 0).to(tl.float32)
    tl.debug_barrier()
    tl.store(at, a * cos - b * sin, is_real)
    tl.store(at + WIDTH, b * cos + a * sin, is_real)


@triton.jit
def _silu_gate(gates, ups, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    gate = tl.load(gates + at, at < count, 0).to(tl.float32)
    up = tl.load(ups + at, at < count, 0).to(tl.float32)
    tl.store(ups + at, up * gate * tl.sigmoid(gate), at < count)
