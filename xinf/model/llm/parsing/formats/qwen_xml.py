"""Qwen3-Coder and Qwen 3.5 on: `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""

from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import NAME, register_format
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.tagged import KEY, TaggedFormat
from xinf.model.llm.parsing.transcript import Transcript

_START, _END = "<tool_call>", "</tool_call>"


@register_format
class QwenXml(TaggedFormat):
    names = ("qwen-xml", "qwen")
    signs = (_START, "<function=", "<parameter=")
    markers = (_START, _END)
    opening, separator, closing = _START, f"{_END}\n{_START}", _END
    key_start, key_end, value_end, gap = "<parameter=", ">\n", "\n</parameter>", "\n"
    value_ends = (value_end, "</parameter>", "\n<parameter=", "\n</function>")

    def frame(self, name: str) -> tuple[str, str]:
        return f"\n<function={name}>\n", "</function>\n"

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return _START, "<function="  # after some text, the model often forgets the outer tag

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take(_START)
        yield from scanner.space()
        if not (yield from scanner.take("<function=")):
            return
        name = yield from scanner.span(NAME)
        if name and (yield from scanner.take(">")):
            yield from self.read_arguments(scanner, out, name, ends=("</function>", *self.markers))
            yield from scanner.take("</function>")
            space = yield from scanner.space()
            if not (yield from scanner.take(_END)):
                out.text(space)

    def read_key(self, scanner: Scanner) -> Reading[str | None]:
        key = yield from scanner.span(KEY)
        return key if (yield from scanner.take(">", ">\n")) else None
