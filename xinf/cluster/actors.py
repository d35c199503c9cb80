"""The supervisor and the worker as xoscar actors, and the supervisor's process."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import xoscar as xo

from xinf import settings
from xinf.cluster.gateway import Gateway
from xinf.cluster.hardware import Hardware
from xinf.cluster.joining import Doorman
from xinf.cluster.key import cluster_key
from xinf.cluster.processes import ModelProcesses
from xinf.cluster.state import WorkerReport
from xinf.cluster.store import Store
from xinf.cluster.supervisor import Supervisor
from xinf.cluster.transport import SUPERVISOR, WORKER, Shell, connect, create_pool, port_of
from xinf.cluster.worker import Worker

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ("0.0.0.0", "::")


class RunningActor(Shell):
    """Keeps the inner object's `run()` going for as long as the actor exists."""

    def __init__(self, inner: Supervisor | Worker) -> None:
        self.inner = inner

    async def __post_create__(self) -> None:
        self._running = asyncio.create_task(self.inner.run())
        self._running.add_done_callback(_log_failure)

    async def __pre_destroy__(self) -> None:
        self._running.cancel()
        with suppress(asyncio.CancelledError):
            await self._running


@asynccontextmanager
async def serving(pool: Any, uid: str, inner: Supervisor | Worker) -> AsyncIterator[None]:
    actor = await xo.create_actor(RunningActor, inner, address=pool.external_address, uid=uid)
    try:
        yield
    finally:
        await xo.destroy_actor(actor)


def build_worker(
    address: str, listen_host: str, send_report: Callable[[WorkerReport], Awaitable[None]]
) -> Worker:
    processes = ModelProcesses(listen_host, address.rpartition(":")[0], settings.freeze_seconds())
    return Worker(address, send_report, processes, Hardware())


@asynccontextmanager
async def local_cluster(host: str = LOOPBACK, with_worker: bool = True) -> AsyncIterator[Gateway]:
    """A supervisor in this process, and perhaps a worker. They talk as they would across hosts."""
    if with_worker and settings.cluster_key() is None:
        host = LOOPBACK  # nobody has asked for other hosts
    key = cluster_key()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(Store(settings.home() / "state.db"))
        pool = await create_pool(host, key)
        stack.push_async_callback(pool.stop)
        port, named_host = port_of(pool), None if host in EVERY_ADDRESS else host
        own_host = named_host or ("::1" if host == "::" else LOOPBACK)
        own_worker = f"{own_host}:{port}"
        # The worker ends after the supervisor, which would take its replicas' end for a loss.
        worker_stack = await stack.enter_async_context(AsyncExitStack())
        supervisor = Supervisor(_connect_to_worker, store, local_worker=own_worker)
        await stack.enter_async_context(serving(pool, SUPERVISOR, supervisor))
        if with_worker:
            worker = build_worker(own_worker, own_host, supervisor.report)
            await worker_stack.enter_async_context(serving(pool, WORKER, worker))
            await supervisor.report(worker.report())  # so that the first request finds a worker
        yield Gateway(supervisor, Doorman(key, named_host, port))


def _connect_to_worker(address: str) -> Worker:
    return connect(Worker, address, WORKER)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception() is not None:
        logger.critical("An actor's loop has ended.", exc_info=task.exception())
