"""A way of writing replies. A new one is one file with `@register_format` in it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, TypeVar

from xinf.errors import LaunchError
from xinf.model.discovery import discover
from xinf.model.llm.chat import Tool
from xinf.model.llm.generation import JsonSchema, OneOf, Regex
from xinf.model.llm.parsing.lark import Lark, either
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.schemas import arguments_schema
from xinf.model.llm.parsing.transcript import Transcript

Turn = dict[str, Any]  # a message as a chat template takes it

NAME = re.compile(r'[^\s<>\[\]{}"\\]*')  # what no format takes for markup

_NEWLINES = re.compile(r"\n*")
_GAP = r"/\n{1,2}/?"


@dataclass(frozen=True, slots=True)
class Expected:
    """What one reply may hold."""

    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    shape: JsonSchema | Regex | OneOf | None = None  # of an answer that is not a call
    tags: tuple[str, str] | None = None  # around the reasoning, unless none can come
    start: Literal["turn", "reasoning", "answer"] = "turn"  # what the prompt's end has opened

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.shape is not None or any(t.strict for t in self.tools)


class ReplyFormat(ABC):
    """Calls are written as `opening`, the calls with `separator` between them, and `closing`.

    One call is its arguments inside its `frame`. From that follow the grammar, the example in a
    generic prompt, and earlier calls for a template that cannot show them.
    """

    names: ClassVar[tuple[str, ...]]  # for `tool_parser`: its own, then other servers'
    signs: ClassVar[tuple[str, ...]]  # a template that has them all uses this format
    priority: ClassVar[int] = 0  # the highest wins among those whose signs a template has

    markers: ClassVar[tuple[str, ...]] = ()  # all markup that a model may have one token for
    stop_tokens: ClassVar[tuple[str, ...]] = ()  # that end a turn of calls
    reasoning_tags: ClassVar[tuple[str, str] | None] = None  # if the format has its own

    opening: str
    separator: str
    closing: str = ""
    herald: ClassVar[str] = ""  # may precede the opening, and must if an answer could look alike

    def __init__(self, template: str) -> None:
        self.template = template

    @abstractmethod
    def frame(self, name: str) -> tuple[str, str]:
        """What stands before and after a call's arguments."""

    @abstractmethod
    def openers(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """Text ends at any of these."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, out: Transcript) -> Reading[None]:
        """Read on from an opener. If no call starts, all that was consumed becomes text."""

    def arrange(self, turns: list[Turn], tools: list[Turn]) -> list[Turn]:
        """Rewrite OpenAI's messages, if this format's templates expect something else."""
        return turns

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (self.write_arguments(values).join(self.frame(name)) for name, values in calls)
        return self.opening + self.separator.join(written) + self.closing

    def write_arguments(self, values: Mapping[str, Any]) -> str:
        return json.dumps(values, ensure_ascii=False)

    def read(self, scanner: Scanner, out: Transcript, expected: Expected) -> Reading[None]:
        yield from self._read_reasoning(scanner, out, expected)
        openers = self.openers(expected.tools) if expected.tools else ()
        if expected.shape and openers:
            # An answer of a set shape is never searched for calls: its strings may quote one.
            out.text((yield from scanner.span(_NEWLINES)))
            if not (yield from scanner.peek(*((self.herald,) if self.herald else openers))):
                openers = ()
        while (yield from scanner.until(*openers, into=out.text)):
            calls = out.calls
            scanner.mark()
            yield from self.read_calls(scanner, out)
            if out.calls == calls:
                out.text(scanner.since_mark())

    def _read_reasoning(
        self, scanner: Scanner, out: Transcript, expected: Expected
    ) -> Reading[None]:
        if expected.tags:
            start, end = expected.tags
            space = yield from scanner.space()
            if not (yield from scanner.take(start)) and expected.start != "reasoning":
                out.text(space)
                return
            out.is_reasoning = True
            if (yield from scanner.through(end, into=out.reasoning)):
                out.is_reasoning = False
                yield from scanner.span(_NEWLINES)

    def grammar(self, lark: Lark, expected: Expected) -> str:
        answer = self.answer_grammar(lark, expected)
        if not expected.tags:
            return answer
        start, end = expected.tags
        thought = f"{lark.text_then(end, without=[end])} {_GAP}"
        if expected.start == "reasoning":
            return f"{thought} {answer}"
        return f"({_GAP} {lark.markup(start)} {thought})? {answer}"

    def answer_grammar(self, lark: Lark, expected: Expected) -> str:
        shape = lark.shape(expected.shape) if expected.shape else None
        if shape and not expected.tools:
            return shape
        call = self.call_grammar(lark, expected)
        more = f"({lark.markup(self.separator)} {call})*" if expected.parallel else ""
        rest = lark.rule(f"{call} {more} {lark.markup(self.closing)}")
        plain = f"{lark.markup(self.opening)} {rest}"
        heralded = f"{lark.markup(self.herald + self.opening)} {rest}"
        if expected.must_call:
            return f"{_GAP} {either({plain: None, heralded: None})}"
        if shape:
            return either([shape, heralded])
        openers = self.openers(expected.tools)
        after_text = [f"{lark.text_then(self.opening, openers)} {rest}"] if self.opening else []
        return either([lark.text(without=openers), heralded, *after_text])

    def call_grammar(self, lark: Lark, expected: Expected) -> str:
        calls = []
        for tool in expected.tools:
            before, after = map(lark.markup, self.frame(tool.name))
            calls.append(f"{before} {self.arguments_grammar(lark, held(tool, expected))} {after}")
        return lark.rule(" | ".join(calls))

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        return lark.json(arguments_schema(tool))


def held(tool: Tool, expected: Expected) -> Tool:
    """The tool as a grammar sees it. One that is neither forced nor strict takes any object."""
    return tool if expected.must_call or tool.strict else Tool(tool.name, "", {"type": "object"})


_FormatType = TypeVar("_FormatType", bound=type[ReplyFormat])
_registered: dict[str, type[ReplyFormat]] = {}


def register_format(format: _FormatType) -> _FormatType:
    if _registered.setdefault(format.names[0], format) is not format:
        raise ValueError(f"Two reply formats are named {format.names[0]}.")
    return format


@cache
def all_formats() -> tuple[type[ReplyFormat], ...]:
    discover("register_format", entry_point_group="xinf.reply_formats")
    return tuple(sorted(_registered.values(), key=lambda format: -format.priority))


def choose_format(template: str, tool_parser: str | None = None) -> ReplyFormat | None:
    """Where several formats go by the name, as Qwen's do, the template decides among them."""
    candidates = all_formats()
    if tool_parser:
        name = tool_parser.lower().replace("_", "-")
        candidates = tuple(format for format in candidates if name in format.names)
        if not candidates:
            raise LaunchError(
                f"There is no tool_parser named {tool_parser!r}. Choose from "
                f"{', '.join(sorted(_registered))}, or leave it out to go by the chat template."
            )
    for format in candidates:
        if all(sign in template for sign in format.signs):
            return format(template)
    return candidates[-1](template) if tool_parser else None
