"""Runs replicas on one host, and tells the supervisor how they are doing."""

import asyncio
import logging
import random
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from xinf import settings
from xinf.cluster.hardware import Hardware
from xinf.cluster.keeper import Keeper
from xinf.cluster.logs import LaunchLog
from xinf.cluster.processes import ModelProcesses
from xinf.cluster.state import Assignment, ReplicaStatus, WorkerReport
from xinf.errors import UnavailableError, XinfError
from xinf.model import cache
from xinf.model.backends import BUILT_IN, find_backend, installations
from xinf.model.download import survey
from xinf.model.spec import HubRepo, ModelSpec
from xinf.model.survey import Survey
from xinf.protocol.cache import CachedModel

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 2
_SPARE_SECONDS = 0.5
_ENGINE_SECONDS = 2
# Below the ports that the system hands out, so that one stays free through a long download.
_MEETING_PORTS = range(20_000, 30_000, 20)  # an engine may also use the next few


class Worker:
    def __init__(
        self,
        address: str,
        send_report: Callable[[WorkerReport], Awaitable[None]],
        processes: ModelProcesses,
        hardware: Hardware,
    ) -> None:
        self._address = address
        self._send_report = send_report
        self._processes = processes
        self._hardware = hardware
        self._incarnation = uuid4().hex
        self._version = 0
        self._keepers: dict[str, Keeper] = {}  # by replica id
        self._engines = installations()
        self._changed = asyncio.Event()
        self._is_leaving = False
        self._spare_policy = settings.spare_process()
        self._spare_modules: tuple[str, ...] | None = None  # `None` while no spare is wanted
        if self._spare_policy == "always":
            self._spare_modules = find_backend(BUILT_IN).preload
        settings.stuck_seconds()  # a bad value should stop the worker now, and not a model later

    async def run(self) -> None:
        """Replicas carry on while the supervisor is away, and end with this."""
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._keep_reporting())
                loops.create_task(self._keep_looking_for_engines())
                loops.create_task(self._keep_a_spare())
        finally:
            await self.leave(drain_seconds=0)

    async def start_replica(self, assignment: Assignment) -> WorkerReport:
        """Returns at once. Asking twice starts one replica."""
        if self._is_leaving:
            raise UnavailableError(f"The worker at {self._address} is shutting down.")
        replica_id, launch = assignment.replica_id, assignment.launch
        if replica_id not in self._keepers:
            keeper = Keeper(assignment, self._processes, self._hardware, self._changed.set)
            keeper.task.add_done_callback(lambda _: self._forget(replica_id))
            self._keepers[replica_id] = keeper
            can_use_spare = launch.backend.preload and not launch.envs
            if launch.idle_timeout is not None and can_use_spare and self._spare_policy != "never":
                self._spare_modules = launch.backend.preload
        return self.report()

    async def stop_replica(self, replica_id: str, drain_seconds: float) -> WorkerReport:
        """Returns at once. The replica leaves the reports when nothing of it is left."""
        if keeper := self._keepers.get(replica_id):
            keeper.stop(drain_seconds)
        return self.report()

    async def address_of(self, replica_id: str) -> str | None:
        keeper = self._keepers.get(replica_id)
        return keeper.address if keeper else None

    async def survey(self, spec: ModelSpec) -> Survey:
        return await survey(spec.source)

    async def refresh(self) -> WorkerReport:
        self._engines = await asyncio.to_thread(installations)
        return self.report()

    async def free_port(self) -> int:
        """Where the parts of a replica can meet, if its head runs here."""
        nodes = (keeper.status.assignment.node for keeper in self._keepers.values())
        promised = {node.head_port for node in nodes if node}
        host = self._address.rpartition(":")[0]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        for port in random.sample(_MEETING_PORTS, len(_MEETING_PORTS)):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind((host, port))
                if port not in promised:
                    return port
        raise UnavailableError(f"The worker at {self._address} has no free port for a replica.")

    async def cached_models(self) -> list[CachedModel]:
        return await asyncio.to_thread(cache.list_cached)

    async def remove_cached(
        self, version: str, launched: Mapping[str, HubRepo | Path], dry_run: bool
    ) -> list[str]:
        return await asyncio.to_thread(cache.remove_cached, version, launched, dry_run)

    async def logs(self, launch_id: str, lines: int) -> str:
        return await asyncio.to_thread(LaunchLog(settings.logs_dir(), launch_id).tail, lines)

    async def leave(self, drain_seconds: float) -> None:
        """Take no more replicas, and return when the present ones have drained."""
        self._is_leaving = True
        self._changed.set()
        for keeper in self._keepers.values():
            keeper.stop(drain_seconds)
        await self._processes.drop_spare()
        if tasks := [keeper.task for keeper in self._keepers.values()]:
            await asyncio.wait(tasks)

    def report(self) -> WorkerReport:
        self._version += 1
        return WorkerReport(
            self._address,
            self._incarnation,
            self._version,
            host=self._address.rpartition(":")[0],
            devices=self._hardware.devices(),
            replicas=tuple(self._measured(keeper.status) for keeper in self._keepers.values()),
            is_leaving=self._is_leaving,
            engines=self._engines,
        )

    async def _keep_reporting(self) -> None:
        complaint = None
        while True:
            self._changed.clear()
            try:
                await self._send_report(self.report())
            except XinfError as error:
                if error.message != complaint:
                    logger.warning("Cannot report to the supervisor, and will try again: %s", error)
                complaint = error.message
            except Exception:  # ending this loop would end every replica
                logger.exception("Could not make a report.")
            else:
                if complaint is not None:
                    logger.info("The supervisor is back.")
                complaint = None
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS):
                    await self._changed.wait()

    async def _keep_looking_for_engines(self) -> None:
        while True:
            await asyncio.sleep(_ENGINE_SECONDS)
            self._engines = await asyncio.to_thread(installations)

    async def _keep_a_spare(self) -> None:
        """Its imports take a core for seconds, so they wait until no model is loading."""
        while True:
            was_quiet = self._is_quiet()
            await asyncio.sleep(_SPARE_SECONDS)
            if self._spare_modules is not None and was_quiet and self._is_quiet():
                try:
                    await self._processes.refill_spare(self._spare_modules)
                except OSError as error:
                    logger.warning("Could not start a spare process: %s", error)

    def _is_quiet(self) -> bool:
        stages = (keeper.status.stage for keeper in self._keepers.values())
        return not self._is_leaving and "loading" not in stages

    def _measured(self, status: ReplicaStatus) -> ReplicaStatus:
        if status.pid is None:
            return status
        used_bytes = self._hardware.used_bytes(status.pid, status.assignment.gpus)
        if not used_bytes and status.assignment.gpus and status.info:
            # In a container NVML knows other pids. On a GPU, loading takes the whole reservation.
            used_bytes = status.assignment.reserved_bytes
        return replace(status, used_bytes=used_bytes)

    def _forget(self, replica_id: str) -> None:
        del self._keepers[replica_id]
        self._changed.set()
