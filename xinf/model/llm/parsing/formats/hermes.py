"""Hermes, and Qwen up to 3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import ReplyFormat, register_format
from xinf.model.llm.parsing.json_calls import read_call
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript

_START, _END = "<tool_call>", "</tool_call>"


@register_format
class Hermes(ReplyFormat):
    names = ("hermes", "qwen")
    signs = (_START, '"name', '"arguments')
    priority = -1  # others have borrowed its tags
    markers = (_START, _END)
    opening, separator, closing = _START, f"{_END}\n{_START}", _END

    def frame(self, name: str) -> tuple[str, str]:
        return f'\n{{"name": "{name}", "arguments": ', "}\n"

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return (_START,)

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take(_START)
        if (yield from read_call(scanner, out, ends=self.markers)):
            yield from scanner.until(*self.markers, into=out.text)
            yield from scanner.take(_END)
