"""Runs a format's reader over one choice's text."""

from xinf.model.llm.deltas import Part
from xinf.model.llm.parsing.forced import ForcedTranscript
from xinf.model.llm.parsing.format import Expected, ReplyFormat
from xinf.model.llm.parsing.scanner import Scanner
from xinf.model.llm.parsing.transcript import Transcript


class FormatParser:
    def __init__(self, format: ReplyFormat, expected: Expected) -> None:
        self._scanner = Scanner()
        transcript = ForcedTranscript if expected.must_call else Transcript
        self._out = transcript(expected.tools, expected.parallel)
        self._out.is_reasoning = expected.start == "reasoning"
        self._reading = format.read(self._scanner, self._out, expected)

    @property
    def is_reasoning(self) -> bool:
        return self._out.is_reasoning

    @property
    def is_done(self) -> bool:
        return self._out.is_done

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._reading, None)
        return self._out.drain()

    def flush(self) -> list[Part]:
        self._scanner.end()
        next(self._reading, None)
        self._out.end()
        return self._out.drain()
