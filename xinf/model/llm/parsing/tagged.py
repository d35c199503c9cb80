"""Formats that put each argument between tags, and leave its type to the tool's schema."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Tool
from xinf.model.llm.parsing import schemas
from xinf.model.llm.parsing.format import ReplyFormat
from xinf.model.llm.parsing.json_calls import decode, read_value
from xinf.model.llm.parsing.lark import Lark, either, quote
from xinf.model.llm.parsing.scanner import Reading, Scanner
from xinf.model.llm.parsing.schemas import Schema
from xinf.model.llm.parsing.transcript import Transcript

KEY = re.compile(r"[^<>\n]*")

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_NOT_JSON = object()


class TaggedFormat(ReplyFormat):
    """An argument is `key_start`, its key, `key_end`, its value, `value_end` and `gap`."""

    key_start: ClassVar[str]
    key_end: str
    value_end: ClassVar[str]
    gap: str
    value_ends: ClassVar[tuple[str, ...]]  # all that ends a value, if the model forgets its tag

    @abstractmethod
    def read_key(self, scanner: Scanner) -> Reading[str | None]:
        """Read from after `key_start` up to the value."""

    def write_arguments(self, values: Mapping[str, Any]) -> str:
        return "".join(
            f"{self.key_start}{key}{self.key_end}{_write(value)}{self.value_end}{self.gap}"
            for key, value in values.items()
        )

    def read_arguments(
        self, scanner: Scanner, out: Transcript, name: str, ends: tuple[str, ...]
    ) -> Reading[None]:
        """Start a call, and stream its arguments up to one of `ends`.

        The JSON of a call that was cut off is left open, so that nobody runs half of it.
        """
        root = out.tools[name].parameters if name in out.tools else {}
        out.start_call(name)
        out.arguments("{")
        comma = ""
        stray: list[str] = []
        while (found := (yield from scanner.until(self.key_start, *ends, into=stray.append))) and (
            found == self.key_start
        ):
            scanner.mark()
            yield from scanner.take(found)
            if (key := (yield from self.read_key(scanner))) is None:
                stray.append(scanner.since_mark())
                continue
            out.arguments(f"{comma}{_to_json(key)}: ")
            comma = ", "
            yield from self._read_value(scanner, out, _Value(_schema_of(key, root), root))
        if found:
            out.arguments("}")
        out.end_call()
        out.text("".join(stray).strip())

    def _read_value(self, scanner: Scanner, out: Transcript, value: "_Value") -> Reading[None]:
        if value.is_bare and value.types == {"string"}:
            out.arguments('"')
            found = yield from scanner.until(
                *self.value_ends, into=lambda text: out.arguments(_to_json(text)[1:-1])
            )
            out.arguments('"' if found else "")
        else:
            pieces: list[str] = []
            if not value.is_bare:  # a JSON string may quote the closing tag
                yield from read_value(scanner, pieces.append, self.value_ends)
            yield from scanner.until(*self.value_ends, into=pieces.append)
            out.arguments(value.to_json("".join(pieces)))
        yield from scanner.take(self.value_end, self.value_end.strip())

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        root = schemas.arguments_schema(tool)
        if obstacle := _obstacle(root):
            raise InvalidRequestError(
                f"The parameters of {tool.name} cannot be enforced: {obstacle}", param="tools"
            )
        listed, others = root.get("properties", {}), root.get("additionalProperties", True)
        needed = dict.fromkeys(root.get("required", ()))
        arguments = [
            f"({self._argument(lark, quote(key), _Value(_schema_of(key, root), root))})"
            + ("" if key in needed else "?")
            for key in {**listed, **needed}
        ]
        if not arguments and others is not False:
            any_key = r"/[\w.-]+/"
            arguments.append(f"({self._argument(lark, any_key, _Value(others, root))})*")
        return " ".join(arguments)

    def _argument(self, lark: Lark, key: str, value: "_Value") -> str:
        end = lark.markup(self.value_end)
        if not value.is_bare:
            body = f"{lark.json(schemas.standalone(value.schema, value.root))} {end}"
        elif (choices := value.choices()) is not None:
            body = f"{either(quote(_write(choice)) for choice in choices)} {end}"
        else:
            body = lark.text_then(self.value_end, without=self.value_ends)
        start = f"{lark.markup(self.key_start)} {key} {lark.markup(self.key_end)}"
        return f"{start} {body} {lark.markup(self.gap)}"


class _Value:
    """How one argument is written: bare, as models write strings, or else as JSON.

    A string with a pattern or a length counts as JSON, since only so can a grammar hold it.
    """

    def __init__(self, schema: object, root: Schema) -> None:
        self.schema, self.root = schema, root
        self._branches = schemas.branches(schema, root)
        self.types = {name for branch in self._branches for name in schemas.types_of(branch)}
        keywords = {key for branch in self._branches for key in branch} - schemas.ANNOTATIONS
        is_text = self.types - {"null"} == {"string"} or not keywords
        self.is_bare = is_text and keywords <= {"type", "enum", "const"}

    def choices(self) -> list[Any] | None:
        """All the values that it may have, if they are listed."""
        choices: list[Any] = []
        for branch in self._branches:
            listed = [None] if branch.get("type") == "null" else schemas.listed_values(branch)
            if listed is None:
                return None
            choices += listed
        return choices

    def to_json(self, written: str) -> str:
        """What does not fit the schema's types stays the string that it was."""
        trimmed = written.strip()
        value = decode(_PYTHON_WORDS.get(trimmed, trimmed), _NOT_JSON)
        fits = value is not _NOT_JSON and schemas.type_of(value) in self.types
        if not fits or (self.is_bare and isinstance(value, str)):
            return _to_json(written)
        return _PYTHON_WORDS.get(trimmed, trimmed)


def _obstacle(root: Schema) -> str | None:
    """The grammar is made of the schema's parts, so llguidance would not see the whole of it."""
    from llguidance import LLMatcher

    if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(dict(root))):
        return error.partition("\n")[0]
    if unknown := sorted(root.keys() - schemas.PLAIN_OBJECT):
        return f"this model writes them one by one, so {unknown[0]} cannot stand at their top."
    keys = (*root.get("properties", ()), *root.get("required", ()))
    if (key := next((key for key in keys if not KEY.fullmatch(key)), None)) is not None:
        return f"this model writes names inside tags, which {key!r} would break. Rename it."
    return None


def _schema_of(key: str, root: Schema) -> object:
    listed = root.get("properties")
    if isinstance(listed, Mapping) and key in listed:
        return listed[key]
    return root.get("additionalProperties") or True


def _write(value: object) -> str:
    return value if isinstance(value, str) else _to_json(value)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
