"""Attention that reads KV pages in place, for prefill and decode alike.

Keys are stored [page, head, width, slot] and values [page, head, slot, width], so that a page is
a panel for `multiply_tile` in both products.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xinf.engine.options import PAGE_SIZE
from xinf.model.llm.transformers.kernels.cpu.jit import (
    Floats,
    Ints,
    advance,
    exp,
    f32,
    is_null,
    jit,
    larger,
)
from xinf.model.llm.transformers.kernels.cpu.program import (
    Batch,
    Matrix,
    Operation,
    kernel,
    matrix,
    row_of,
    share,
)
from xinf.model.llm.transformers.kernels.cpu.tile import PANEL, TILE_ROWS, multiply_tile
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Pages, Scoring

_BLOCK_ROWS = 48  # queries that go through a page together
_SEGMENT = 16 * PAGE_SIZE  # keys scored at once; the softmax carries over between segments
_SCORES_STRIDE = _SEGMENT + 16  # not a power of two, or rows would evict each other from L1
_LOWEST = -3e38
_ALL_HIDDEN = (1 << PAGE_SIZE) - 1


class _Pool(NamedTuple):
    keys: Floats
    values: Floats
    heads: int
    key_width: int
    value_width: int
    value_stride: int  # the width, rounded up to whole panels


class _Table(NamedTuple):
    """One sequence's part of a batch's page tables and masks."""

    pages: Ints
    masks: Ints
    has_masks: bool


class _Store(NamedTuple):
    pool: _Pool
    keys: Matrix
    values: Matrix


class _Attend(NamedTuple):
    pool: _Pool
    queries: Matrix
    out: Matrix
    scratch: Matrix  # a row for each part
    group: int  # query heads for each KV head
    block_tokens: int
    scale: float
    softcap: float
    window: int
    sinks: Floats
    ahead: Ints


OPERATIONS = _Attend, _Store


def allocate(num_pages: int, heads: int, key_width: int, value_width: int) -> Pages:
    keys = torch.empty(num_pages, heads, key_width, PAGE_SIZE)
    values = torch.empty(num_pages, heads, PAGE_SIZE, value_width + -value_width % PANEL)
    return Pages(keys.permute(0, 3, 1, 2), values.transpose(1, 2)[..., :value_width])


def describe(batch: PackedBatch, parts: int) -> Batch:
    tables = batch.spans, batch.page_tables, batch.page_masks
    return Batch(batch.num_rows, parts, len(batch.chunks), *tables)


def scratch_for(pages: Pages, query_heads: int, parts: int) -> Tensor:
    pool = _pool(pages)
    rows = max(_BLOCK_ROWS, query_heads // pool.heads)
    return torch.empty(parts, rows * (_SCORES_STRIDE + pool.key_width + pool.value_stride + 2))


def store(pages: Pages, keys: Tensor, values: Tensor) -> Operation:
    """Write keys and values, [rows, heads * width], into their rows' slots."""
    return _Store(_pool(pages), matrix(keys), matrix(values))


