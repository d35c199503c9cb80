"""Mutual TLS for all of a process's actor traffic, by replacing xoscar's plain TCP transport."""

import ssl
from typing import Any

from xoscar.backends.communication.core import register_client, register_server
from xoscar.backends.communication.socket import SocketChannel, SocketClient, SocketServer

from xinf.errors import XinfError

_HANDSHAKE_SECONDS = 10


class _Channel(SocketChannel):  # type: ignore[misc]
    async def close(self) -> None:
        self.writer.close()
        self.writer.transport.abort()  # or it waits for a goodbye, which a frozen peer never says


def require_tls(certificate: str, key: str, authority: str) -> None:
    """From now on, talk only to peers whose certificate `authority` has signed."""
    as_server = _context(ssl.PROTOCOL_TLS_SERVER, certificate, key, authority)
    as_client = _context(ssl.PROTOCOL_TLS_CLIENT, certificate, key, authority)

    class TLSServer(SocketServer):  # type: ignore[misc]
        channel_class = _Channel

        @classmethod
        async def create(cls, config: dict[str, Any]) -> Any:
            return await super().create(config | {"ssl": as_server})

    class TLSClient(SocketClient):  # type: ignore[misc]
        channel_class = _Channel

        @classmethod
        async def connect(cls, *args: Any, **kwargs: Any) -> Any:
            client = await super().connect(*args, **kwargs)  # which sets up TCP keep-alives
            writer = client.channel.writer
            await writer.start_tls(as_client, ssl_handshake_timeout=_HANDSHAKE_SECONDS)
            return client

    register_server(TLSServer)
    register_client(TLSClient)


def _context(side: int, certificate: str, key: str, authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the authority's signature is the membership
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(certificate, key, password="")  # never prompt
        context.load_verify_locations(authority)
    except OSError as error:
        raise XinfError(
            f"Cannot use {certificate}, {key} and {authority} for TLS: {error.strerror}. They "
            "should be a certificate, its unencrypted key and its authority's certificate, as PEM."
        ) from error
    return context
