"""Mistral: `[TOOL_CALLS][{"name": ...}, ...]`, and since 2025 `[TOOL_CALLS]NAME[ARGS]{...}`."""

import hashlib
from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import NAME, ReplyFormat, Turn, register_format
from xinf.model.llm.parsing.json_calls import read_arguments, read_call
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9


@register_format
class Mistral(ReplyFormat):
    names = ("mistral",)
    signs = (_CALLS,)
    markers = (_CALLS, _ID, _ARGUMENTS)

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._is_list = _ARGUMENTS not in template
        self.opening = self.separator = _CALLS
        if self._is_list:
            self.opening += " [" if f"{_CALLS} [" in template else "["
            self.separator, self.closing = ", ", "]"

    def frame(self, name: str) -> tuple[str, str]:
        if self._is_list:
            return f'{{"name": "{name}", "arguments": ', "}"
        return name + _ARGUMENTS, ""

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return (_CALLS,)

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take(_CALLS)
        yield from scanner.space()
        if (yield from scanner.peek("[", *self.markers)) == "[":
            yield from self._read_list(scanner, out)
            return
        name = yield from scanner.span(NAME)
        if (yield from scanner.take(_ID)):
            yield from scanner.span(NAME)
        if name and ((yield from scanner.take(_ARGUMENTS)) or (yield from scanner.peek("{"))):
            yield from read_arguments(scanner, out, name, ends=(_CALLS,))

    def _read_list(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take("[")
        while (yield from read_call(scanner, out, ends=(_CALLS,))):
            yield from scanner.space()
            if (yield from scanner.take(",", "]")) != ",":
                return
            scanner.mark()
        out.text(scanner.since_mark())
        scanner.mark()

    def arrange(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        arranged = [dict(turn) for turn in turns]
        for turn in arranged:
            if "tool_call_id" in turn:
                turn["tool_call_id"] = _short_id(turn["tool_call_id"])
            if "tool_calls" in turn:
                turn["tool_calls"] = [c | {"id": _short_id(c["id"])} for c in turn["tool_calls"]]
        return arranged


def _short_id(call_id: str) -> str:
    """Its templates take nine letters and digits, and nothing else."""
    if len(call_id) == _ID_LENGTH and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]
