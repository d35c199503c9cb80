"""What can be done to a context, apart from generating, and what comes of it."""

from dataclasses import dataclass, replace
from typing import Self

from xinf.engine.history import Ranges
from xinf.engine.request import Prediction, Reading
from xinf.errors import GoneError
from xinf.model.llm.chat import Chat
from xinf.model.tasks import Task

GONE = "context_gone"
DELETED = "it was deleted"
EXPIRED = "it was idle for longer than its idle_timeout"
LOST = "the replica that held it has stopped"


def gone(cause: str) -> GoneError:
    return GoneError(f"The context is gone: {cause}. Make another.", code=GONE)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The context after an operation, and what that operation added or read."""

    length: int
    computed_tokens: int
    hidden: Ranges
    dropped: Ranges
    tokens: tuple[int, ...] = ()  # the last of its tokens
    logprobs: tuple[float, ...] = ()  # of `tokens`, if they were generated and scored
    predictions: tuple[tuple[int, Prediction], ...] = ()  # with their positions

    def without_details(self) -> Self:
        return replace(self, tokens=(), logprobs=(), predictions=())


@dataclass(frozen=True, slots=True)
class Embeddings:
    rows: tuple[bytes, ...]  # of float32


Content = str | tuple[int, ...] | Chat | Embeddings


@dataclass(frozen=True)
class Operation(Task[Outcome]):
    kind = "LLM"

    context_id: str


@dataclass(frozen=True)
class Append(Operation):
    content: Content
    reading: Reading | None = None  # as the caller gave it: negative positions count from the end

    @property
    def num_bytes(self) -> int:
        if isinstance(self.content, Embeddings):
            return sum(map(len, self.content.rows))
        if isinstance(self.content, Chat):
            return sum(len(message.content) for message in self.content.messages)
        return len(self.content)


@dataclass(frozen=True)
class Fork(Operation):
    new_id: str
    idle_timeout: float


@dataclass(frozen=True)
class Truncate(Operation):
    length: int  # if negative, the number of tokens to take off


@dataclass(frozen=True)
class SetMask(Operation):
    hide: Ranges
    show: Ranges
    drop: bool
