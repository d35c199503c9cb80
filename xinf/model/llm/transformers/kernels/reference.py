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

    def prepare_weights(self, model: nn.Module) -> None:
        """Give the matrices, which are loaded as stored, the form that these kernels use."""
        if next(model.parameters()).is_cpu:
            model.float()

    def allocate(self, num_pages: int, keys: Tensor, values: Tensor) -> Pages:
        """Untouched pages for KV like `keys` and `values`, [tokens, heads, width]."""
        return Pages(*(x.new_empty(num_pages, PAGE_SIZE, *x.shape[1:]) for x in (keys, values)))

    def store(self, pages: Pages, keys: Tensor, values: Tensor, batch: PackedBatch) -> None:
        pages.keys[batch.write_slots] = keys
        pages.values[batch.write_slots] = values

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
    lengths = [chunk.end for chunk in batch.chunks]
    sequences = zip(
        queries.split([len(chunk.tokens) for chunk in batch.chunks]),
        keys.split(lengths),
        values.split(lengths),
        strict=True,
    )
    return torch.cat([_attend_one(*sequence, scoring) for sequence in sequences])


def _attend_one(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """The queries belong to the last of the keys' tokens."""
    if len(queries) > _MAX_QUERIES:
        cut = len(queries) // 2
        earlier = _attend_one(queries[:-cut], keys[:-cut], values[:-cut], scoring)
        return torch.cat([earlier, _attend_one(queries[-cut:], keys, values, scoring)])
    if scoring.window:
        reach = len(queries) + scoring.window - 1
        keys, values = keys[-reach:], values[-reach:]
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    # In float32, because unscaled products overflow float16 and are too coarse in bfloat16.
    scores = torch.einsum("qhgd,khd->hgqk", grouped.float(), keys.float()) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - positions
    scores.masked_fill_((distance < 0) | (distance >= (scoring.window or len(keys))), -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(*scores.shape[:2], 1, 1)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : len(keys)].to(values.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
