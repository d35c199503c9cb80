"""The way to this server's public API, as the visitor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import itemgetter
from typing import cast

import gradio as gr

from xinf.client.async_transport import AsyncTransport
from xinf.client.calls import Call, Json
from xinf.client.credential import Credential
from xinf.client.endpoint import Endpoint


class _OwnEndpoint(Endpoint):
    @property
    def is_local(self) -> bool:
        """Whichever of this host's addresses it is, no proxy is to see the key."""
        return True


@asynccontextmanager
async def connect(visit: gr.Request) -> AsyncIterator[AsyncTransport]:
    """A transport and not a client, which would fall back on the server's own XINF_API_KEY."""
    request = visit.request
    assert request is not None
    host, port = request.scope["server"]  # our end of the visitor's socket, and no header
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    bearer = request.headers.get("authorization", "").partition(" ")[2]
    key = Credential(bearer or request.headers.get("x-api-key"))
    transport = AsyncTransport(_OwnEndpoint(url, host), key)
    try:
        yield transport
    finally:
        await transport.close()


async def list_models(api: AsyncTransport) -> list[Json]:
    return cast(list[Json], await api.send(Call("GET", "/v1/models", itemgetter("data"))))
