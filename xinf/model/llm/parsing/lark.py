"""Writes grammars in llguidance's dialect of Lark.

Outside engines enforce them with their own copy of llguidance, so they keep to what 1.0 has.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from xinf.errors import InvalidRequestError
from xinf.model.llm.generation import JsonSchema, OneOf, Regex
from xinf.model.llm.parsing.reply import Grammar
from xinf.model.llm.parsing.schemas import narrowed

# A model that may pad its JSON for ever sometimes does, and llguidance 1.0 cannot bound padding.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_MAX_WRITTEN_CHARS = 2**23  # a schema's definitions are written again for each tagged argument


@dataclass(frozen=True, slots=True)
class MarkerToken:
    id: int
    is_special: bool


class Lark:
    """One grammar. Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, tokens: Mapping[str, MarkerToken], param: str) -> None:
        self._param = param
        self._written_chars = 0
        self._tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._rules: list[str] = []

    def finish(self, start: str) -> Grammar:
        return Grammar("\n".join((f"start: {start}", *self._rules, "")), self._param)

    def rule(self, body: str) -> str:
        return self._define("rule_{}", "", body)

    def markup(self, text: str) -> str:
        """Exactly this text, with the tokens that the model has for its markers."""
        return " ".join(self._piece(piece) for piece in self._token.split(text) if piece)

    def text(self, without: Iterable[str] = ()) -> str:
        """Any text that does not spell one of these markers."""
        if not (banned := " | ".join(map(quote, without))):
            return _ANY_TEXT
        return self._define("TEXT_{}", "", f"{_ANY_TEXT} & ~({_ANY_TEXT} ({banned}) {_ANY_TEXT})")

    def text_then(self, marker: str, without: Iterable[str]) -> str:
        """Such text, and then this markup."""
        text = self.text(without)
        first = next(filter(None, self._token.split(marker)))
        token = self._tokens.get(first)
        ways = [f"{text} <[{token.id}]>"] if token else []
        if not (token and token.is_special):
            # The lexer never backs up, so text and marker have to be one lexeme.
            ways.append(self._define("lazy_{}", "[lazy]", f"{text} {quote(first)}"))
        return f"{either(ways)} {self.markup(marker.removeprefix(first))}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**narrowed(schema), "x-guidance": _ONE_LINE}))

    def shape(self, shape: JsonSchema | Regex | OneOf) -> str:
        from llguidance import regex_to_lark

        match shape:
            case JsonSchema(schema):
                return self.json(schema)
            case Regex(pattern):
                return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"
            case OneOf(texts):
                return either(map(quote, texts))

    def _piece(self, piece: str) -> str:
        if (token := self._tokens.get(piece)) is None:
            return quote(piece)
        # Engines disagree on whether an added token like <think> is text, so both are allowed.
        return f"<[{token.id}]>" if token.is_special else f"(<[{token.id}]> | {quote(piece)})"

    def _define(self, naming: str, options: str, body: str) -> str:
        self._written_chars += len(body)
        if self._written_chars > _MAX_WRITTEN_CHARS:
            raise InvalidRequestError(
                f"{self._param} cannot be enforced: its schemas come to more than "
                f"{_MAX_WRITTEN_CHARS} characters. Simplify them.",
                param=self._param,
            )
        if (naming, body) not in self._names:
            name = self._names[naming, body] = naming.format(len(self._names))
            self._rules.append(f"{name}{options}: {body}")
        return self._names[naming, body]


def quote(text: str) -> str:
    # llguidance takes neither a raw DEL in a string, nor the escapes of a surrogate pair.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
