"""What it takes to read a model's reply, and to hold the model to a shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from xinf.model.llm.deltas import Part, Text


class Parser(Protocol):
    """Reads one choice. How the text is cut into pieces does not change what they add up to."""

    @property
    def is_reasoning(self) -> bool:
        """Whether the text so far ends inside the model's reasoning."""

    @property
    def is_done(self) -> bool:
        """The reply has all the calls that it may have, so generating more is a waste."""

    def push(self, text: str) -> list[Part]: ...

    def flush(self) -> list[Part]:
        """The text has ended: give up whatever was held back."""


class PlainParser:
    is_reasoning = False
    is_done = False

    def push(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def flush(self) -> list[Part]:
        return []


@dataclass(frozen=True, slots=True)
class Grammar:
    lark: str  # in llguidance's dialect, with special tokens by id
    param: str  # the field that an error should name


@dataclass(frozen=True, slots=True)
class Shortcut:
    """From any point in the reasoning to the answer."""

    closing: tuple[int, ...]  # the tokens to write in the model's place
    grammar: Grammar | None  # of what follows them


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    new_parser: Callable[[], Parser] = PlainParser
    visible_tokens: Mapping[int, str] = field(default_factory=dict)  # special, yet for the parser
    grammar: Grammar | None = None
    shortcut: Shortcut | None = None  # if the reasoning has a budget
