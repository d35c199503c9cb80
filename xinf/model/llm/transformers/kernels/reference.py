"""Plain PyTorch kernels. They run on any device, and tuned ones are checked against them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xinf.engine.options import PAGE_SIZE
from xinf.model.llm.transformers.kernels.paging import (
    Forward,
    PackedBatch,
    Pages,
    Scoring,
)

_MAX_QUERIES = 128  # scored at once, which bounds the memory for scores


class Kernels:
    name = "portable kernels"
    rounds_inputs = False  # to fewer bits than float32, so two exact paths drift apart
    is_asynchronous = False  # whether it only queues work, from a batch's tensors alone

    def prepare_weights(self, model: nn.Module) -> None:
        """Give the matrices, which are loaded as stored, the form that these kernels use."""
        if next(model.parameters()).is_cpu:
            model.float()

    def allocate(self, num_pages: int, keys: Tensor, values: Tensor) -> Pages:
        """Untouched pages for KV like `keys` and `values`, [tokens, heads, width]."""
        return Pages(*(x.new_empty(num_pages, PAGE_SIZE, *x.shape[1:]) for x in (keys, values)))

    def store(self, pages: Pages, keys: Tensor, values: Tensor, batch: PackedBatch) -> None:
        places = batch.slots // PAGE_SIZE, batch.slots % PAGE_SIZE
        pages.keys[places], pages.values[places] = keys, values

    def attend(self, queries: Tensor, pages: Pages, batch: PackedBatch, scoring: Scoring) -> Tensor:
        """[rows, query heads, key width] to [rows, query heads, value width]."""
        slots = batch.context_slots
        return attend_gathered(queries, pages.keys[slots], pages.values[slots], batch, scoring)

    def fuse_llama(
        self, model: Any, pages: Mapping[int, Pages], windows: list[int | None], max_rows: int
    ) -> Forward | None:
        return None


def attend_gathered(
    queries: Tensor,  # [rows, query heads, key width]
    keys: Tensor,  # [all the chunks' contexts end to end, heads, key width]
    values: Tensor,  # [the same, heads, value width]
    batch: PackedBatch,
    scoring: Scoring,
) -> Tensor:
    lengths = [len(positions) for positions in batch.context_positions]
    reach = batch.positions if scoring.ahead is None else batch.positions + scoring.ahead
    contexts = batch.context_positions, keys.split(lengths), values.split(lengths)
    attended = []
    for chunk, first_row, *context in zip(batch.chunks, batch.first_rows, *contexts, strict=True):
        for start in range(chunk.start, chunk.end, _MAX_QUERIES):
            stop = min(start + _MAX_QUERIES, chunk.end)
            rows = slice(first_row + start - chunk.start, first_row + stop - chunk.start)
            oldest = max(start - scoring.window + 1, 0) if scoring.window else 0
            bounds = torch.tensor([oldest, stop if scoring.ahead is None else chunk.end])
            seen = slice(*torch.searchsorted(context[0], bounds).tolist())
            positions, own_keys, own_values = (x[seen].to(keys.device) for x in context)
            hidden = hidden_keys(batch.positions[rows], reach[rows], positions, scoring.window)
            attended.append(_attend(queries[rows], own_keys, own_values, hidden, scoring))
    return torch.cat(attended)


def hidden_keys(queries: Tensor, reach: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """[queries, keys], from the positions of each and of the last key that each query sees."""
    hidden = keys > reach[:, None]
    return hidden | (keys <= queries[:, None] - window) if window else hidden


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scoring: Scoring
) -> Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    # In float32, because unscaled products overflow float16 and are too coarse in bfloat16.
    scores = torch.einsum("qhgd,khd->hgqk", grouped.float(), keys.float()) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores.masked_fill_(hidden, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(*scores.shape[:2], 1, 1)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
