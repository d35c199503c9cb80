"""Lets a parser be plain top-down code, though its text arrives in pieces.

A parser is a generator. Each method here that needs more text yields until it has come, and none
decides anything on less, so no parser can tell where its text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    """Looks at a character a bounded number of times, and holds back less than one marker."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._since_mark: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    def mark(self) -> None:
        self._since_mark.clear()

    def since_mark(self) -> str:
        """What was consumed, for a parser to give back when it was not what it seemed."""
        return "".join(self._since_mark)

    def peek(self, *markers: str) -> Reading[str | None]:
        """The longest of the markers that comes next."""
        pattern, beginnings, longest = _compile(markers)
        while not self._ended and self._text[self._at : self._at + longest] in beginnings:
            yield
        found = pattern.match(self._text, self._at)
        return found[0] if found else None

    def take(self, *markers: str) -> Reading[str | None]:
        if found := (yield from self.peek(*markers)):
            self._consume(self._at + len(found))
        return found

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Consume what matches `run`, which is one class of characters and a star."""
        pieces = []
        while found := run.match(self._text, self._at):
            pieces.append(self._consume(found.end()))
            if self._ended or self._at < len(self._text):
                break
            yield
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, *markers: str, into: Sink) -> Reading[str | None]:
        """Pass text on as it comes, up to a marker or the end. The marker is not consumed."""
        pattern, beginnings, longest = _compile(markers)
        while True:
            size = len(self._text)
            found = pattern.search(self._text, self._at)
            stop = found.start() if found else size
            tails = () if self._ended else range(max(self._at, size - longest + 1), stop + 1)
            undecided = next((at for at in tails if self._text[at:] in beginnings), None)
            if text := self._consume(stop if undecided is None else undecided):
                into(text)
            if self._ended or (found and undecided is None):
                return found[0] if found else None
            yield

    def through(self, *markers: str, into: Sink) -> Reading[str | None]:
        """As `until`, and the marker is consumed."""
        if found := (yield from self.until(*markers, into=into)):
            self._consume(self._at + len(found))
        return found

    def _consume(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        self._since_mark.append(text)
        return text


@lru_cache(maxsize=256)
def _compile(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    longest_first = sorted(markers, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    beginnings = frozenset(marker[:size] for marker in markers for size in range(len(marker)))
    return pattern, beginnings, max(map(len, markers), default=0)
