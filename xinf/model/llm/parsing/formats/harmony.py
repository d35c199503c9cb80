"""gpt-oss: a reply is a row of messages, each with a header that says what it is."""

import re
from collections.abc import Sequence

from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing.format import (
    NAME,
    Expected,
    ReplyFormat,
    Turn,
    held,
    register_format,
)
from xinf.model.llm.parsing.json_calls import read_arguments
from xinf.model.llm.parsing.lark import Lark, either
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.transcript import Transcript

_START, _CHANNEL, _CONSTRAIN, _BODY = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_NEXT = f"<|end|>{_START}assistant"

_RECIPIENT = re.compile(rf"to=functions\.({NAME.pattern})")
_HEADER_WORDS = re.compile(r"<\|\w+\|>|assistant|analysis|commentary|final|\s")


@register_format
class Harmony(ReplyFormat):
    names = ("harmony", "gpt-oss", "qwen")  # Xinference's catalog gives gpt-oss the last
    signs = (_CHANNEL, _BODY, _START)
    markers = (_START, _CHANNEL, _CONSTRAIN, _BODY, *_ENDS)
    stop_tokens = ("<|call|>", "<|return|>")
    reasoning_tags = (f"{_CHANNEL}analysis{_BODY}", _NEXT)
    opening = f"{_CHANNEL}commentary to=functions."
    separator = f"<|call|>{_START}assistant{opening}"

    def frame(self, name: str) -> tuple[str, str]:
        return f"{name} {_CONSTRAIN}json{_BODY}", ""

    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return _START, _CHANNEL, "to="

    def read(self, scanner: Scanner, out: Transcript, expected: Expected) -> Reading[None]:
        if expected.start == "turn":
            space = yield from scanner.space()
            if (yield from scanner.peek(*self.openers(()))):
                yield from self.read_calls(scanner, out)
            else:
                out.text(space)
        elif expected.start == "reasoning":
            yield from self._read_body(scanner, out, header="analysis")
        while found := (yield from scanner.until(_START, _CHANNEL, *_ENDS, into=out.text)):
            if found in _ENDS:
                yield from scanner.take(found)
            else:
                yield from self.read_calls(scanner, out)

    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        """Read one message, whatever it is."""
        pieces: list[str] = []
        has_body = yield from scanner.through(_BODY, into=pieces.append)
        header = "".join(pieces)
        if has_body:
            yield from self._read_body(scanner, out, header)
        elif _HEADER_WORDS.sub("", header):
            out.text(header)

    def _read_body(self, scanner: Scanner, out: Transcript, header: str) -> Reading[None]:
        ends = (_START, _CHANNEL, *_ENDS)
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] and out.tools:
            yield from read_arguments(scanner, out, recipient[1], ends)
        else:
            out.is_reasoning = "analysis" in header
            into = out.reasoning if out.is_reasoning else out.text
            if (yield from scanner.until(*ends, into=into)):
                out.is_reasoning = False

    def grammar(self, lark: Lark, expected: Expected) -> str:
        answer = lark.shape(expected.shape) if expected.shape else lark.text(without=self.markers)
        thought = lark.text_then(_NEXT, without=self.markers)
        ways = [] if expected.must_call else [f"{lark.markup(f'{_CHANNEL}final{_BODY}')} {answer}"]
        ways += [self._call(lark, held(tool, expected)) for tool in expected.tools]
        match expected.start:
            case "answer":
                return f"{thought} {either(ways)}" if expected.must_call else answer
            case "reasoning":
                return f"{thought} {either(ways)}"
        analysis = f"({lark.markup(expected.tags[0])} {thought})?" if expected.tags else ""
        return f"{analysis} {either(ways)}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        """The model names the recipient after the channel, and its template does so before."""
        headers = [
            self.opening + self.frame(tool.name)[0],
            f" to=functions.{tool.name}{_CHANNEL}commentary json{_BODY}",
        ]
        return f"{either(map(lark.markup, headers))} {self.arguments_grammar(lark, tool)}"

    def arrange(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        """Its template shows what precedes a call as analysis, and takes only one such text."""
        arranged = []
        for turn in turns:
            if "tool_calls" in turn and "thinking" in turn:
                text = f"{turn['thinking']}\n\n{turn['content']}".strip()
                turn = turn | {"content": "", "thinking": text, "reasoning_content": text}
            arranged.append(turn)
        return arranged
