"""Ends a reply that must be calls, where a model would go on calling for ever."""

from collections.abc import Iterable
from typing import Any

from xinf.model.llm.chat import Tool
from xinf.model.llm.deltas import CallArguments, CallStart
from xinf.model.llm.parsing.json_calls import decode
from xinf.model.llm.parsing.transcript import Transcript


class ForcedTranscript(Transcript):
    """A grammar that forbids text leaves a model with more to say only its last call to repeat.

    So the first call streams, and each later one is held until it is whole. One that repeats
    another, or is cut off, is dropped and ends the reply.
    """

    def __init__(self, tools: Iterable[Tool], parallel: bool) -> None:
        super().__init__(tools, parallel)
        self._made: list[tuple[str, Any]] = []
        self._name = ""
        self._pieces: list[str] = []

    def text(self, text: str) -> None:
        if not self.calls:  # after a call, it can only be the markup of one that was cut off
            super().text(text)

    def start_call(self, name: str) -> None:
        self._name, self._pieces = name, []
        if self._made:
            self.calls += 1
        else:
            super().start_call(name)

    def arguments(self, text: str) -> None:
        self._pieces.append(text)
        if not self._made:
            super().arguments(text)

    def end_call(self) -> None:
        written = "".join(self._pieces)
        call = (self._name, decode(written))
        if self._made:
            if call[1] is None or call in self._made:
                self.is_done = True
                return
            self._add(CallStart(self._name))
            self._add(CallArguments(written))
        self._made.append(call)
        super().end_call()
