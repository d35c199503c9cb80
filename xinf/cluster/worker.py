"""Runs replicas on one host, and tells the supervisor how they are doing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from xinf.cluster.replica import Replica
from xinf.cluster.state import Launch, ReplicaStatus, WorkerReport
from xinf.errors import LaunchError, XinfError
from xinf.model.download import fetch

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 5

# Starts a process under a replica id, yields its address and its replica, and then kills it.
Spawn = Callable[[str], AbstractAsyncContextManager[tuple[str, Replica]]]


class Worker:
    def __init__(
        self,
        address: str,
        send_report: Callable[[WorkerReport], Awaitable[None]],
        spawn: Spawn,
        cache_dir: Path,
    ) -> None:
        self._address = address
        self._send_report = send_report
        self._spawn = spawn
        self._cache_dir = cache_dir
        self._replicas: dict[str, ReplicaStatus] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._version = 0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Report on every change, and every few seconds without one. Replicas end with this."""
        try:
            while True:
                self._changed.clear()
                try:
                    await self._send_report(self._report())
                except XinfError as error:
                    logger.warning("Could not report to the supervisor: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REPORT_SECONDS):
                        await self._changed.wait()
        finally:
            for replica_id in self._tasks:
                await self.stop_replica(replica_id)
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def start_replica(self, launch: Launch) -> WorkerReport:
        """Returns at once. Asking twice starts one replica."""
        if all(replica.launch_id != launch.id for replica in self._replicas.values()):
            replica_id = uuid4().hex
            self._replicas[replica_id] = ReplicaStatus(replica_id, launch.id)
            task = self._tasks[replica_id] = asyncio.create_task(self._keep(replica_id, launch))
            task.add_done_callback(lambda _: self._forget(replica_id))
        return self._report()

    async def stop_replica(self, replica_id: str) -> WorkerReport:
        """Returns at once. The replica leaves the reports when nothing of it is left."""
        if (task := self._tasks.get(replica_id)) and not task.cancelling():
            task.cancel()
        return self._report()

    async def _keep(self, replica_id: str, launch: Launch) -> None:
        try:
            await self._serve(replica_id, launch)
        except Exception as cause:
            if self._replicas[replica_id].stage == "ready":
                # Dropping out of the reports is enough for the supervisor to order another.
                logger.error("Lost %s: %s", launch.uid, cause)
                return
            if isinstance(cause, XinfError):
                logger.error("Could not launch %s: %s", launch.uid, cause)
                error = cause
            else:
                logger.exception("Could not launch %s", launch.uid)
                error = LaunchError(f"{type(cause).__name__}: {cause}")
            self._update(replica_id, stage="failed", error=error)
            await asyncio.Future()  # stay in the reports until the supervisor has seen it

    async def _serve(self, replica_id: str, launch: Launch) -> None:
        def on_progress(done: int, total: int) -> None:
            self._update(replica_id, stage="downloading", bytes_done=done, bytes_total=total)

        folder = await fetch(launch.spec.source, on_progress)
        self._update(replica_id, stage="loading")
        async with self._spawn(replica_id) as (address, replica):
            await replica.load(launch, folder, self._cache_dir)
            while (info := await replica.wait_loaded()) is None:
                pass
            self._update(replica_id, stage="ready", address=address, info=info)
            logger.info("%s is ready on %s: %s", launch.uid, info.device, info.summary)
            while True:
                await replica.heartbeat()

    def _update(self, replica_id: str, **changes: Any) -> None:
        self._replicas[replica_id] = replace(self._replicas[replica_id], **changes)
        self._changed.set()

    def _forget(self, replica_id: str) -> None:
        del self._replicas[replica_id], self._tasks[replica_id]
        self._changed.set()

    def _report(self) -> WorkerReport:
        self._version += 1
        return WorkerReport(self._address, self._version, tuple(self._replicas.values()))
