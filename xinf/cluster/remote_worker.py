"""`xinf worker`: a worker in a process of its own, which joins a supervisor and keeps rejoining."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack, suppress

import uvloop

from xinf import settings
from xinf.cluster.actors import EVERY_ADDRESS, build_worker, serving
from xinf.cluster.joining import join
from xinf.cluster.key import cluster_key
from xinf.cluster.logs import configure_logging
from xinf.cluster.roster import is_loopback
from xinf.cluster.state import WorkerReport
from xinf.cluster.supervisor import Supervisor
from xinf.cluster.transport import SUPERVISOR, WORKER, connect, create_pool, port_of
from xinf.errors import UnavailableError, XinfError

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 8
_FAREWELL_SECONDS = 2
_RETRY_SECONDS = 0.5


def run_worker(endpoint: str, host: str | None) -> None:
    """Work until SIGINT or SIGTERM, then drain. A second signal does not wait for that."""
    configure_logging()
    with suppress(asyncio.CancelledError):
        uvloop.run(_work(endpoint, host))


class _Membership:
    """Carries reports. A restarted supervisor has another port, so a failure means rejoining."""

    def __init__(self, endpoint: str, key: str, address: str) -> None:
        self._endpoint = endpoint
        self._key = key
        self._address: str | None = address

    async def report(self, report: WorkerReport) -> None:
        address = self._address = self._address or await join(self._endpoint, self._key)
        try:
            await connect(Supervisor, address, SUPERVISOR, _REPORT_SECONDS).report(report)
        except UnavailableError:
            self._address = None
            raise


async def _work(endpoint: str, host: str | None) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    key, drain_seconds = cluster_key(), settings.drain_seconds()
    supervisor_address = await _wait_for_supervisor(endpoint, key)
    own_host = _own_host(host, supervisor_address)
    async with AsyncExitStack() as stack:
        pool = await create_pool(host or own_host, key)
        stack.push_async_callback(pool.stop)
        await _check_actor_port(endpoint, supervisor_address)
        address = f"{own_host}:{port_of(pool)}"
        membership = _Membership(endpoint, key, supervisor_address)
        worker = build_worker(address, host or own_host, membership.report)
        await stack.enter_async_context(serving(pool, WORKER, worker))
        with suppress(XinfError):  # the worker's own loop tries again
            await membership.report(worker.report())
        logger.info("Joined %s as %s", endpoint, address)
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        task.uncancel()
        logger.info("Draining, for up to %g seconds", drain_seconds)
        await worker.leave(drain_seconds)
        with suppress(XinfError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await membership.report(worker.report())


async def _wait_for_supervisor(endpoint: str, key: str) -> str:
    has_said_so = False
    while True:
        try:
            return await join(endpoint, key)
        except UnavailableError as error:
            if not has_said_so:
                logger.info("%s Waiting for a supervisor to start there.", error)
            has_said_so = True
        await asyncio.sleep(_RETRY_SECONDS)


async def _check_actor_port(endpoint: str, address: str) -> None:
    try:
        await connect(Supervisor, address, SUPERVISOR).status()
    except UnavailableError as error:
        raise XinfError(
            f"{endpoint} accepted the key, but its actor port cannot be used. Check the firewall, "
            f"and with TLS the certificates. {error}"
        ) from error


def _own_host(host: str | None, supervisor_address: str) -> str:
    """The address to give the supervisor: `host`, or else ours on the route to it."""
    peer_host, _, port = supervisor_address.rpartition(":")
    try:
        found = socket.getaddrinfo(peer_host, port, type=socket.SOCK_DGRAM)
        family, *_, peer = min(found, key=lambda entry: entry[0])  # IPv4, if it has one
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(peer)  # which picks a route, and sends nothing
            routed: str = probe.getsockname()[0]
    except OSError as error:
        raise XinfError(f"There is no route to {peer_host}: {error.strerror}.") from error
    if host is None or host in EVERY_ADDRESS:
        return routed
    if is_loopback(host) and routed != peer[0] and not is_loopback(routed):
        raise XinfError(
            f"The supervisor at {peer_host} cannot reach this worker at {host}. Leave --host "
            f"out, and it listens on {routed}."
        )
    return host
