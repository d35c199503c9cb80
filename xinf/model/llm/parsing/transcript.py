"""Where a parser puts what it has read."""

from collections.abc import Iterable

from xinf.model.llm.chat import Tool
from xinf.model.llm.deltas import CallArguments, CallStart, Part, Reasoning, Text


class Transcript:
    """Collects parts, less the white space that only sets markup apart."""

    def __init__(self, tools: Iterable[Tool], parallel: bool) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.is_reasoning = False
        self.is_done = False
        self.calls = 0
        self._parallel = parallel
        self._parts: list[Part] = []
        self._text = _Trimmer(trims_start=False)
        self._reasoning = _Trimmer(trims_start=True)

    def text(self, text: str) -> None:
        if text := self._text.push(text):
            self._add(Text(text))

    def reasoning(self, text: str) -> None:
        if text := self._reasoning.push(text):
            self._add(Reasoning(text))

    def start_call(self, name: str) -> None:
        self._text.drop_space()
        self.calls += 1
        self._add(CallStart(name))

    def arguments(self, text: str) -> None:
        if text:
            self._add(CallArguments(text))

    def end_call(self) -> None:
        self.is_done = self.is_done or not self._parallel

    def end(self) -> None:
        if not self.calls and (space := "".join(self._text.space)):
            self._add(Text(space))

    def drain(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def _add(self, part: Part) -> None:
        if not self.is_done:
            self._parts.append(part)


class _Trimmer:
    """Holds white space back until something follows it."""

    def __init__(self, trims_start: bool) -> None:
        self.space: list[str] = []
        self._trims_start = trims_start
        self._has_begun = False

    def push(self, text: str) -> str:
        body = text.rstrip()
        if not body:
            self.space.append(text)
            return ""
        ready, self.space = "".join(self.space) + body, [text[len(body) :]]
        is_start, self._has_begun = not self._has_begun, True
        return ready.lstrip() if is_start and self._trims_start else ready

    def drop_space(self) -> None:
        self.space = []
        self._trims_start = True
