"""DeepSeek V3 and R1, which fence a call's arguments, and V3.1, which does not."""

from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import NAME, ReplyFormat, register_format
from xinf.model.llm.parsing.json_calls import read_arguments
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript


def _token(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_ALL_START, _ALL_END = _token("tool calls begin"), _token("tool calls end")
_START, _END = _token("tool call begin"), _token("tool call end")
_SEPARATOR = _token("tool sep")


class _DeepSeek(ReplyFormat):
    """Both forms are read alike."""

    markers = (_ALL_START, _ALL_END, _START, _END, _SEPARATOR)
    opening, closing = _ALL_START + _START, _END + _ALL_END

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return _ALL_START, _START

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        yield from scanner.take(_ALL_START)
        yield from scanner.space()
        if not (yield from scanner.take(_START)):
            return
        name = yield from scanner.span(NAME)
        if not (yield from scanner.take(_SEPARATOR)):
            return
        if name == "function" and not (yield from scanner.peek("{")):
            name = yield from scanner.span(NAME)
        yield from scanner.space()
        yield from scanner.take("```", "```json")
        yield from scanner.space()
        if name and (yield from scanner.peek("{", "```", _END)):
            yield from read_arguments(scanner, out, name, ends=("```", *self.markers))
            yield from scanner.space()
            yield from scanner.take("```")
            yield from scanner.until(*self.markers, into=out.text)
            yield from scanner.take(_END)
            yield from scanner.space()
            yield from scanner.take(_ALL_END)


@register_format
class DeepSeekV3(_DeepSeek):
    names = ("deepseek-v3", "deepseek-r1")
    signs = (_SEPARATOR, "```json")
    priority = 1
    separator = f"{_END}\n{_START}"

    def frame(self, name: str) -> tuple[str, str]:
        return f"function{_SEPARATOR}{name}\n```json\n", "\n```"


@register_format
class DeepSeekV31(_DeepSeek):
    names = ("deepseek-v3.1",)
    signs = (_SEPARATOR,)
    separator = _END + _START

    def frame(self, name: str) -> tuple[str, str]:
        return name + _SEPARATOR, ""
