"""GLM 4.5 on: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import NAME, register_format
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.tagged import KEY, TaggedFormat
from xinf.model.llm.parsing.transcript import Transcript

_START, _END = "<tool_call>", "</tool_call>"


@register_format
class Glm(TaggedFormat):
    names = ("glm4.5", "glm5")
    signs = (_START, "<arg_key>")
    markers = (_START, _END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    stop_tokens = ("<|observation|>",)
    opening, closing = _START, _END
    key_start, value_end = "<arg_key>", "</arg_value>"
    value_ends = (value_end,)

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.gap = "" if "</arg_key><arg_value>" in template else "\n"  # 4.7 dropped the newlines
        self.key_end = f"</arg_key>{self.gap}<arg_value>"
        self.separator = _END + self.gap + _START

    def frame(self, name: str) -> tuple[str, str]:
        return name + self.gap, ""

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return (_START,)

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take(_START)
        yield from scanner.space()
        name = yield from scanner.span(NAME)
        yield from scanner.space()
        if name and (yield from scanner.peek(self.key_start, _END)):
            yield from self.read_arguments(scanner, out, name, ends=(_START, _END))
            yield from scanner.take(_END)

    def read_key(self, scanner: Scanner) -> Reading[str | None]:
        key = yield from scanner.span(KEY)
        yield from scanner.take("</arg_key>")
        yield from scanner.space()
        return key if (yield from scanner.take("<arg_value>")) else None