def attend(
    queries: Tensor,  # [rows, query heads * key width]
    pages: Pages,
    scoring: Scoring,
    scratch: Tensor,
    out: Tensor,  # [rows, query heads * value width]
) -> Operation:
    pool = _pool(pages)
    group = queries.shape[1] // (pool.heads * pool.key_width)
    return _Attend(
        pool=pool,
        queries=matrix(queries),
        out=matrix(out),
        scratch=matrix(scratch),
        group=group,
        block_tokens=max(_BLOCK_ROWS // group, 1),
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        window=scoring.window or 1 << 40,
        sinks=scoring.sinks,
        ahead=scoring.ahead,
    )


def _pool(pages: Pages) -> _Pool:
    _, _, heads, key_width = pages.keys.shape
    values = pages.values
    return _Pool(pages.keys, values, heads, key_width, values.shape[3], values.stride(1))


@kernel(_Store)
def _store(operands: Any, batches: Any, part: int) -> None:
    (pool, keys, values), batch = operands[0], batches[0]
    first, end = share(batch.rows, part, batch.parts)
    for number in range(batch.num_spans):
        span = advance(batch.spans, 4 * number)
        for row in range(max(first, span[0]), min(end, span[0] + span[1])):
            position = span[2] + row - span[0]
            page, slot = batch.page_tables[span[3] + position // PAGE_SIZE], position % PAGE_SIZE
            page_keys = advance(pool.keys, page * pool.heads * pool.key_width * PAGE_SIZE + slot)
            for i in range(pool.heads * pool.key_width):
                page_keys[i * PAGE_SIZE] = row_of(keys, row)[i]
            for head in range(pool.heads):
                target = ((page * pool.heads + head) * PAGE_SIZE + slot) * pool.value_stride
                source = advance(row_of(values, row), head * pool.value_width)
                _scale(source, f32(1), advance(pool.values, target), pool.value_width)


@kernel(_Attend)
def _attend(operands: Any, batches: Any, part: int) -> None:
    op, batch = operands[0], batches[0]
    task = 0
    # Head by head, so that a prefix which sequences share is still in cache for the next one.
    for head in range(op.pool.heads):
        for number in range(batch.num_spans):
            span = advance(batch.spans, 4 * number)
            pages, masks = advance(batch.page_tables, span[3]), advance(batch.page_masks, span[3])
            table = _Table(pages, masks, not is_null(batch.page_masks))
            for offset in range(0, span[1], op.block_tokens):
                if task % batch.parts == part:
                    tokens = min(op.block_tokens, span[1] - offset)
                    _attend_block(op, part, table, head, span[0] + offset, span[2] + offset, tokens)
                task += 1


@jit
def _attend_block(
    op: _Attend, part: int, table: _Table, head: int, first_row: int, position: int, tokens: int
) -> None:
    """Consecutive tokens of one sequence against one KV head: a row per token and query head."""
    pool, rows = op.pool, tokens * op.group
    scores = Matrix(row_of(op.scratch, part), _SCORES_STRIDE)
    queries = Matrix(row_of(scores, rows), pool.key_width)
    sums = Matrix(row_of(queries, rows), pool.value_stride)
    peaks = row_of(sums, rows)
    totals = advance(peaks, rows)
    for row in range(rows):
        token, query_head = row // op.group, head * op.group + row % op.group
        query = advance(row_of(op.queries, first_row + token), query_head * pool.key_width)
        _scale(query, f32(op.scale), row_of(queries, row), pool.key_width)
        _clear(row_of(sums, row), 0, pool.value_stride)
        peaks[row] = _LOWEST if is_null(op.sinks) else op.sinks[query_head]
        totals[row] = 0 if is_null(op.sinks) else 1

    oldest, end = max(position - op.window + 1, 0) // PAGE_SIZE * PAGE_SIZE, 0
    for token in range(tokens):
        end = max(end, position + token + _ahead(op, first_row + token) + 1)
    for segment in range(oldest // _SEGMENT * _SEGMENT, end, _SEGMENT):
        start, stop = max(segment, oldest), min(segment + _SEGMENT, end)
        if _hides_all(table, start, stop):
            continue
        _score_keys(pool, table, head, start, stop, queries, scores, rows)
        for row in range(rows):
            own = position + row // op.group
            newest = own + _ahead(op, first_row + row // op.group)
            low = min(max(own - op.window + 1, start), stop) - start
            high = max(min(newest + 1, stop) - start, low)
            weights = row_of(scores, row)
            if op.softcap:
                _cap(advance(weights, low), high - low, f32(op.softcap))
            if table.has_masks:
                _hide(table, start, stop, weights)
            peak, total = _exponentiate(advance(weights, low), high - low, peaks[row])
            _clear(weights, 0, low)
            _clear(weights, high, stop - start)
            decay = exp(peaks[row] - peak)
            _scale(row_of(sums, row), decay, row_of(sums, row), pool.value_stride)
            peaks[row], totals[row] = peak, totals[row] * decay + total
        _add_values(pool, table, head, start, stop, scores, sums, rows)

    for row in range(rows):
        token, query_head = row // op.group, head * op.group + row % op.group
        out = advance(row_of(op.out, first_row + token), query_head * pool.value_width)
        _scale(row_of(sums, row), f32(1) / totals[row], out, pool.value_width)


@jit
def _ahead(op: _Attend, row: int) -> Any:
    return 0 if is_null(op.ahead) else op.ahead[row]


@jit
def _hides_all(table: _Table, start: int, stop: int) -> bool:
    """If so these pages must not be read: they may have been freed."""
    if not table.has_masks:
        return False
    for first in range(start, stop, PAGE_SIZE):
        if table.masks[first // PAGE_SIZE] != _ALL_HIDDEN:
            return False
    return True


@jit
def _hide(table: _Table, start: int, stop: int, scores: Any) -> None:
    for first in range(start, stop, PAGE_SIZE):
        mask = table.masks[first // PAGE_SIZE]
        for slot in range(PAGE_SIZE if mask else 0):
            if mask >> slot & 1:
                scores[first - start + slot] = f32(-math.inf)


@jit
def _score_keys(
    pool: _Pool, table: _Table, head: int, start: int, stop: int,
    queries: Matrix, scores: Matrix, rows: int,
) -> None:  # fmt: skip
    size = pool.key_width * PAGE_SIZE
    for first in range(start, stop, PAGE_SIZE):
        if _hides_all(table, first, first + 1):
            continue
        page = advance(pool.keys, (table.pages[first // PAGE_SIZE] * pool.heads + head) * size)
        next_page = table.pages[min(first + PAGE_SIZE, stop - 1) // PAGE_SIZE]
        upcoming = advance(pool.keys, (next_page * pool.heads + head) * size)
        for slot in range(0, PAGE_SIZE, PANEL):
            out = Matrix(advance(scores.data, first - start + slot), scores.stride)
            panel = Matrix(advance(page, slot), PAGE_SIZE)
            _multiply(queries, panel, out, rows, pool.key_width, False, advance(upcoming, slot))


@jit
def _add_values(
    pool: _Pool, table: _Table, head: int, start: int, stop: int,
    weights: Matrix, sums: Matrix, rows: int,
) -> None:  # fmt: skip
    size = pool.value_stride * PAGE_SIZE
    for first in range(start, stop, PAGE_SIZE):
        if _hides_all(table, first, first + 1):
            continue
        page = advance(pool.values, (table.pages[first // PAGE_SIZE] * pool.heads + head) * size)
        next_page = table.pages[min(first + PAGE_SIZE, stop - 1) // PAGE_SIZE]
        upcoming = advance(pool.values, (next_page * pool.heads + head) * size)
        page_weights = Matrix(advance(weights.data, first - start), weights.stride)
        filled = min(PAGE_SIZE, stop - first)  # later slots hold whatever was there before
        for column in range(0, pool.value_stride, PANEL):
            out = Matrix(advance(sums.data, column), sums.stride)
            panel = Matrix(advance(page, column), pool.value_stride)
            _multiply(page_weights, panel, out, rows, filled, True, advance(upcoming, column))


@jit
def _multiply(
    a: Matrix, panel: Matrix, out: Matrix, rows: int, depth: int, add: bool, upcoming: Any
) -> None:
    for row in range(0, rows, TILE_ROWS):
        multiply_tile(
            row_of(a, row), a.stride, panel.data, panel.stride, row_of(out, row), out.stride,
            min(TILE_ROWS, rows - row), depth, add,
            upcoming, 0 if row else 4 * panel.stride, out.data,
        )  # fmt: skip


@jit
def _cap(scores: Any, count: int, cap: Any) -> None:
    for i in range(count):
        growth = exp(f32(2) * scores[i] / cap)
        scores[i] = cap * (growth - f32(1)) / (growth + f32(1))


@jit
def _exponentiate(scores: Any, count: int, peak: Any) -> tuple[Any, Any]:
    """Replace each score with e**(score - peak), raising the peak first. Return it and the sum."""
    for i in range(count):
        peak = larger(peak, scores[i])
    total = f32(0)
    for i in range(count):
        scores[i] = exp(scores[i] - peak)
        total += scores[i]
    return peak, total


@jit
def _scale(source: Any, factor: Any, target: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i] * factor


@jit
def _clear(target: Any, start: int, stop: int) -> None:
    for i in range(start, stop):
        target[i] = 0
