"""The scheduler's one message to whatever runs the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xinf.engine.request import SamplingParams


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token."""

    sequence_id: int
    tokens: tuple[int, ...]
    start: int  # how many of the sequence's tokens come before these
    pages: tuple[int, ...]  # the page table, from the sequence's first token to `end`
    needs_logits: bool  # whether to sample after the last token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence that joins the batch, or rejoins it after a preemption."""

    sequence_id: int
    sampling: SamplingParams
    prompt: tuple[int, ...]
    generated: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. Apply `released`, then `admitted`, then run `chunks`, which may be none.

    Steps run in the order they were scheduled. A chunk may read pages that another chunk of the
    same step fills, so each layer stores all of a step's KV before it attends.
    """

    chunks: tuple[Chunk, ...]
    admitted: tuple[Admission, ...] = ()
    released: tuple[int, ...] = ()


Sampled = Mapping[int, int]
"""The next token by sequence id. A sequence whose logits were not finite is left out."""

Executor = Callable[[Step], Sampled]
