"""Where a server is, and what to say when it is not there."""

import ipaddress
import os
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from xinf import settings
from xinf.errors import InvalidRequestError, UnavailableError

UNREACHABLE = "server_unreachable"
CONNECTION_LOST = "connection_lost"


@dataclass(frozen=True)
class Endpoint:
    url: str
    host: str

    @classmethod
    def parse(cls, url: str | None) -> Self:
        """`None` is the default endpoint. OpenAI's form, which ends in /v1, is accepted too."""
        url = settings.endpoint() if url is None else url
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not parts.hostname or parts.query or parts.fragment:
            raise InvalidRequestError(
                f"{url!r} is not a server's address. One looks like "
                f"http://{settings.DEFAULT_HOST}:{settings.DEFAULT_PORT}.",
                param="base_url",
            )
        return cls(url.rstrip("/").removesuffix("/v1"), parts.hostname)

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified

    def unreachable(self, cause: BaseException) -> UnavailableError:
        return UnavailableError(
            f"No answer from {self.url} ({_root_cause(cause)}). "
            "Start a server with `xinf serve`, or check the endpoint.",
            code=UNREACHABLE,
        )

    def connection_lost(self) -> UnavailableError:
        return UnavailableError(
            f"The connection to {self.url} ended in the middle of a reply. See the server's log.",
            code=CONNECTION_LOST,
        )


def _root_cause(error: BaseException) -> str:
    """HTTP libraries wrap a socket's few plain words in several layers of their own."""
    while deeper := _inside(error):
        error = deeper
        if isinstance(error, OSError) and error.errno:
            break
    if isinstance(error, ConnectionError) and error.errno:  # asyncio gives these its own words
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def _inside(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):  # one for each address that was tried
        return error.exceptions[0]
    return error.__cause__ or error.__context__
