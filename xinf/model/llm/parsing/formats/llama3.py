"""Llama 3.1 to 3.3: `{"name": ..., "parameters": ...}`, with or without `<|python_tag|>`."""

from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import ReplyFormat, register_format
from xinf.model.llm.parsing.json_calls import read_call
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript

_TAG = "<|python_tag|>"
_BARE_STARTS = ('{"name"', '{\n  "name"', '{\n    "name"', '{"type": "function"')


@register_format
class Llama3(ReplyFormat):
    names = ("llama3",)
    signs = ("<|start_header_id|>", "ipython", '"parameters"')
    markers = (_TAG,)
    stop_tokens = ("<|eom_id|>",)
    opening, separator, herald = '{"name": "', '; {"name": "', _TAG

    def frame(self, name: str) -> tuple[str, str]:
        return f'{name}", "parameters": ', "}"

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return _TAG, *_BARE_STARTS

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        is_marked = bool((yield from scanner.take(_TAG)))
        if (yield from read_call(scanner, out, self.markers, is_marked)):
            yield from scanner.take(";")
