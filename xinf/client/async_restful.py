"""The client for asyncio, and its handles."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from types import MappingProxyType
from typing import Any, Self

from xinf.client.async_transport import AsyncTransport
from xinf.client.contexts import ContextOperations
from xinf.client.handles import (
    AudioOperations,
    ChatOperations,
    EmbeddingOperations,
    GenerateOperations,
    RerankOperations,
)
from xinf.client.management import ServerOperations
from xinf.client.operation import Awaiting
from xinf.errors import GoneError, NotFoundError


class _Handle(Awaiting):
    async def close(self) -> None:
        """Does nothing, since the connections are its client's. Xinference's handles need it."""


class AsyncRESTfulGenerateModelHandle(_Handle, GenerateOperations):
    """A model that continues text. Get any handle from `AsyncRESTfulClient.get_model`."""


class AsyncRESTfulChatModelHandle(AsyncRESTfulGenerateModelHandle, ChatOperations):
    """A model that also answers conversations."""


class AsyncRESTfulEmbeddingModelHandle(_Handle, EmbeddingOperations):
    """A model that turns texts into vectors."""


class AsyncRESTfulRerankModelHandle(_Handle, RerankOperations):
    """A model that orders documents by how well they answer a query."""


class AsyncRESTfulAudioModelHandle(_Handle, AudioOperations):
    """A model that writes down speech."""


class AsyncContext(Awaiting, ContextOperations):
    """`Context` with coroutines for methods. Get one from `AsyncRESTfulClient.create_context`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with suppress(NotFoundError, GoneError):
            await self.delete()


class AsyncRESTfulClient(Awaiting, ServerOperations):
    """`RESTfulClient` with coroutines for methods, and async generators for streams."""

    _transport_class = AsyncTransport
    _context_class = AsyncContext
    _handles = MappingProxyType(
        {
            "chat": AsyncRESTfulChatModelHandle,
            "generate": AsyncRESTfulGenerateModelHandle,
            "embed": AsyncRESTfulEmbeddingModelHandle,
            "rerank": AsyncRESTfulRerankModelHandle,
            "audio2text": AsyncRESTfulAudioModelHandle,
        }
    )

    async def run_batch(
        self,
        input_path: str | PathLike[str],
        output_path: str | PathLike[str],
        model_uid: str | None = None,
        generate_config: Mapping[str, Any] | None = None,
        *,
        concurrency: int = 32,
        overwrite: bool = False,
        on_progress: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """As `RESTfulClient.run_batch`. Cancelling it keeps the rows that are done."""
        from xinf.client import batch

        job = input_path, output_path, model_uid, generate_config, concurrency, overwrite
        return await batch.run(self.base_url, self._credential, *job, on_progress)

    async def close(self) -> None:
        """Close the connections, which this client's handles share."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


AsyncClient = AsyncRESTfulClient
