"""An API call as data: what to send, and how to read the answer.

Nothing here does I/O, so the same calls serve any transport, blocking or not.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

from urllib3 import encode_multipart_formdata

from xinf.errors import InvalidRequestError, XinfError, error_from_response

Json = dict[str, Any]
T = TypeVar("T")

CONNECT_TIMEOUT_S = 10.0
REPLY_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Form:
    """A multipart body with one file. A list is sent as a field for each of its items."""

    fields: Json
    file: bytes

    def encode(self) -> tuple[bytes, str]:
        if not isinstance(self.file, bytes | bytearray | memoryview):
            raise InvalidRequestError(
                f"Give the file's bytes, not a {type(self.file).__name__}.",
                param="file",
            )
        parts: list[tuple[str, Any]] = [
            (name, item if isinstance(item, str) else json.dumps(item))
            for name, value in self.fields.items()
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        return encode_multipart_formdata([*parts, ("file", ("file", self.file))])


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[Any], T]
    body: Json | Form | None = None
    timeout_s: float | None = REPLY_TIMEOUT_S  # `None` where loading or generating sets the pace
    is_streamed: bool = False  # if so, its value is a generator of chunks, each one `read`
    is_text: bool = False  # if so, a reply that succeeds is not JSON

    def content(self) -> tuple[bytes | None, str]:
        """The body, and its media type."""
        try:
            if isinstance(self.body, Form):
                return self.body.encode()
            body = None if self.body is None else json.dumps(self.body, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"The request cannot be sent as JSON: {error}.") from error
        return body, "application/json"

    def result(self, status: int, content: bytes) -> T:
        """The value of a whole reply, or the server's error raised as its own type."""
        try:
            if status == 200:
                return self.read(content.decode() if self.is_text else json.loads(content))
            raise error_from_response(status, json.loads(content))
        except (ValueError, KeyError, TypeError):
            raise _not_ours(status, content) from None


class EventReader:
    """Reads a stream of server-sent events. A whole stream ends with `done` set.

    It takes bytes, because splitting text would also end a line at U+2028 inside a reply.
    """

    def __init__(self) -> None:
        self.done = False
        self._unfinished = b""

    def feed(self, received: bytes) -> Iterator[Json]:
        """The chunks that these bytes complete. An error event is raised."""
        *lines, self._unfinished = (self._unfinished + received).split(b"\n")
        for line in lines:
            field, _, data = line.partition(b":")
            if field != b"data":
                continue
            if data.strip() == b"[DONE]":
                self.done = True
                continue
            try:
                chunk = dict(json.loads(data))
            except (ValueError, TypeError):
                raise _not_ours(200, line) from None
            if "error" in chunk:
                raise error_from_response(500, chunk)
            yield chunk


def path(template: str, *names: str, **query: object) -> str:
    """`template` with a name in each `{}`, and a query of the values that are not `None`."""
    for name in names:
        if not name.strip("."):  # URL normalisation would turn these into another route
            raise InvalidRequestError(f"{name!r} is not the name of a model or a request.")
    route = template.format(*(quote(name, safe="", errors="replace") for name in names))
    return f"{route}?{urlencode(given(query), errors='replace')}".removesuffix("?")


def given(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def nothing(_: object) -> None:
    """Reads a reply that only says "done"."""


def _not_ours(status: int, content: bytes) -> XinfError:
    start = " ".join(content[:120].decode(errors="replace").split())
    message = (
        f"The answer is not an xinf server's (status {status}: {start!r}). Check the endpoint."
    )
    return error_from_response(status, message)
