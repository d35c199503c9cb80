"""One POST to a child, and the server-sent events that answer it.

Every token passes through here while the engine wants all the cores. So it is a bare protocol
around a C parser: no task wakes for an event, as one would in a general HTTP client.
"""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

import httptools

from xinf.model.llm.outside.address import HOST
from xinf.model.llm.outside.child import Child


class EngineError(Exception):
    """The engine said what went wrong."""


async def post(
    child: Child, route: str, body: Mapping[str, Any], on_event: Callable[[Any], bool]
) -> None:
    """Returns at the reply's end, or once `on_event` returns true.

    However it ends, the connection closes, which is what makes an engine stop generating.
    """
    loop, address = asyncio.get_running_loop(), child.address
    content = json.dumps(body, separators=(",", ":")).encode()
    head = (
        f"POST {route} HTTP/1.1\r\nHost: {HOST}:{address.port}\r\nConnection: close\r\n"
        f"Authorization: Bearer {address.key}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    reply = _Reply(on_event)
    if child.uses_socket:
        transport, _ = await loop.create_unix_connection(lambda: reply, str(address.socket))
    else:
        transport, _ = await loop.create_connection(lambda: reply, HOST, address.port)
    try:
        transport.write(head.encode() + content)
        await reply.ended.wait()
    finally:
        transport.abort()
    if reply.error is not None:
        raise reply.error


class _Reply(asyncio.Protocol):
    def __init__(self, on_event: Callable[[Any], bool]) -> None:
        self.ended = asyncio.Event()
        self.error: Exception | None = None
        self._on_event = on_event
        self._parser = httptools.HttpResponseParser(self)
        self._unread = b""
        self._is_complete = False

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        self._is_complete = True

    def data_received(self, data: bytes) -> None:
        if self.ended.is_set():
            return
        try:
            self._parser.feed_data(data)
            if self._parser.get_status_code() == 200:
                if self._read_events() or self._is_complete:
                    self.ended.set()
            elif self._is_complete:
                raise EngineError(message_in(self._unread.decode(errors="replace")))
        except Exception as error:  # noqa: BLE001 - `post` raises it
            self.error = error
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.is_set():
            self.error = ConnectionError("the connection closed in the middle of a reply")
            self.ended.set()

    def _read_events(self) -> bool:
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                text = line[5:].decode(errors="replace")
                event = json.loads(text)
                if event.get("error"):
                    raise EngineError(message_in(text))
                if self._on_event(event):
                    return True
        return False


def message_in(text: str) -> str:
    """The sentence in an error, however deep the engine has put it."""
    try:
        found = json.loads(text)
    except ValueError:
        found = text
    while isinstance(found, dict):
        found = found.get("error") or found.get("message") or found.get("detail")
    return str(found or text)[:1000]
