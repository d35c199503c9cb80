"""Attention that reads KV pages in place, for prefill and decode alike.

A program takes a few tokens of one sequence with all the query heads of one KV head, so a group
reads its keys once. In a decode each sequence's keys are also split among programs, or a small
batch would leave most of the device idle.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from xinf.engine.options import PAGE_SIZE
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Pages, Scoring

_LEAST_TILE = 16  # that a matrix product takes
_MAX_SPLITS = 16
_NO_WINDOW = 2**30
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which sees no key gives no NaN


def attend(queries: Tensor, pages: Pages, batch: PackedBatch, scoring: Scoring) -> Tensor:
    queries = queries.contiguous()
    rows, query_heads, key_width = queries.shape
    _, _, heads, value_width = pages.values.shape
    group, longest = query_heads // heads, max(len(chunk.tokens) for chunk in batch.chunks)
    # Tiles of queries, keys and values must fit in shared memory together.
    is_wide = key_width * queries.element_size() > 256
    tile_rows = _tile(max(group, _LEAST_TILE if longest == 1 else 32 if is_wide else 64))
    splits = _splits(queries.device, rows * heads) if longest == 1 else 1

    out = queries.new_empty(rows, query_heads, value_width)
    partial = out
    if splits > 1:  # each split's sums, then its peak and its total
        partial = out.new_empty(rows, query_heads, splits, value_width + 2, dtype=torch.float32)
    grid = triton.cdiv(longest, tile_rows // group) * splits, len(batch.chunks), heads
    _attend[grid](
        queries, pages.keys, pages.values, partial,
        batch.spans, batch.page_tables, batch.page_masks, scoring.sinks, scoring.ahead,
        scoring.scale, scoring.window or _NO_WINDOW, splits,
        SOFTCAP=float(scoring.softcap or 0), IS_SPLIT=splits > 1,
        HEADS=heads, GROUP=group, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, PAGE=PAGE_SIZE,
        ROWS=tile_rows, KEYS=32 if is_wide else 64,
        KEY_TILE=_tile(key_width), VALUE_TILE=_tile(value_width),
        num_stages=1 if is_wide else 2,
    )  # fmt: skip
    if splits > 1:
        _combine[(rows * query_heads,)](
            partial, out, splits, WIDTH=value_width, SPLITS=_MAX_SPLITS, TILE=_tile(value_width)
        )
    return out


def _tile(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST_TILE)


def _splits(device: torch.device, num_programs: int) -> int:
    return max(min(2 * _processors(device) // num_programs, _MAX_SPLITS), 1)


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # enough for the interpreter to split a small batch too
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit(do_not_specialize=["window", "splits"])
def _attend(
    queries,  # [rows, HEADS * GROUP, KEY_WIDTH]
    keys,  # [pages, HEADS, PAGE, KEY_WIDTH]
    values,  # [pages, HEADS, PAGE, VALUE_WIDTH]
    out, spans, page_tables, page_masks, sinks, ahead, scale, window, splits,
    SOFTCAP: tl.constexpr, IS_SPLIT: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    block, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    span, head = spans + 4 * tl.program_id(1), tl.program_id(2)
    first_row, table = tl.load(span), tl.load(span + 3)
    num_tokens, first_position = tl.load(span + 1).to(tl.int32), tl.load(span + 2).to(tl.int32)
    first_token = block * (ROWS // GROUP)
    if first_token >= num_tokens:
        return

    token = first_token + tl.arange(0, ROWS) // GROUP
    query_head = head * GROUP + tl.arange(0, ROWS) % GROUP
    is_real = token < tl.minimum(first_token + ROWS // GROUP, num_tokens)
    row = (first_row + token) * HEADS * GROUP + query_head
    key_columns, value_columns = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    in_key, in_value = key_columns < KEY_WIDTH, value_columns < VALUE_WIDTH
    query = tl.load(queries + row[:, None] * KEY_WIDTH + key_columns, is_real[:, None] & in_key, 0)

    position = first_position + token
    newest = position
    if ahead is not None:
        newest += tl.load(ahead + first_row + token, is_real, 0).to(tl.int32)
    oldest = tl.maximum(first_position + first_token - window + 1, 0)
    end = tl.max(tl.where(is_real, newest, 0)) + 1
    share = tl.cdiv(end - oldest, splits * KEYS) * KEYS
    start = oldest + split * share
    stop = tl.minimum(start + share, end)

    peak, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        has_sink = tl.where(is_real, split, 1) == 0
        peak = tl.where(has_sink, tl.load(sinks + query_head).to(tl.float32), peak)
        total = tl.where(has_sink, 1.0, total)
    sums = tl.zeros([ROWS, VALUE_TILE], tl.float32)
    for first_key in range(start, stop, KEYS):
        key_at = first_key + tl.arange(0, KEYS)
        is_there = key_at < stop
        if page_masks is not None:  # a hidden key's page may have been freed
            bits = tl.load(page_masks + table + key_at // PAGE, is_there, 0)
            is_there &= (bits >> (key_at % PAGE) & 1) == 0
        page = tl.load(page_tables + table + key_at // PAGE, is_there, 0)
        slot = ((page * HEADS + head) * PAGE + key_at % PAGE)[:, None]
        key = tl.load(keys + slot * KEY_WIDTH + key_columns, is_there[:, None] & in_key, 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        is_near = key_at[None, :] > position[:, None] - window
        is_seen = is_there[None, :] & is_near & (key_at[None, :] <= newest[:, None])
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        value = tl.load(
            values + slot * VALUE_WIDTH + value_columns, is_there[:, None] & in_value, 0
        )
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    is_stored = is_real[:, None] & in_value
    if IS_SPLIT:
        partial = out + (row * splits + split) * (VALUE_WIDTH + 2)
        tl.store(partial[:, None] + value_columns, sums, is_stored)
        tl.store(partial + VALUE_WIDTH, peak, is_real)
        tl.store(partial + VALUE_WIDTH + 1, total, is_real)
    else:
        attended = sums / tl.where(is_real, total, 1.0)[:, None]
        tl.store(out + row[:, None] * VALUE_WIDTH + value_columns, attended, is_stored)


@triton.jit(do_not_specialize=["splits"])
def _combine(partials, out, splits, WIDTH: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr):
    row, split, columns = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, TILE)
    partial, is_real = partials + (row * splits + split) * (WIDTH + 2), split < splits
    peaks = tl.load(partial + WIDTH, is_real, _LOWEST)
    decays = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(tl.load(partial + WIDTH + 1, is_real, 0) * decays)
    is_read = is_real[:, None] & (columns < WIDTH)[None, :]
    sums = tl.load(partial[:, None] + columns[None, :], is_read, 0) * decays[:, None]
    tl.store(out + row * WIDTH + columns, tl.sum(sums, 0) / total, columns < WIDTH)
