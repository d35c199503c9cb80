"""The server's process: the API and a supervisor, with a worker for `xinf serve`."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from contextlib import AsyncExitStack, closing, suppress
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from xinf import settings
from xinf.api.drain import Drain
from xinf.cluster.logs import configure_logging
from xinf.errors import UnavailableError, XinfError

if TYPE_CHECKING:
    from xinf.api.keyring import Keyring
    from xinf.protocol.stack import StackRequest

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5
_SAVE_USAGE_SECONDS = 2


def serve(
    host: str, port: int, *, with_worker: bool = True, stack: "StackRequest | None" = None
) -> None:
    """Serve until SIGINT or SIGTERM. No process that this one started outlives it."""
    # Listening comes before the slow imports, so that `xinf serve & xinf launch ...` just waits.
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        configure_logging()
        # uvicorn shuts down on either signal and then raises it again, which should end us quietly.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()  # uvloop, if present
        with closing(_open_keyring()) as keyring, asyncio.Runner(loop_factory=loop_factory) as loop:
            loop.run(_serve(listener, host, with_worker, keyring, stack))


async def _serve(
    listener: socket.socket,
    host: str,
    with_worker: bool,
    keyring: "Keyring",
    stack: "StackRequest | None",
) -> None:
    from xinf.api.app import create_app
    from xinf.api.batches.desk import running_batches
    from xinf.api.stack import stacks
    from xinf.cluster.actors import local_cluster

    address, port = listener.getsockname()[:2]
    drain = Drain(settings.drain_seconds())
    async with AsyncExitStack() as cluster:
        gateway = await cluster.enter_async_context(local_cluster(host, with_worker))
        # Replicas on other workers outlive this process, so nothing else would end their requests.
        cluster.callback(gateway.end_all, UnavailableError("The server was stopped."))
        cluster.callback(asyncio.create_task(_keep_saving_usage(keyring)).cancel)
        cluster.enter_context(stacks(gateway.supervisor, stack))
        app = create_app(gateway, keyring, drain, host.lower() if _is_loopback(address) else None)
        await cluster.enter_async_context(running_batches(app))
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep theirs, so a reused one is open
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        logger.info("Serving at http://%s:%d", f"[{address}]" if ":" in address else address, port)
        await _Server(config, cluster, drain).serve([listener])


class _Server(uvicorn.Server):
    """Drains, and leaves the cluster before it closes connections, so that none is cut off."""

    def __init__(self, config: uvicorn.Config, cluster: AsyncExitStack, drain: Drain) -> None:
        super().__init__(config)
        self._cluster = cluster
        self._drain = drain

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self.should_exit:
            self._drain.begin()
        else:
            self._drain.cut_short()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._drain.wait()  # still listening, so that probes and new requests hear a 503
        await self._cluster.aclose()
        await super().shutdown(sockets)


def _open_keyring() -> "Keyring":
    from xinf.api.keyring import Keyring

    return Keyring(settings.home() / "state.db", settings.api_key())


async def _keep_saving_usage(keyring: "Keyring") -> None:
    while True:
        await asyncio.sleep(_SAVE_USAGE_SECONDS)
        keyring.save_usage()


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise XinfError(f"The port should be from 0 to 65535, not {port}.")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise XinfError(f"Cannot resolve the host {host!r}: {error}.") from error
    family, *_, address = min(addresses, key=lambda entry: entry[0])  # IPv4, if it has one
    if not _is_loopback(str(address[0])):
        _require_admin_key(host)
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise XinfError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another port with --port."
        ) from error


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _require_admin_key(host: str) -> None:
    with closing(_open_keyring()) as keyring:
        if not keyring.has_admin:
            raise XinfError(
                f"Refusing to listen on {host} without an admin key: anyone who could reach it "
                "could launch models. Run `xinf keys create admin --role admin` first, or set "
                "XINF_API_KEY, or listen on 127.0.0.1."
            )
