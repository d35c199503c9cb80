"""What a generation delivers, piece by piece, for a dialect to put in its own words."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class PromptCounts:
    """A choice's first part, if asked for. Some engines say what was cached only at the end."""

    tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """A tool call begins. It ends at the next part that is not its arguments or scores."""

    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    text: str  # a call's pieces add up to a JSON object


@dataclass(frozen=True, slots=True)
class ScoredToken:
    piece: bytes  # not always whole characters
    logprob: float | None  # nothing predicts a prompt's first token
    top: tuple[tuple[bytes, float], ...] = ()  # the likeliest first


@dataclass(frozen=True, slots=True)
class Scores:
    tokens: tuple[ScoredToken, ...]


@dataclass(frozen=True, slots=True)
class Finish:
    """A choice's last part. A generation that is closed or fails may end without one."""

    reason: Literal["stop", "length", "tool_calls", "abort"]
    stop_string: str | None = None


Part = PromptCounts | Text | Reasoning | CallStart | CallArguments | Scores | Finish


class Delta(NamedTuple):
    choice: int
    part: Part


def coalesce(into: list[Delta], deltas: Iterable[Delta]) -> None:
    """Append, joining text to its choice's latest part where that is of the same kind."""
    added: dict[int, int] = {}  # where each choice's latest part is, if this call appended it
    earlier = range(len(into) - 1, -1, -1)
    for choice, part in deltas:
        if isinstance(part, Text | Reasoning | CallArguments):
            at = added.get(choice)
            if at is None:
                at = next((i for i in earlier if into[i].choice == choice), None)
            if at is not None and isinstance(latest := into[at].part, type(part)):
                into[at] = Delta(choice, replace(part, text=latest.text + part.text))
                continue
        added[choice] = len(into)
        into.append(Delta(choice, part))


def size_of(deltas: Iterable[Delta]) -> int:
    """What a buffer counts: characters and log probabilities."""
    size = 0
    for _, part in deltas:
        if isinstance(part, Scores):
            size += sum(1 + len(token.top) for token in part.tokens)
        else:
            size += len(part.text) if isinstance(part, Text | Reasoning | CallArguments) else 1
    return size


def text_of(deltas: Iterable[Delta]) -> str:
    return "".join(part.text for _, part in deltas if isinstance(part, Text))
