"""Merges the inputs of many requests into passes of the model. It handles only lengths."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from xinf.model.tasks import Job

# Takes inputs that share a style, and gives an output and a count of tokens for each.
Forward = Callable[[list[Any], Any], tuple[Sequence[Any], Sequence[int]]]


@dataclass(eq=False)
class BatchJob(Job):
    inputs: Sequence[Any]
    lengths: Sequence[int]  # in tokens
    style: Hashable  # what inputs must have in common to share a pass, such as their prompt
    finish: Callable[[list[Any], int], Any]  # makes the result of the outputs and their tokens

    outputs: list[Any] = field(init=False)
    pending: list[int] = field(init=False)  # indexes, the longest input first
    last_turn: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.outputs = [None] * len(self.inputs)
        self.pending = sorted(range(len(self.inputs)), key=lambda index: -self.lengths[index])


@dataclass(frozen=True, slots=True)
class _Row:
    job: BatchJob
    index: int
    length: int


class Batcher:
    """`pass_tokens` is what a pass costs before its first token, in the time of that many."""

    def __init__(self, forward: Forward, max_tokens: int, pass_tokens: int) -> None:
        self._forward = forward
        self._max_tokens = max_tokens
        self._pass_tokens = pass_tokens
        self._turn = 0

    def step(self, jobs: Sequence[BatchJob]) -> None:
        by_style: defaultdict[Hashable, list[_Row]] = defaultdict(list)
        for row in self._take(jobs):
            by_style[row.job.style].append(row)
        for style, rows in by_style.items():
            rows.sort(key=lambda row: -row.length)
            start = 0
            for size in pass_sizes(
                [row.length for row in rows], self._max_tokens, self._pass_tokens
            ):
                self._run(rows[start : start + size], style)
                start += size
        for job in jobs:
            if not job.pending:
                job.result = job.finish(job.outputs, job.prompt_tokens)

    def _take(self, jobs: Sequence[BatchJob]) -> list[_Row]:
        """An input from each job in turn, so that a small request never waits for a large one."""
        self._turn += 1
        rows: list[_Row] = []
        room, depth = self._max_tokens, 0
        line = sorted(jobs, key=lambda job: job.last_turn)
        while line := [job for job in line if depth < len(job.pending)]:
            for job in line:
                length = job.lengths[index := job.pending[depth]]
                if rows and length > room:
                    return rows
                rows.append(_Row(job, index, length))
                room -= length
                job.last_turn = self._turn
            depth += 1
        return rows

    def _run(self, rows: Sequence[_Row], style: Hashable) -> None:
        outputs, counts = self._forward([row.job.inputs[row.index] for row in rows], style)
        for row, output, count in zip(rows, outputs, counts, strict=True):
            job = row.job
            job.outputs[row.index] = output
            job.prompt_tokens += count
            job.pending.remove(row.index)


def pass_sizes(lengths: Sequence[int], max_tokens: int, pass_tokens: int) -> list[int]:
    """Cut descending lengths into the runs that cost least, when each is padded to its first.

    No run of unlike lengths is padded beyond `max_tokens`.
    """
    widths, edges = [], [0]
    for width, same in groupby(lengths):
        widths.append(width)
        edges.append(edges[-1] + len(list(same)))
    best: list[tuple[int, list[int]]] = [(0, [])]  # for each edge, a cost and its sizes
    for end in range(1, len(edges)):
        options = []
        for start in range(end):
            size = edges[end] - edges[start]
            if (padded := size * widths[start]) <= max_tokens or start == end - 1:
                options.append((best[start][0] + pass_tokens + padded, start, size))
        cost, start, size = min(options)
        best.append((cost, [*best[start][1], size]))
    return best[-1][1]
