"""A batch's requests. They take the same routes as a client's, under its key, with no socket.

So whatever a route checks or counts for a key holds for that key's batches too.
"""

import asyncio
import json
import logging
from contextlib import suppress
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Scope

from xinf.api.routing import ON_BEHALF_OF
from xinf.batch.rows import Json, Row
from xinf.errors import error_from_response

logger = logging.getLogger(__name__)

_ABORT_SECONDS = 2  # for a request to end by itself once its batch has left


class InsideClient:
    def __init__(self, app: ASGIApp, key_name: str | None) -> None:
        self._app = app
        self._key_name = key_name

    async def describe(self, uid: str) -> Json:
        return await self._call("GET", f"/v1/models/{uid}", b"")

    async def send(self, row: Row) -> Json:
        return await self._call("POST", row.url, json.dumps(row.body, ensure_ascii=False).encode())

    async def _call(self, method: str, path: str, body: bytes) -> Json:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": method,
            "path": path,
            "raw_path": quote(path).encode(),
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            ON_BEHALF_OF: self._key_name,
        }
        exchange = _Exchange(body)
        serving = asyncio.create_task(self._serve(scope, exchange))
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            # As a client that leaves: the request is aborted, and charged for what it used.
            exchange.has_left.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(serving, _ABORT_SECONDS)
            raise
        try:
            reply: Json = json.loads(exchange.reply)
        except ValueError:
            raise error_from_response(exchange.status, None) from None
        if exchange.status != 200:
            raise error_from_response(exchange.status, reply)
        return reply

    async def _serve(self, scope: Scope, exchange: "_Exchange") -> None:
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception:  # after it has sent its 500
            logger.exception("A batch's request to %s hit a bug.", scope["path"])


class _Exchange:
    def __init__(self, body: bytes) -> None:
        self.status = 500
        self.reply = bytearray()
        self.has_left = asyncio.Event()
        self._unsent = [body]

    async def receive(self) -> Message:
        if self._unsent:
            return {"type": "http.request", "body": self._unsent.pop()}
        await self.has_left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.reply += message.get("body", b"")
