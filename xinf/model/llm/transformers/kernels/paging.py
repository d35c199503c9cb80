"""Paged KV as kernels see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from xinf.engine.options import PAGE_SIZE
from xinf.engine.step import Chunk


@dataclass(frozen=True)
class Pages:
    """One layer's KV. Both are [pages, PAGE_SIZE, heads, width], strided as the kernels like."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Scoring:
    """How a layer turns dot products into attention weights."""

    scale: float
    window: int | None = None  # counting the token itself
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads], a score that joins the softmax and has no value
    ahead: Tensor | None = None  # [rows], how many later tokens of its chunk each row also sees


class PackedBatch:
    """A step's chunks laid end to end, one row per token. Tensors are made when first needed."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = chunks
        self.device = device
        *self.first_rows, self.num_rows = accumulate((len(c.tokens) for c in chunks), initial=0)

    @cached_property
    def tokens(self) -> Tensor:
        return self._tensor([token for chunk in self.chunks for token in chunk.tokens])

    @cached_property
    def positions(self) -> Tensor:
        return self._tensor([i for chunk in self.chunks for i in range(chunk.start, chunk.end)])

    @cached_property
    def logit_rows(self) -> Tensor:
        """The rows to sample after, and then those that score a prompt."""
        chunks = list(zip(self.first_rows, self.chunks, strict=True))
        sampled = [row + len(c.tokens) - 1 for row, c in chunks if c.needs_logits]
        return self._tensor(sampled + [row + i for row, c in chunks for i in range(c.num_scored)])

    @cached_property
    def write_slots(self) -> tuple[Tensor, Tensor]:
        """The page and the offset in it of each row."""
        return self._slots([range(chunk.start, chunk.end) for chunk in self.chunks])

    @cached_property
    def context_slots(self) -> tuple[Tensor, Tensor]:
        """The page and offset of every token of each chunk's sequence so far, end to end."""
        return self._slots([range(chunk.end) for chunk in self.chunks])

    @cached_property
    def page_tables(self) -> Tensor:
        """All the chunks' page tables, end to end."""
        return self._tensor([page for chunk in self.chunks for page in chunk.pages])

    @cached_property
    def spans(self) -> Tensor:
        """[chunks, 4]: first row, number of rows, first position, offset in `page_tables`."""
        offsets = accumulate((len(chunk.pages) for chunk in self.chunks), initial=0)
        chunks = zip(self.first_rows, self.chunks, offsets, strict=False)
        return self._tensor([(row, len(c.tokens), c.start, offset) for row, c, offset in chunks])

    def _slots(self, ranges: list[range]) -> tuple[Tensor, Tensor]:
        indexes = [torch.arange(span.start, span.stop) for span in ranges]
        tables = (torch.tensor(chunk.pages) for chunk in self.chunks)
        pages = [table[index // PAGE_SIZE] for table, index in zip(tables, indexes, strict=True)]
        return torch.cat(pages).to(self.device), (torch.cat(indexes) % PAGE_SIZE).to(self.device)

    def _tensor(self, values: Sequence[int | tuple[int, ...]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)


Forward = Callable[[PackedBatch], Tensor]
"""Stores a batch's KV, and returns the logits of its `logit_rows`."""
