"""Carries calls to a server with httpx2."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

import httpx2

from xinf.client.calls import CONNECT_TIMEOUT_S, Call, EventReader
from xinf.client.credential import Credential
from xinf.client.endpoint import Endpoint

T = TypeVar("T")


class AsyncTransport:
    def __init__(self, endpoint: Endpoint, credential: Credential) -> None:
        self._endpoint = endpoint
        self._credential = credential
        # The server queues and batches. A cap here would hold an abort behind the streams.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        # Giving a transport turns proxies off: a proxy's loopback is not ours.
        direct = httpx2.AsyncHTTPTransport(limits=limits) if endpoint.is_local else None
        self._http = httpx2.AsyncClient(limits=limits, transport=direct, follow_redirects=True)

    async def send(self, call: Call[T]) -> T | AsyncGenerator[T | None]:
        """A refused stream raises here, and not when its first chunk is read."""
        response = await self._open(call)
        if call.is_streamed and response.status_code == 200:
            stream = self._stream(call, response)
            await anext(stream)
            return stream
        async with aclosing(response):
            try:
                return call.result(response.status_code, await response.aread())
            except httpx2.RequestError as error:
                raise self._endpoint.connection_lost() from error

    async def close(self) -> None:
        await self._http.aclose()

    async def _open(self, call: Call[T]) -> httpx2.Response:
        content, media_type = call.content()
        try:
            request = self._http.build_request(
                call.method,
                self._endpoint.url + call.path,
                content=content,
                headers={"Content-Type": media_type, **self._credential.headers()},
                timeout=httpx2.Timeout(call.timeout_s, connect=CONNECT_TIMEOUT_S),
            )
            return await self._http.send(request, stream=True)
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise self._endpoint.unreachable(error) from error

    async def _stream(self, call: Call[T], response: httpx2.Response) -> AsyncGenerator[T | None]:
        events = EventReader()
        async with aclosing(response):
            yield None  # for `send`: closing a generator that has not begun would clean nothing up
            try:
                async for received in response.aiter_bytes():
                    for chunk in events.feed(received):
                        yield call.read(chunk)
            except httpx2.RequestError as error:
                raise self._endpoint.connection_lost() from error
        if not events.done:
            raise self._endpoint.connection_lost()
