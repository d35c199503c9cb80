"""The scheduler's one message to whatever runs the model."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from xinf.engine.adapter import Adapter
from xinf.engine.guide import Guide
from xinf.engine.history import Ranges
from xinf.engine.request import Prediction, Reading, SamplingParams, TokenScore
from xinf.engine.vision import ImageSpan

DROPPED = -1  # in a page table, for a page whose tokens are all hidden for good
PENDING = -1  # a chunk's one token, if the step before it has yet to sample that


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
    adapter: Adapter | None = None
    hidden: Ranges = ()  # positions before `start` that its tokens do not see
    embeddings: tuple[tuple[int, bytes], ...] = ()  # by position, in place of its tokens' own
    read: tuple[int, ...] = ()  # the positions in it that the sequence's `reading` asks for
    num_guessed: int = 0  # of its last tokens, which stand only if they are sampled in turn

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
    reading: Reading | None = None
    samples: bool = True  # if not, its logits are the result
    logits: object = None  # from an earlier result. With them it has no chunk, and is sampled


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. Apply `released`, `admitted` and `copies`, then run `chunks`, if any.

    Steps run in the order they were scheduled. A chunk may read pages that another chunk of the
    same step fills, so each layer stores all of a step's KV before it attends.
    """

    chunks: tuple[Chunk, ...]
    admitted: tuple[Admission, ...] = ()
    released: tuple[int, ...] = ()
    copies: tuple[tuple[int, int], ...] = ()  # of pages, (from, to), in order


@dataclass(frozen=True, slots=True)
class StepResult:
    """All by sequence id.

    A sequence whose mask is late gets its token from a later step, in which it has no chunk.
    """

    tokens: dict[int, int] = field(default_factory=dict)
    scores: dict[int, TokenScore] = field(default_factory=dict)  # of `tokens`, where asked for
    prompt_scores: dict[int, list[TokenScore]] = field(default_factory=dict)
    further: dict[int, list[int]] = field(default_factory=dict)  # tokens after right guesses
    errors: dict[int, str] = field(default_factory=dict)
    predictions: dict[int, list[Prediction]] = field(default_factory=dict)
    logits: dict[int, object] = field(default_factory=dict)  # of those that do not sample


Executor = Callable[[Step], StepResult | Future[StepResult]]
"""With a future, the engine goes on to the next step. They must complete in order."""
