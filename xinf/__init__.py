"""Serve many models behind one OpenAI-compatible API.

The clients load on first use, so that the command line and the model processes do not pay for them.
"""

from typing import TYPE_CHECKING, Any

from xinf.errors import (
    AuthenticationError,
    ConflictError,
    GoneError,
    InvalidRequestError,
    LaunchError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    RequestTooLargeError,
    UnavailableError,
    XinfError,
)

if TYPE_CHECKING:
    from xinf.client import AsyncRESTfulClient, RESTfulClient

__all__ = [
    "AsyncRESTfulClient",
    "AuthenticationError",
    "ConflictError",
    "GoneError",
    "InvalidRequestError",
    "LaunchError",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "RESTfulClient",
    "RequestTooLargeError",
    "UnavailableError",
    "XinfError",
]

# Hidden from type checkers, which would otherwise accept any attribute of this module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'xinf' has no attribute {name!r}")
        from xinf import client

        return getattr(client, name)
