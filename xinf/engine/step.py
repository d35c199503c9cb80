"""The scheduler's one message to whatever runs the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from xinf.engine.guide import Guide
from xinf.engine.request import SamplingParams, TokenScore
from xinf.engine.vision import ImageSpan


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one token."""

    sequence_id: int
    tokens: tuple[int, ...]
    start: int  # how many of the sequence's tokens come before these
    pages: tuple[int, ...]  # the page table, from the sequence's first token to `end`
    needs_logits: bool  # whether to sample after the last token
    num_scored: int = 0  # how many of its first tokens predict a prompt token that needs a score
    images: tuple[ImageSpan, ...] = ()  # all the sequence's: earlier ones can move its positions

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
    logprobs: int | None = None
    prompt_logprobs: int | None = None  # unless the prompt's scores have been delivered
    guide: Guide | None = None
    shares_prompt: bool = False


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. Apply `released`, then `admitted`, then run `chunks`, which may be none.

    Steps run in the order they were scheduled. A chunk may read pages that another chunk of the
    same step fills, so each layer stores all of a step's KV before it attends.
    """

    chunks: tuple[Chunk, ...]
    admitted: tuple[Admission, ...] = ()
    released: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class StepResult:
    """All by sequence id.

    A sequence whose mask is late gets its token from a later step, in which it has no chunk.
    """

    tokens: dict[int, int] = field(default_factory=dict)
    scores: dict[int, TokenScore] = field(default_factory=dict)  # of `tokens`, where asked for
    prompt_scores: dict[int, list[TokenScore]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


Executor = Callable[[Step], StepResult]
