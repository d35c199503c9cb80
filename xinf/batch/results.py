"""A row's result as a line of JSON, and finding such lines again by their keys.

A journal and an output hold the same lines. That is how a run that finished, and removed its
journal, is still reused by the next.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Self

from xinf.batch.disk import check_format, explained
from xinf.batch.rows import Json, Row
from xinf.errors import ConflictError, XinfError

FORMAT_VERSION = 1
_LINE_BREAKS = "\x85\u2028\u2029"  # to Python's `splitlines`, among others


class Tokens(NamedTuple):
    prompt: int = 0
    completion: int = 0
    cached: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, usage: Any) -> Self:
        if not usage:
            return cls()
        return cls(
            int(usage.get("prompt_tokens", 0)),
            int(usage.get("completion_tokens", 0)),
            int(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)),
            int(usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0)),
        )

    def plus(self, other: "Tokens") -> "Tokens":
        return Tokens(*map(int.__add__, self, other))


@dataclass(frozen=True, slots=True)
class Stored:
    """Where a result is, with the little of it that stays in memory."""

    key: str
    has_succeeded: bool
    tokens: Tokens
    file: BinaryIO
    offset: int
    length: int

    def read(self) -> bytes:
        with explained(f"read {self.file.name}"):
            line = os.pread(self.file.fileno(), self.length, self.offset)
        if (found := inspect(line, self.file, self.offset)) is None or found.key != self.key:
            raise ConflictError(f"{self.file.name} changed while the job ran. Run the job again.")
        return line.strip().removeprefix(b"\xef\xbb\xbf") + b"\n"


def success(row: Row, key: str, reply: Json) -> bytes:
    if row.conversation is None:
        return _request_line(row, key, _response(200, reply), None)
    choice = reply["choices"][0]
    fields = {"finish_reason": choice["finish_reason"], "usage": reply.get("usage")}
    if choice.get("logprobs"):
        fields["logprobs"] = choice["logprobs"]
    return _conversation_line(row, key, [choice["message"]], fields | {"error": None})


def failure(row: Row, key: str, error: XinfError, *, was_sent: bool = True) -> bytes:
    cause = {"code": error.code or error.type, "message": error.message}
    if row.conversation is not None:
        return _conversation_line(row, key, [], {"error": cause})
    response = _response(error.status, {"error": error.to_body()["error"]}) if was_sent else None
    return _request_line(row, key, response, cause)


def lines_of(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """From where the file stands, each line with its offset."""
    with explained(f"read {file.name}"):
        offset = file.tell()
        for line in file:
            yield offset, line
            offset += len(line)


def inspect(line: bytes, file: BinaryIO, offset: int) -> Stored | None:
    """`None` if the line is not a whole result."""
    try:
        result = json.loads(line)
        check_format(result["xinf"]["format"], FORMAT_VERSION, f"A row of {file.name}")
        reply = result["response"]["body"] if result.get("response") else result
        key, tokens = str(result["xinf"]["key"]), Tokens.of(reply.get("usage"))
        return Stored(key, result["error"] is None, tokens, file, offset, len(line))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _response(status: int, body: Json) -> Json:
    return {"status_code": status, "request_id": body.get("id", ""), "body": body}


def _request_line(row: Row, key: str, response: Json | None, error: Json | None) -> bytes:
    fields = {"id": f"batch_req_{key}", "custom_id": row.id, "response": response, "error": error}
    return _line(fields, key)


def _conversation_line(row: Row, key: str, replies: list[Json], outcome: Json) -> bytes:
    fields = {"conversation_id": row.id, "messages": row.body["messages"] + replies}
    return _line(fields | (row.conversation or {}) | outcome, key)


def _line(fields: Json, key: str) -> bytes:
    text = json.dumps(fields | {"xinf": {"format": FORMAT_VERSION, "key": key}}, ensure_ascii=False)
    for mark in _LINE_BREAKS:
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return f"{text}\n".encode(errors="backslashreplace")
