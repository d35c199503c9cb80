"""The client for asyncio, and its handles."""

from typing import Self

from xinf.client.async_transport import AsyncTransport
from xinf.client.handles import ChatOperations, GenerateOperations
from xinf.client.management import ServerOperations
from xinf.client.operation import Awaiting


class AsyncRESTfulGenerateModelHandle(Awaiting, GenerateOperations):
    """A model that continues text. Get one from `AsyncRESTfulClient.get_model`."""

    async def close(self) -> None:
        """Does nothing, since the connections are its client's. Xinference's handles need it."""


class AsyncRESTfulChatModelHandle(AsyncRESTfulGenerateModelHandle, ChatOperations):
    """A model that also answers conversations."""


class AsyncRESTfulClient(Awaiting, ServerOperations):
    """`RESTfulClient` with coroutines for methods, and async generators for streams."""

    _transport_class = AsyncTransport
    _generate_handle = AsyncRESTfulGenerateModelHandle
    _chat_handle = AsyncRESTfulChatModelHandle

    async def close(self) -> None:
        """Close the connections, which this client's handles share."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


AsyncClient = AsyncRESTfulClient
