"""The blocking client and its handles."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike
from types import MappingProxyType
from typing import Any, Self

from xinf.client.contexts import ContextOperations
from xinf.client.handles import (
    AudioOperations,
    ChatOperations,
    EmbeddingOperations,
    GenerateOperations,
    RerankOperations,
)
from xinf.client.management import ServerOperations
from xinf.client.operation import Blocking
from xinf.client.transport import Transport
from xinf.errors import GoneError, NotFoundError


class _Handle(Blocking):
    def close(self) -> None:
        """Does nothing, since the connections are its client's. Xinference's handles need it."""


class RESTfulGenerateModelHandle(_Handle, GenerateOperations):
    """A model that continues text. Get any handle from `RESTfulClient.get_model`."""


class RESTfulChatModelHandle(RESTfulGenerateModelHandle, ChatOperations):
    """A model that also answers conversations."""


class RESTfulEmbeddingModelHandle(_Handle, EmbeddingOperations):
    """A model that turns texts into vectors."""


class RESTfulRerankModelHandle(_Handle, RerankOperations):
    """A model that orders documents by how well they answer a query."""


class RESTfulAudioModelHandle(_Handle, AudioOperations):
    """A model that writes down speech."""


class Context(Blocking, ContextOperations):
    """A sequence that stays in a model's KV cache. Get one from `RESTfulClient.create_context`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(NotFoundError, GoneError):
            self.delete()


class RESTfulClient(Blocking, ServerOperations):
    """Launches, lists and ends the models of one server. Every failure is an `XinfError`.

    `base_url` defaults to `XINF_ENDPOINT`, then to the local server; `api_key` to `XINF_API_KEY`.
    """

    _transport_class = Transport
    _context_class = Context
    _handles = MappingProxyType(
        {
            "chat": RESTfulChatModelHandle,
            "generate": RESTfulGenerateModelHandle,
            "embed": RESTfulEmbeddingModelHandle,
            "rerank": RESTfulRerankModelHandle,
            "audio2text": RESTfulAudioModelHandle,
        }
    )

    def run_batch(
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
        """Answer the rows of a JSONL file that `output_path` lacks, and return a summary.

        `model_uid` and `generate_config` hold for rows that do not have their own.
        """
        from xinf.client import batch

        job = input_path, output_path, model_uid, generate_config, concurrency, overwrite
        return batch.wait_for(batch.run(self.base_url, self._credential, *job, on_progress))

    def close(self) -> None:
        """Close the idle connections, which this client's handles share."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
