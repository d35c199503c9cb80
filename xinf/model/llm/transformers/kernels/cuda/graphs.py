"""Decodes by replaying CUDA graphs, since launching a step's kernels takes longer than they run.

A graph reads fixed addresses. So each batch size has its own buffer, which a step overwrites, and a
batch is padded up to the next size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xinf.engine.step import Chunk
from xinf.model.llm.transformers.kernels.paging import Forward, PackedBatch, Readout, staged

_PADDING = Chunk(-1, (0,), 0, (0,), needs_logits=True)
_FIELDS = 7  # of a row: its token, position and slot, and the four of its span

Replay = Callable[[], Readout]


class StaticBatch(PackedBatch):
    """One token for each row. Its tensors are views of one buffer, and its chunks are dummies."""

    def __init__(
        self, rows: int, max_pages: int, device: torch.device, like: Tensor | None, reads_all: bool
    ) -> None:
        incoming = None if like is None else like.new_zeros(rows, like.shape[1])
        super().__init__([_PADDING] * rows, device, incoming, reads_all)
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        self._stride = rows + rows % 2
        self._buffer = torch.zeros(
            _FIELDS * self._stride + rows * max_pages, dtype=torch.int64, device=device
        )
        columns = self._buffer[: 3 * self._stride].view(3, -1)
        self.tokens, self.positions, self.slots = columns[:, :rows]
        self.spans = self._buffer[3 * self._stride :][: 4 * rows].view(rows, 4)
        self.page_tables = self._buffer[_FIELDS * self._stride :]
        self.logit_rows = torch.arange(rows, device=device)
        self.fill(PackedBatch([], device))

    @property
    def context_positions(self) -> Any:
        raise ValueError(
            "its attention gathers each sequence's KV, whose length a graph cannot vary"
        )

    def fill(self, batch: PackedBatch) -> None:
        """In one transfer. Padding attends to whatever page 0 holds, and stores nothing."""
        gap = self._stride - batch.num_rows
        padded = PackedBatch([*batch.chunks, *[_PADDING] * gap], self.device)
        values = [*padded.token_list, *padded.position_list, *batch.slot_list, *[-1] * gap]
        values += [field for span in padded.span_list for field in span]
        values += [page for chunk in padded.chunks[: self.num_rows] for page in chunk.pages]
        self._buffer[: len(values)].copy_(staged(values, self.device), non_blocking=True)
        batch.write_pending(self.tokens)
        if self.incoming is not None and batch.incoming is not None:
            self.incoming[: batch.num_rows] = batch.incoming


class GraphedForward:
    """Plain decodes are replayed. Any other batch goes to `forward`."""

    def __init__(
        self,
        forward: Forward,
        max_seqs: int,
        max_pages: int,
        device: torch.device,
        incoming: Tensor | None,
    ) -> None:
        """`incoming` is a row like those that a later stage gets."""
        self._forward, self._sizes = forward, batch_sizes(max_seqs)
        self._outputs: list[Tensor] = []  # of the largest batch. All graphs write to them
        self._graphs: dict[int, tuple[StaticBatch, Replay]] = {}
        # Graphs reuse each other's memory only if they have the same pool and the same stream.
        shared = (
            (torch.cuda.graph_pool_handle(), torch.cuda.Stream()) if device.type == "cuda" else ()
        )
        for size in reversed(self._sizes):  # the largest first
            batch = StaticBatch(size, max_pages, device, incoming, reads_all=True)
            run = partial(self._run, batch)
            self._graphs[size] = batch, _capture(run, *shared) if shared else run
        self._takes_incoming = incoming is not None

    def __call__(self, batch: PackedBatch) -> Readout:
        size = min((size for size in self._graphs if size >= batch.num_rows), default=None)
        is_like = self._takes_incoming == (batch.incoming is not None)
        if size is None or not (is_like and all(map(_is_plain_decode, batch.chunks))):
            return self._forward(batch)
        static, replay = self._graphs[size]
        static.fill(batch)
        # Copies, since the next replay may begin before these have been read.
        logits, hidden = replay()
        assert hidden is not None
        return Readout(logits[: batch.num_rows].clone(), hidden[: batch.num_rows].clone())

    def _run(self, batch: StaticBatch) -> Readout:
        parts = [x for x in self._forward(batch) if x is not None]
        self._outputs = self._outputs or [x.new_empty(max(self._sizes), x.shape[1]) for x in parts]
        pairs = zip(self._outputs, parts, strict=True)
        return Readout(*(output[: batch.num_rows].copy_(x) for output, x in pairs))


def batch_sizes(max_seqs: int) -> list[int]:
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 513, 32))
    return [size for size in sizes if size < max_seqs] + [max_seqs] * (max_seqs <= sizes[-1])


def _is_plain_decode(chunk: Chunk) -> bool:
    extras = (
        chunk.num_scored,
        chunk.images,
        chunk.adapter,
        chunk.hidden,
        chunk.embeddings,
        chunk.read,
    )
    return len(chunk.tokens) == 1 and chunk.needs_logits and not any(extras)


def _capture(run: Replay, pool: Any, stream: Any) -> Replay:
    run()  # which compiles
    # A capture that fails midway can leave the allocator unusable, so look for the cause first.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        readout = run()

    def replay() -> Readout:
        graph.replay()
        return readout

    return replay
