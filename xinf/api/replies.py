"""Sends a generation to the client, whole or as events, and stops it if the client leaves."""

import asyncio
import json
from contextlib import suppress
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from xinf.api.ledger import Entry
from xinf.api.routing import state_of
from xinf.cluster.gateway import Gateway
from xinf.cluster.link import Generation
from xinf.errors import XinfError
from xinf.model.llm.generation import Ending

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Dialect(Protocol):
    """How one API words a reply. All but `whole` return server-sent events."""

    def whole(self, text: str, ending: Ending) -> dict[str, Any]: ...

    def opening(self) -> str: ...

    def piece(self, text: str) -> str: ...

    def closing(self, ending: Ending) -> str: ...

    def failure(self, error: XinfError) -> str: ...


def event(data: object) -> str:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class GenerationResponse(Response):
    """Starlette notices a disconnect only while streaming; a queued request must notice too."""

    def __init__(
        self, generation: Generation, entry: Entry, dialect: Dialect, stream: bool
    ) -> None:
        super().__init__()
        self._generation = generation
        self._entry = entry
        self._dialect = dialect
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = state_of(scope)
        watching = asyncio.create_task(self._abort_on_disconnect(receive, server.gateway))
        ending = Ending("error")
        server.ledger.open(self._entry)
        try:
            if self._stream:
                ending = await self._send_events(send)
            else:
                text = "".join([piece async for piece in self._generation])
                ending = self._generation.ending
                await JSONResponse(self._dialect.whole(text, ending))(scope, receive, send)
        finally:
            watching.cancel()
            self._generation.close()
            server.ledger.close(self._entry, ending)

    async def _abort_on_disconnect(self, receive: Receive, gateway: Gateway) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        # After an abort the model still sends its ending, so leaving early is not free of charge.
        with suppress(XinfError):
            if await gateway.abort(self._entry.uid, self._entry.id):
                return
        self._generation.close()

    async def _send_events(self, send: Send) -> Ending:
        async def write(events: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # The opening waits for the first text, so that a client's first event is its first token.
        opening = self._dialect.opening()
        try:
            async for text in self._generation:
                await write(opening + self._dialect.piece(text))
                opening = ""
        except XinfError as error:
            await write(self._dialect.failure(error), more=False)
            return Ending("error")
        await write(opening + self._dialect.closing(self._generation.ending), more=False)
        return self._generation.ending
