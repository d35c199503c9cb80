"""Holds what should run, and keeps the workers to it.

A launch or a terminate only edits that record. One loop does all the starting and stopping.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from difflib import get_close_matches
from typing import Protocol
from uuid import uuid4

from xinf.cluster.reconcile import Start, Stop, reconcile
from xinf.cluster.state import Launch, ReplicaStatus, WorkerReport
from xinf.errors import ConflictError, LaunchError, NotFoundError, UnavailableError, XinfError
from xinf.model.backends import choose_backend
from xinf.model.catalog import builtin_families
from xinf.model.resolve import resolve
from xinf.protocol.management import LaunchProgress, LaunchRequest, ModelDescription, is_valid_uid

logger = logging.getLogger(__name__)

_MAX_FAILURES_KEPT = 256
_DOWNLOAD_SHARE = 0.8  # of a launch's progress


class WorkerHandle(Protocol):
    async def start_replica(self, launch: Launch) -> WorkerReport: ...

    async def stop_replica(self, replica_id: str) -> WorkerReport: ...


class Supervisor:
    def __init__(self, connect: Callable[[str], WorkerHandle]) -> None:
        self._connect = connect
        self._launches: dict[str, Launch] = {}  # by uid
        self._failures: dict[str, XinfError] = {}  # by uid, until it is used again
        self._reports: dict[str, WorkerReport] = {}  # by worker address
        self._replicas: dict[str, ReplicaStatus] = {}  # the same, by launch id
        self._needs_reconciling = asyncio.Event()
        self._changed = asyncio.Event()
        self._has_stopped = False

    async def run(self) -> None:
        """The reconcile loop. Workers report every few seconds, so a failed action is retried."""
        try:
            while True:
                await self._needs_reconciling.wait()
                self._needs_reconciling.clear()
                actions = reconcile(self._launches.values(), self._reports.values())
                await asyncio.gather(*map(self._carry_out, actions))
        finally:
            self._has_stopped = True
            self._announce_change()

    async def report(self, report: WorkerReport) -> None:
        """A worker's first report registers it."""
        self._record(report)
        self._needs_reconciling.set()

    async def launch(self, request: LaunchRequest, wait_ready: bool) -> str:
        launch = _plan(request)
        uid = launch.uid
        if uid in self._launches:
            raise ConflictError(
                f"The uid {uid!r} is taken. Terminate that model, or choose another model_uid.",
                param="model_uid",
            )
        self._failures.pop(uid, None)
        self._launches[uid] = launch
        self._needs_reconciling.set()
        if wait_ready:
            await self._until(lambda: self._launches.get(uid) is not launch or self._ready(launch))
            if self._launches.get(uid) is not launch:
                raise self._failures.get(uid) or _cancelled(uid)
        return uid

    async def terminate(self, uid: str) -> None:
        """Returns when the model's process or download is gone."""
        launch = self._find(uid)
        self._withdraw(launch, failure=None if self._ready(launch) else _cancelled(uid))
        await self._until(lambda: launch.id not in self._replicas)

    async def cancel(self, uid: str) -> None:
        if self._ready(self._find(uid)):
            raise ConflictError(f"{uid!r} has finished launching. Terminate it instead.")
        await self.terminate(uid)

    async def progress(self, uid: str) -> LaunchProgress:
        if failure := self._failures.get(uid):
            return LaunchProgress(stage="failed", error=failure.message)
        replica = self._replicas.get(self._find(uid).id)
        if replica is None:
            return LaunchProgress()
        downloaded = _DOWNLOAD_SHARE * replica.bytes_done / max(replica.bytes_total, 1)
        return LaunchProgress(
            stage=replica.stage,
            progress={"loading": _DOWNLOAD_SHARE, "ready": 1.0}.get(replica.stage, downloaded),
            bytes_done=replica.bytes_done,
            bytes_total=replica.bytes_total,
        )

    async def list_models(self) -> list[ModelDescription]:
        ready = filter(self._ready, self._launches.values())
        return [_describe(launch, self._replicas[launch.id]) for launch in ready]

    async def describe(self, uid: str) -> ModelDescription:
        return _describe(self._find(uid), await self.route(uid))

    async def route(self, uid: str) -> ReplicaStatus:
        """The replica that should take a request for `uid`."""
        launch = self._find(uid)
        if not self._ready(launch):
            stage = (await self.progress(uid)).stage
            raise UnavailableError(
                f"{uid!r} is not ready: it is {stage}. See /v1/models/{uid}/progress.",
                param="model",
                code="model_not_ready",
            )
        return self._replicas[launch.id]

    async def replica_ids(self) -> set[str]:
        return {replica.id for replica in self._replicas.values()}

    async def _carry_out(self, action: Start | Stop) -> None:
        worker = self._connect(action.worker)
        try:
            match action:
                case Start(launch=launch):
                    self._record(await worker.start_replica(launch))
                case Stop(replica_id=replica_id):
                    self._record(await worker.stop_replica(replica_id))
        except XinfError as error:
            logger.warning("Worker %s did not take an order: %s", action.worker, error)

    def _record(self, report: WorkerReport) -> None:
        known = self._reports.get(report.address)
        if known is not None and report.version <= known.version:
            return
        self._reports[report.address] = report
        self._replicas = {r.launch_id: r for w in self._reports.values() for r in w.replicas}
        for launch in list(self._launches.values()):
            if (replica := self._replicas.get(launch.id)) and replica.error:
                self._withdraw(launch, replica.error)
        self._announce_change()

    def _withdraw(self, launch: Launch, failure: XinfError | None) -> None:
        del self._launches[launch.uid]
        if failure is not None:
            self._failures[launch.uid] = failure
            if len(self._failures) > _MAX_FAILURES_KEPT:
                del self._failures[next(iter(self._failures))]
        self._needs_reconciling.set()
        self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._has_stopped:
                raise UnavailableError("The server is shutting down.")
            await self._changed.wait()

    def _ready(self, launch: Launch) -> bool:
        replica = self._replicas.get(launch.id)
        return replica is not None and replica.stage == "ready"

    def _find(self, uid: str) -> Launch:
        if launch := self._launches.get(uid):
            return launch
        if failure := self._failures.get(uid):
            advice = f"Its launch failed: {failure.message}"
        elif near := get_close_matches(uid[:256], self._launches):
            advice = f"Did you mean {' or '.join(map(repr, near))}?"
        elif self._launches:
            advice = f"These are: {', '.join(sorted(self._launches)[:10])}."
        else:
            advice = "Start one with `xinf launch`."
        raise NotFoundError(
            f"No model {uid!r:.260} is running. {advice}", param="model", code="model_not_found"
        )


