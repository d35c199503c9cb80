"""Sends a generation to the client, whole or as events, and stops it if the client leaves."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from xinf.api.access import error_for
from xinf.api.ledger import Entry
from xinf.api.routing import state_of
from xinf.cluster.adapters import Adapters
from xinf.cluster.gateway import Gateway
from xinf.cluster.link import Generation
from xinf.errors import InvalidRequestError, XinfError
from xinf.model.llm.deltas import Delta
from xinf.model.llm.generation import Ending, GenerationRequest

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}
_RAW_STREAM_HEADERS = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]

Json = dict[str, Any]

# For the OpenAPI file. The APIs that xinf follows publish the shapes.
REPLIES: dict[int | str, Json] = {
    200: {
        "description": "The reply, or its events if `stream` is set.",
        "content": {"text/event-stream": {}},
    }
}


class Dialect(Protocol):
    """How one API words a reply. All but `whole` return server-sent events."""

    def whole(self, deltas: list[Delta], ending: Ending) -> Json: ...

    def opening(self) -> str: ...

    def events(self, deltas: list[Delta]) -> str: ...

    def closing(self, ending: Ending) -> str: ...

    def failure(self, error: XinfError) -> str: ...


def event(data: object) -> str:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def named_event(kind: str, /, **fields: object) -> str:
    return f"event: {kind}\n{event({'type': kind, **fields})}"


class GenerationResponse(Response):
    """Starlette notices a disconnect only while streaming; a waiting request must notice too."""

    def __init__(
        self,
        request: GenerationRequest,
        entry: Entry,
        dialect: Dialect,
        field_names: Mapping[str, str] | None = None,
    ) -> None:
        """A model's errors blame OpenAI's chat fields. `field_names` has this dialect's."""
        super().__init__()
        self._request = request
        self._entry = entry
        self._dialect = dialect
        self._field_names = field_names or {}
        self._generation: Generation | None = None  # once it is admitted

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = state_of(scope)
        self._find_adapter(server.gateway.supervisor.adapters)
        watching = asyncio.create_task(self._abort_on_disconnect(receive, server.gateway))
        try:
            with server.ledger.open(self._entry):
                await self._generate(scope, receive, send)
        finally:
            watching.cancel()

    def _find_adapter(self, adapters: Adapters) -> None:
        uid, name = adapters.resolve(self._entry.uid, self._request.adapter)
        if name is not None:
            path = adapters.path_of(uid, name)
            self._entry = replace(self._entry, uid=uid)
            self._request = replace(self._request, adapter=name, adapter_path=path)

    async def _generate(self, scope: Scope, receive: Receive, send: Send) -> None:
        server, entry, arrived = state_of(scope), self._entry, time.monotonic()
        # Admission comes before any header, so a refusal has its own status even for a stream.
        try:
            generation = await server.gateway.generate(
                entry.uid, self._request, entry.name, entry.replica_id
            )
        except InvalidRequestError as error:
            error.param = self._field_names.get(error.param or "", error.param)
            raise
        admission_seconds = time.monotonic() - arrived
        self._generation, ending = generation, Ending("error")
        try:
            if self._request.stream:
                ending = await self._send_events(generation, send)
            else:
                deltas = [delta async for news in generation for delta in news]
                ending = generation.ending
                await JSONResponse(self._dialect.whole(deltas, ending))(scope, receive, send)
        finally:
            generation.close()
            server.ledger.count(entry, self._owed(ending), admission_seconds)

    def _owed(self, ending: Ending) -> Ending:
        return ending

    async def _abort_on_disconnect(self, receive: Receive, gateway: Gateway) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        # After an abort the model still sends its ending, so leaving early is not free of charge.
        with suppress(XinfError):
            if await gateway.abort(self._entry.uid, self._entry.id):
                return
        if self._generation is not None:
            self._generation.close()

    async def _send_events(self, generation: Generation, send: Send) -> Ending:
        async def write(events: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _RAW_STREAM_HEADERS})
        # The opening waits for the first text, so that a client's first event is its first token.
        opening = self._dialect.opening()
        try:
            async for deltas in generation:
                if events := self._dialect.events(deltas):
                    await write(opening + events)
                    opening = ""
        except XinfError as error:
            failure = self._dialect.failure(error_for(self._entry.caller, error))
            await write(opening + failure, more=False)
            return Ending("error")
        await write(opening + self._dialect.closing(generation.ending), more=False)
        return generation.ending
