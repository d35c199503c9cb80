"""Reads the calls of formats that write them, or their arguments, as JSON."""

import json
import re
from typing import Any, NoReturn

from xinf.model.llm.parsing.format import NAME
from xinf.model.llm.parsing.scanner import Reading, Scanner, Sink
from xinf.model.llm.parsing.transcript import Transcript

_SCALAR = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"\w*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


def decode(text: str, otherwise: Any = None) -> Any:
    """The value of strict JSON."""
    try:
        value = json.loads(text, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # 1e999, half a surrogate
    except (ValueError, RecursionError):
        return otherwise
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def read_value(scanner: Scanner, into: Sink, ends: tuple[str, ...]) -> Reading[None]:
    """Pass one value on as written. Only its brackets and quotes have to be right.

    Outside a string, any of `ends` cuts it short.
    """
    if not (yield from scanner.peek(*'{["')):
        into((yield from scanner.span(_SCALAR)))
        return
    depth = 0
    while (found := (yield from scanner.until(*'{[]}"', *ends, into=into))) and found not in ends:
        yield from scanner.take(found)
        into(found)
        if found == '"':
            yield from _read_rest_of_string(scanner, into)
        depth += (found in "{[") - (found in "]}")
        if depth == 0:
            return


def _read_rest_of_string(scanner: Scanner, into: Sink) -> Reading[None]:
    while found := (yield from scanner.through('"', '\\"', "\\\\", into=into)):
        into(found)
        if found == '"':
            return


def _collect_value(scanner: Scanner, ends: tuple[str, ...]) -> Reading[str]:
    pieces: list[str] = []
    yield from read_value(scanner, pieces.append, ends)
    return "".join(pieces)


def _as_arguments(written: str) -> str:
    """Some models put the object in a string, or write null for none."""
    value = decode(written)
    return "{}" if written in ("null", '""') else value if isinstance(value, str) else written


def read_arguments(
    scanner: Scanner, out: Transcript, name: str, ends: tuple[str, ...]
) -> Reading[None]:
    """Start a call, and stream the value that comes next as its arguments."""
    out.start_call(name)
    yield from scanner.space()
    if (yield from scanner.peek("{", *ends)) == "{":
        yield from read_value(scanner, out.arguments, ends)
    elif (yield from scanner.peek(*ends)):
        out.arguments("{}")
    else:
        out.arguments(_as_arguments((yield from _collect_value(scanner, ends))))
    out.end_call()


def read_call(
    scanner: Scanner, out: Transcript, ends: tuple[str, ...], is_marked: bool = True
) -> Reading[bool]:
    """Read `{"name": ..., "arguments": ...}`, in either order. Returns whether it was a call.

    An object that no markup announced is a call only if it names a tool and has arguments.
    """
    yield from scanner.space()
    if not (yield from scanner.take("{")):
        return False
    name = arguments = None
    while key := (yield from _read_key(scanner)):
        if key in _ARGUMENT_KEYS and name:
            yield from read_arguments(scanner, out, name, ends)
            yield from _read_rest_of_call(scanner, out, ends)
            return True
        if key not in ("name", *_ARGUMENT_KEYS, *_IDLE_KEYS):
            return False
        written = yield from _collect_value(scanner, ends)
        if key in _ARGUMENT_KEYS:
            arguments = _as_arguments(written)
        elif key == "name":
            name = decode(written)
            if not isinstance(name, str) or not NAME.fullmatch(name):
                return False
            if not is_marked and name not in out.tools:
                return False
    if key is None or not name or not (is_marked or arguments):
        return False
    out.start_call(name)
    out.arguments(arguments or "{}")
    out.end_call()
    return True


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Read on to the next member's value. "" is the object's end, and `None` anything else."""
    yield from scanner.space()
    yield from scanner.take(",")
    yield from scanner.space()
    if (yield from scanner.take("}")):
        return ""
    if not (yield from scanner.take('"')):
        return None
    key = yield from scanner.span(_KEY)
    if not (yield from scanner.take('"')):
        return None
    yield from scanner.space()
    if not (yield from scanner.take(":")):
        return None
    yield from scanner.space()
    return key or None


def _read_rest_of_call(scanner: Scanner, out: Transcript, ends: tuple[str, ...]) -> Reading[None]:
    scanner.mark()
    while key := (yield from _read_key(scanner)):
        yield from _collect_value(scanner, ends)
        if key not in _IDLE_KEYS:
            out.text(scanner.since_mark())
        scanner.mark()
    if key is None:
        out.text(scanner.since_mark())