def _plan(request: LaunchRequest) -> Launch:
    """Refuses at once whatever can be refused without the model's files."""
    spec = resolve(request, builtin_families())
    options = request.engine_options
    if request.context_length is not None:
        options["context_length"] = request.context_length
    backend = choose_backend(spec, request.model_engine)(options)
    uid = request.model_uid or spec.name[:200]
    if not is_valid_uid(uid):
        uid = "-".join(re.findall(r"\w+", uid, re.ASCII)) or "model"
    return Launch(uuid4().hex, uid, spec, backend, created=int(time.time()))


def _cancelled(uid: str) -> XinfError:
    return LaunchError(f"The launch of {uid!r} was cancelled.", code="launch_cancelled")


def _describe(launch: Launch, replica: ReplicaStatus) -> ModelDescription:
    spec, info = launch.spec, replica.info
    assert info is not None
    return ModelDescription(
        id=launch.uid,
        created=launch.created,
        model_name=spec.name,
        model_family=spec.family,
        model_ability=list(info.abilities),
        model_lang=list(spec.languages),
        model_engine=launch.backend.name,
        model_format=spec.format,
        model_size_in_billions=spec.size_in_billions,
        quantization=spec.quantization,
        context_length=info.context_length,
        address=replica.address,
        accelerators=[] if info.device == "cpu" else [info.device],
        device=info.device,
        engine_summary=info.summary,
    )
