"""The supervisor and the worker as xoscar actors, and both of them on one machine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import xoscar as xo

from xinf import settings
from xinf.cluster.gateway import Gateway
from xinf.cluster.key import load_or_create_key
from xinf.cluster.processes import ModelProcesses
from xinf.cluster.supervisor import Supervisor
from xinf.cluster.transport import Shell, connect, create_pool
from xinf.cluster.worker import Worker

SUPERVISOR = "supervisor"
WORKER = "worker"


class _RunningShell(Shell):
    """Keeps the inner object's `run()` going for as long as the actor exists."""

    async def __post_create__(self) -> None:
        self._running = asyncio.create_task(self.inner.run())

    async def __pre_destroy__(self) -> None:
        self._running.cancel()
        with suppress(asyncio.CancelledError):
            await self._running


class SupervisorActor(_RunningShell):
    def __init__(self) -> None:
        self.inner = Supervisor(lambda address: connect(Worker, address, WORKER))


class WorkerActor(_RunningShell):
    def __init__(self, pool: Any, supervisor_address: str) -> None:
        supervisor = connect(Supervisor, supervisor_address, SUPERVISOR)
        spawn = ModelProcesses(pool).spawn
        self.inner = Worker(pool.external_address, supervisor.report, spawn, settings.cache_dir())


@asynccontextmanager
async def local_cluster() -> AsyncIterator[Gateway]:
    """A supervisor and one worker in this process. They talk as they would across hosts."""
    key = settings.cluster_key() or load_or_create_key(settings.home())
    async with AsyncExitStack() as stack:
        pool = await create_pool("127.0.0.1", key)
        stack.push_async_callback(pool.stop)
        address = pool.external_address
        supervisor = await xo.create_actor(SupervisorActor, address=address, uid=SUPERVISOR)
        stack.push_async_callback(xo.destroy_actor, supervisor)
        worker = await xo.create_actor(WorkerActor, pool, address, address=address, uid=WORKER)
        stack.push_async_callback(xo.destroy_actor, worker)
        # No timeout: a launch takes as long as its download.
        yield Gateway(connect(Supervisor, address, SUPERVISOR, timeout=None))
