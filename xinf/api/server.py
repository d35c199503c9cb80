"""`xinf serve`: the API, a supervisor and a worker in one process."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from contextlib import AsyncExitStack, suppress

import uvicorn

from xinf.cluster.logs import configure_logging
from xinf.errors import XinfError

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5


def serve(host: str, port: int, *, with_worker: bool = True) -> None:
    """Serve until SIGINT or SIGTERM. No model process outlives this one."""
    # Listening comes before the slow imports, so that `xinf serve & xinf launch ...` just waits.
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        configure_logging()
        # uvicorn shuts down on either signal and then raises it again, which should end us quietly.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()  # uvloop, if present
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(_serve(listener, host, with_worker))


async def _serve(listener: socket.socket, host: str, with_worker: bool) -> None:
    from xinf.api.app import create_app
    from xinf.cluster.actors import local_cluster

    async with AsyncExitStack() as cluster:
        config = uvicorn.Config(
            create_app(await cluster.enter_async_context(local_cluster())),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep theirs, so a reused one is open
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        logger.info("Serving at http://%s:%d", f"[{host}]" if ":" in host else host, port)
        await _Server(config, cluster).serve([listener])


class _Server(uvicorn.Server):
    """Stops the models first, so that every open request gets an error and none is cut off."""

    def __init__(self, config: uvicorn.Config, cluster: AsyncExitStack) -> None:
        super().__init__(config)
        self._cluster = cluster

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._cluster.aclose()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise XinfError(f"The port should be from 0 to 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise XinfError(f"Cannot resolve the host {host!r}: {error}.") from error
    family, *_, address = min(addresses, key=lambda entry: entry[0])  # IPv4, if it has one
    if not ipaddress.ip_address(address[0]).is_loopback:
        raise XinfError(
            f"Refusing to listen on {host}: the API has no keys, so anyone who could reach it "
            "could launch models. Use 127.0.0.1, behind a proxy that authenticates if need be."
        )
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise XinfError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another port with --port."
        ) from error
