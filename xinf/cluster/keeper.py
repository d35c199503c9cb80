"""One replica's life on its worker: fetch, load, watch, drain. It never restarts anything."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from xinf import settings
from xinf.cluster.effort import Effort
from xinf.cluster.hardware import Hardware
from xinf.cluster.logs import LaunchLog
from xinf.cluster.processes import ModelProcess, ModelProcesses
from xinf.cluster.replica import LoadOrder, Replica
from xinf.cluster.stages import NEXT_STAGE_LOST, lost
from xinf.cluster.state import Assignment, ReplicaStatus
from xinf.cluster.transport import WORKER, connect
from xinf.errors import LaunchError, UnavailableError, XinfError
from xinf.model.download import fetch
from xinf.model.fingerprint import adapter_mark, fingerprint
from xinf.model.info import ModelInfo
from xinf.model.memory import Grant
from xinf.model.trust import check_variables

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5
_ASK_SECONDS = 0.2


class _Peer(Protocol):
    """Another worker."""

    async def address_of(self, replica_id: str) -> str | None: ...


class Keeper:
    """All of it is one task, and cancelling that undoes whichever step it is in."""

    def __init__(
        self,
        assignment: Assignment,
        processes: ModelProcesses,
        hardware: Hardware,
        on_change: Callable[[], None],
    ) -> None:
        self.status = ReplicaStatus(assignment)
        self.address: str | None = None  # once its process listens
        self._launch = assignment.launch
        self._processes = processes
        self._hardware = hardware
        self._on_change = on_change
        self._log = LaunchLog(settings.logs_dir(), assignment.launch.id)
        self._replica: Replica | None = None  # while it serves
        self._draining: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._keep())

    def stop(self, drain_seconds: float) -> None:
        """The task ends when nothing of the replica is left. Of two deadlines the earlier holds."""
        if self._replica is None or drain_seconds <= 0:
            self._cancel()
            return
        asyncio.get_running_loop().call_later(drain_seconds, self._cancel)
        if self._draining is None:
            self._update(stage="draining")
            self._draining = asyncio.create_task(self._drain(self._replica))

    async def _keep(self) -> None:
        try:
            await self._serve()
        except XinfError as error:
            failure = error
        except Exception as cause:
            logger.exception("Could not run %s", self._launch.uid)
            failure = LaunchError(f"{type(cause).__name__}: {cause}")
        await self._fail(failure)

    async def _fail(self, failure: XinfError) -> None:
        logger.error("A replica of %s failed: %s", self._launch.uid, failure)
        self._log.append(f"xinf: {failure.message.splitlines()[0]}\n".encode())
        self._replica = None
        if self._draining is None and not self.task.cancelling():
            self._update(stage="failed", error=failure, pid=None)
            await asyncio.Future()  # stay in the reports until the supervisor has seen it

    async def _serve(self) -> None:
        def on_progress(done: int, total: int) -> None:
            self._update(stage="downloading", bytes_done=done, bytes_total=total)

        assignment, launch = self.status.assignment, self._launch
        check_variables(launch.envs)
        folder = await fetch(launch.spec.source, on_progress, assignment.shard)
        visible_devices = self._hardware.visible_devices(assignment.gpus)
        order = LoadOrder(launch, folder, settings.cache_dir(), self._grant(), visible_devices)
        wait = min(_HEARTBEAT_SECONDS, settings.freeze_seconds() / 4)
        self._update(stage="loading")
        what_runs = launch.spec, folder, launch.backend.name, launch.options
        identity = await asyncio.to_thread(fingerprint, *what_runs)
        marks = {n: await asyncio.to_thread(adapter_mark, at) for n, at in launch.adapters.items()}
        async with self._processes.spawn(self._log, launch.backend.preload, launch.envs) as process:
            self._update(pid=process.pid)
            address, replica = await self._processes.connect(process, assignment.replica_id)
            self.address = address
            if assignment.next_stage is not None:
                order = replace(order, next_stage=await _find_stage(*assignment.next_stage))
            info = replace(await _load(process, replica, order, wait), fingerprint=identity)
            self._replica = replica
            self._update(stage="ready", address=address, info=info, adapter_marks=marks)
            logger.info("%s is ready on %s: %s", launch.uid, info.device, info.summary)
            try:
                await _watch(replica, wait)
            except LaunchError as error:
                if error.code != NEXT_STAGE_LOST:
                    raise
                await self._fail(error)  # while it lives, or its requests would blame its death

    def _grant(self) -> Grant:
        assignment = self.status.assignment
        kind, gpus = self._hardware.kind_of(assignment.gpus), assignment.gpus
        sizes = [
            device.total_bytes
            for device in self._hardware.devices()
            if device.kind == kind and device.index in (gpus or (0,))
        ]
        if len(sizes) < len(gpus):
            raise LaunchError(f"One of the GPUs {list(gpus)} has stopped answering.")
        share = min(assignment.reserved_bytes / len(sizes) / min(sizes), 1.0)
        return Grant(kind, assignment.kv_bytes, len(gpus), share, assignment.node, assignment.shard)

    async def _drain(self, replica: Replica) -> None:
        with suppress(XinfError):
            while not await replica.drain():
                pass
        self._cancel()

    def _cancel(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()

    def _update(self, **changes: Any) -> None:
        if asyncio.current_task() is self.task and self.task.cancelling():
            raise asyncio.CancelledError  # a wait that ends as it is cancelled can swallow that
        self.status = replace(self.status, **changes)
        self._on_change()


async def _watch(replica: Replica, wait_seconds: float) -> None:
    """Raises when it is no longer well."""
    while (step_seconds := await replica.heartbeat(wait_seconds)) < settings.stuck_seconds():
        pass
    raise LaunchError(
        f"The model's process was stuck: one step had run for {step_seconds:.0f} seconds. "
        "If its steps are that slow, raise XINF_STUCK_SECONDS."
    )


async def _find_stage(worker: str, replica_id: str) -> tuple[str, str]:
    """It may still be downloading. If it fails, the supervisor stops this stage too."""
    peer = connect(_Peer, worker, WORKER)  # type: ignore[type-abstract]
    try:
        while (address := await peer.address_of(replica_id)) is None:
            await asyncio.sleep(_ASK_SECONDS)
    except UnavailableError as error:
        raise await lost(error) from None
    return address, replica_id


async def _load(
    process: ModelProcess, replica: Replica, order: LoadOrder, wait_seconds: float
) -> ModelInfo:
    patience = settings.stuck_seconds()
    effort = Effort(process.pid, patience)
    while (info := await process.while_at_work(lambda: replica.load(order, wait_seconds))) is None:
        if effort.has_stalled():
            cause = (
                f"The model's load was stuck: it used no CPU and no disk for {patience:g} seconds. "
                "If it has to wait that long, raise XINF_STUCK_SECONDS."
            )
            raise LaunchError(process.explain(cause))
    return info
