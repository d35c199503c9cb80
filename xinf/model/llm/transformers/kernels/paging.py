"""Paged KV as kernels see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xinf.engine.history import without
from xinf.engine.options import PAGE_SIZE
from xinf.engine.step import PENDING, Chunk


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


def staged(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """On the host. For a GPU it is pinned, so that copying it does not wait for the device."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def sent(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=device.type == "cuda")


class PackedBatch:
    """A step's chunks laid end to end, one row per token. Tensors are made when first needed."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        device: torch.device,
        incoming: Tensor | None = None,  # the hidden state that an earlier stage ended with
        reads_all: bool = False,  # every row's hidden state, for a later stage
        pending: Tensor | None = None,  # the value of each token that is PENDING
    ) -> None:
        self.chunks = chunks
        self.device = device
        self.incoming = incoming
        self.reads_all = reads_all
        self._pending = pending
        *self.first_rows, self.num_rows = accumulate((len(c.tokens) for c in chunks), initial=0)

    @property
    def token_list(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]

    @property
    def position_list(self) -> list[int]:
        return [at for chunk in self.chunks for at in range(chunk.start, chunk.end)]

    @property
    def slot_list(self) -> list[int]:
        """Where each row's KV goes, counting through the whole pool."""
        places = ((c.pages, at) for c in self.chunks for at in range(c.start, c.end))
        return [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for pages, at in places]

    @property
    def span_list(self) -> list[tuple[int, int, int, int]]:
        """Each chunk's first row, number of rows, first position and offset in `page_tables`."""
        offsets = accumulate((len(chunk.pages) for chunk in self.chunks), initial=0)
        chunks = zip(self.first_rows, self.chunks, offsets, strict=False)
        return [(row, len(c.tokens), c.start, offset) for row, c, offset in chunks]

    def write_pending(self, tokens: Tensor) -> None:
        if self._pending is not None:
            chunks = zip(self.first_rows, self.chunks, strict=True)
            rows = self._tensor([row for row, chunk in chunks if chunk.tokens[0] == PENDING])
            tokens.index_copy_(0, rows, self._pending.to(self.device))

    @cached_property
    def tokens(self) -> Tensor:
        self.write_pending(tokens := self._tensor(self.token_list))
        return tokens

    @cached_property
    def positions(self) -> Tensor:
        return self._tensor(self.position_list)

    @cached_property
    def slots(self) -> Tensor:
        return self._tensor(self.slot_list)

    @cached_property
    def spans(self) -> Tensor:
        return self._tensor(self.span_list)

    @cached_property
    def logit_rows(self) -> Tensor:
        """The rows to sample after, then those that score a prompt, then those that are read.

        A chunk with guesses is sampled after its first token here. Its other rows come last.
        """
        if self.reads_all:
            return torch.arange(self.num_rows, device=self.device)
        chunks = list(zip(self.first_rows, self.chunks, strict=True))
        sampled = [row + len(c.tokens) - 1 - c.num_guessed for row, c in chunks if c.needs_logits]
        scored = [row + i for row, c in chunks for i in range(c.num_scored)]
        read = [row + position - c.start for row, c in chunks for position in c.read]
        guessed = [row + 1 + i for row, c in chunks for i in range(c.num_guessed)]
        return self._tensor(sampled + scored + read + guessed)

    @cached_property
    def embeddings(self) -> tuple[Tensor, Tensor] | None:
        """The rows whose inputs are given, and those: [rows, width]."""
        chunks = zip(self.first_rows, self.chunks, strict=True)
        given = {row + at - c.start: data for row, c in chunks for at, data in c.embeddings}
        if not given:
            return None
        values = torch.frombuffer(bytearray().join(given.values()), dtype=torch.float32)
        return self._tensor([*given]), values.view(len(given), -1).to(self.device)

    @cached_property
    def context_positions(self) -> list[Tensor]:
        """For each chunk, on the CPU: the positions up to its end that it does not hide."""
        shown = (without(((0, chunk.end),), chunk.hidden) for chunk in self.chunks)
        return [torch.cat([torch.arange(*span) for span in spans]) for spans in shown]

    @cached_property
    def context_slots(self) -> tuple[Tensor, Tensor]:
        """The page and offset of each of `context_positions`, end to end."""
        tables = zip(self.chunks, self.context_positions, strict=True)
        pages = torch.cat(
            [torch.tensor(c.pages)[positions // PAGE_SIZE] for c, positions in tables]
        )
        return pages.to(self.device), (torch.cat(self.context_positions) % PAGE_SIZE).to(
            self.device
        )

    @cached_property
    def page_tables(self) -> Tensor:
        """All the chunks' page tables, end to end."""
        return self._tensor([page for chunk in self.chunks for page in chunk.pages])

    @cached_property
    def page_masks(self) -> Tensor | None:
        """Beside `page_tables`: a bit for each hidden slot. None if nothing is hidden."""
        if not any(chunk.hidden for chunk in self.chunks):
            return None
        return self._tensor([mask for chunk in self.chunks for mask in _page_masks(chunk)])

    def _tensor(self, values: Sequence[int | tuple[int, ...]]) -> Tensor:
        return sent(values, self.device)


def _page_masks(chunk: Chunk) -> list[int]:
    masks = [0] * len(chunk.pages)
    for start, end in chunk.hidden:
        for first in range(start - start % PAGE_SIZE, end, PAGE_SIZE):
            low, high = max(start - first, 0), min(end - first, PAGE_SIZE)
            masks[first // PAGE_SIZE] |= (1 << high) - (1 << low)
    return masks


class Readout(NamedTuple):
    """What a pass gives for its `logit_rows`."""

    logits: Tensor
    hidden: Tensor | None = None  # the decoder's output, at least if some rows are read


Forward = Callable[[PackedBatch], Readout]
"""Stores a batch's KV too."""
