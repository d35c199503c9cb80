"""The padded runner: stock forward passes on stock caches, for models that cannot be packed.

A sequence fills a cache of its own. When it starts to decode, that cache is merged into the
batch's, which is reduced again when the sequence leaves. It reads no pages: they only count tokens.
"""

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xinf.engine.options import PAGE_SIZE
from xinf.engine.step import Chunk, Step
from xinf.model.llm.transformers.family import Family

MAX_PADDING_FACTOR = 2  # the batch holds at most this many slots for each token in it


@dataclass
class _Rows:
    """Sequences that share a cache, each padded on the left to the longest."""

    cache: Any
    lengths: dict[int, int]  # by sequence id, in the order of the cache's rows


class PaddedRunner:
    def __init__(self, model: Any, family: Family, *, batched: bool, chunked: bool) -> None:
        """Without `chunked`, a prompt's chunks are put off and then run in one pass."""
        self._model = model
        self._family = family
        self._batched = batched
        self._chunked = chunked
        self._restart_length = family.restart_length()
        self._parameters = inspect.signature(model.forward).parameters
        self._tokens: dict[int, list[int]] = {}
        self._alone: dict[int, _Rows] = {}
        self._batch = _Rows(None, {})

    def __call__(self, step: Step) -> Tensor:
        for sequence_id in step.released:
            self._tokens.pop(sequence_id, None)
            self._alone.pop(sequence_id, None)
        for chunk in step.chunks:
            self._tokens.setdefault(chunk.sequence_id, []).extend(chunk.tokens)
        cached = self._alone.keys() | self._batch.lengths.keys()
        decoding = [c for c in step.chunks if c.sequence_id in cached and len(c.tokens) == 1]
        self._regroup(_worth_batching(decoding) if self._batched else [])

        logits: dict[int, Tensor] = {}
        if self._batch.lengths:
            logits.update(zip(self._batch.lengths, self._forward(self._batch), strict=True))
        for chunk in step.chunks:
            if chunk.sequence_id not in logits and (rows := self._rows_to_run(chunk)):
                logits[chunk.sequence_id] = self._forward(rows)[0]
        wanted = [logits[chunk.sequence_id] for chunk in step.chunks if chunk.needs_logits]
        return torch.stack(wanted) if wanted else torch.empty(0)

    def _regroup(self, members: list[int]) -> None:
        """Make the batch hold exactly these sequences."""
        if set(members) == set(self._batch.lengths):
            return
        batch, self._batch = self._batch, _Rows(None, {})
        for sequence_id in batch.lengths.keys() & self._tokens.keys() - set(members):
            self._alone[sequence_id] = self._reduce(batch, [sequence_id])
        staying = batch.lengths.keys() & members
        parts = [self._reduce(batch, staying)] if staying else []
        parts += [self._alone.pop(member) for member in members if member not in staying]
        if parts:
            self._batch = self._merge(parts)

    def _merge(self, parts: list[_Rows]) -> _Rows:
        if len(parts) == 1:
            return parts[0]
        lengths = {id_: length for part in parts for id_, length in part.lengths.items()}
        caches = [part.cache for part in parts]
        return _Rows(self._family.merge_caches(caches, max(lengths.values())), lengths)

    def _reduce(self, batch: _Rows, kept: Collection[int]) -> _Rows:
        if len(kept) == len(batch.lengths):
            return batch
        rows = [row for row, id_ in enumerate(batch.lengths) if id_ in kept]
        lengths = {id_: length for id_, length in batch.lengths.items() if id_ in kept}
        return _Rows(self._family.reduce_cache(batch.cache, rows, max(lengths.values())), lengths)

    def _rows_to_run(self, chunk: Chunk) -> _Rows | None:
        """The chunk's own cache, or None if its tokens should wait for a later chunk."""
        id_, limit = chunk.sequence_id, self._restart_length
        if not (self._chunked or chunk.needs_logits):
            return None
        rows = self._alone.get(id_)
        if rows is None or (limit is not None and rows.lengths[id_] <= limit < chunk.end):
            rows = self._alone[id_] = _Rows(self._family.new_cache(), {id_: 0})
        return rows

    def _forward(self, rows: _Rows) -> Tensor:
        """Run the tokens that the cache lacks, equally many for each row. [rows, vocabulary]."""
        device = self._model.device
        new = [self._tokens[id_][length:] for id_, length in rows.lengths.items()]
        rows.lengths = {id_: len(self._tokens[id_]) for id_ in rows.lengths}
        longest = max(rows.lengths.values())
        lengths = torch.tensor([*rows.lengths.values()], device=device)
        positions = lengths[:, None] + torch.arange(-longest, 0, device=device)
        optional = {"position_ids": positions[:, -len(new[0]) :], "logits_to_keep": 1}
        logits: Tensor = self._model(
            input_ids=torch.tensor(new, device=device),
            attention_mask=(positions >= 0).long() if len(rows.lengths) > 1 else None,
            cache=rows.cache,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._parameters},
        ).logits
        return logits[:, -1]


def _worth_batching(chunks: list[Chunk]) -> list[int]:
    """The most sequences of similar length. One long row would pad all the short ones."""
    chunks = sorted(chunks, key=lambda chunk: chunk.end)
    best: list[Chunk] = []
    for last, longest in enumerate(chunks):
        num_tokens = 0
        for rows, chunk in enumerate(reversed(chunks[: last + 1]), start=1):
            num_tokens += max(chunk.end, PAGE_SIZE)
            if len(best) < rows <= MAX_PADDING_FACTOR * num_tokens / longest.end:
                best = chunks[last + 1 - rows : last + 1]
    return [chunk.sequence_id for chunk in best]
