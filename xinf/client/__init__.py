"""The Python clients. Their names, methods and model handles are those of Xinference's.

The async names load on first use, so that the command line does not pay for a second HTTP library.
"""

from typing import TYPE_CHECKING, Any

from xinf.client.restful import (
    Context,
    RESTfulAudioModelHandle,
    RESTfulChatModelHandle,
    RESTfulClient,
    RESTfulEmbeddingModelHandle,
    RESTfulGenerateModelHandle,
    RESTfulRerankModelHandle,
)

if TYPE_CHECKING:
    from xinf.client.async_restful import (
        AsyncClient,
        AsyncContext,
        AsyncRESTfulAudioModelHandle,
        AsyncRESTfulChatModelHandle,
        AsyncRESTfulClient,
        AsyncRESTfulEmbeddingModelHandle,
        AsyncRESTfulGenerateModelHandle,
        AsyncRESTfulRerankModelHandle,
    )

Client = RESTfulClient

__all__ = [
    "AsyncClient",
    "AsyncContext",
    "AsyncRESTfulAudioModelHandle",
    "AsyncRESTfulChatModelHandle",
    "AsyncRESTfulClient",
    "AsyncRESTfulEmbeddingModelHandle",
    "AsyncRESTfulGenerateModelHandle",
    "AsyncRESTfulRerankModelHandle",
    "Client",
    "Context",
    "RESTfulAudioModelHandle",
    "RESTfulChatModelHandle",
    "RESTfulClient",
    "RESTfulEmbeddingModelHandle",
    "RESTfulGenerateModelHandle",
    "RESTfulRerankModelHandle",
]

# Hidden from type checkers, which would otherwise accept any attribute of this module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'xinf.client' has no attribute {name!r}")
        from xinf.client import async_restful

        return getattr(async_restful, name)
