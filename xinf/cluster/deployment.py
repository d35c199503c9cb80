"""All that the supervisor knows of one launch, and which part of that is kept on disk."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self
from uuid import uuid4

from pydantic import BaseModel

from xinf.cluster.fleet import Placed
from xinf.cluster.reconcile import Wanted
from xinf.cluster.restarts import DELAYS, Restarts
from xinf.cluster.roster import or_its_host
from xinf.cluster.state import Constraints, Launch
from xinf.errors import InvalidRequestError, XinfError
from xinf.model.backends import Backend, choose_backend
from xinf.model.llm.model import ModelInfo
from xinf.model.memory import Footprint
from xinf.model.spec import ModelSpec
from xinf.model.trust import check_remote_code
from xinf.protocol.management import LaunchRequest, ModelState, is_valid_uid

_GRACE = 1.0  # seconds, in which the requests that woke a model reach it


@dataclass(slots=True, eq=False)
class Deployment:
    launch: Launch
    replica_count: int
    footprint: Footprint | None = None  # once a worker has measured it
    info: ModelInfo | None = None  # once all of its replicas have been ready
    is_asleep: bool = False

    # The rest starts afresh with each supervisor.
    is_inherited: bool = False  # from an earlier supervisor
    may_have_strays: bool = False  # replicas on workers that have not reported to this one yet
    was_placed: bool = False
    suspect: str | None = None  # a worker that failed to measure it
    replicas: list[Placed] = field(default_factory=list)
    ready: list[Placed] = field(default_factory=list)
    restarts: Restarts = field(default_factory=Restarts)
    refusal: XinfError | None = None  # why it has fewer replicas than it wants
    ending: XinfError | None = None  # why it was withdrawn
    open_requests: int = 0
    last_used: float = 0.0
    wanted_since: float = 0.0  # when it was launched or woken
    last_loading: float = 0.0  # the last moment at which it was not yet up
    last_placed: float = 0.0  # the last moment at which a worker was there for it

    @property
    def uid(self) -> str:
        return self.launch.uid

    @property
    def state(self) -> ModelState:
        if self.info is None:
            return "launching"
        if self.is_asleep:
            return "sleeping"
        if self.ready:
            return "ready" if len(self.ready) >= self.replica_count else "degraded"
        if self.restarts.has_given_up:
            return "failed"
        crash = self.restarts.last
        return "waking" if self.launch.idle_timeout and not crash else "recovering"

    @property
    def problem(self) -> str | None:
        """What keeps it from having all of its replicas."""
        if self.state in ("ready", "sleeping"):
            return None
        crash = self.restarts.last
        if crash and self.restarts.has_given_up:
            return f"It crashed {len(DELAYS) + 1} times in a row. The last cause: {crash.error}"
        return str(self.refusal or (crash.error if crash else "")) or None

    @property
    def replica_footprint(self) -> Footprint:
        """Of its next replica. A prompt that fitted once must fit every later replica."""
        assert self.footprint is not None
        return self.footprint.holding(self.info.context_length) if self.info else self.footprint

    def constraints(self, workers: Collection[str]) -> Constraints:
        """Where it may go, given the addresses of the workers that are live or expected."""
        asked = self.launch.constraints
        return or_its_host(asked, workers) if self.was_placed or self.is_inherited else asked

    def wanted(
        self, now: float, min_residence: float, workers: Collection[str], is_fleet_complete: bool
    ) -> Wanted:
        crash = self.restarts.last
        can_sleep = self.launch.idle_timeout is not None and self.info is not None
        return Wanted(
            replace(self.launch, constraints=self.constraints(workers)),
            self.replica_footprint,
            replicas=0 if self.is_asleep else self.replica_count,
            all_or_nothing=self.info is None,
            may_start=self.restarts.allow_start(now)
            and (is_fleet_complete or not self.may_have_strays),
            avoid=crash.worker if crash else self.suspect,
            last_used=(now if self.open_requests else self.last_used) if can_sleep else None,
            is_protected=not self.ready or now < self.last_loading + max(min_residence, _GRACE),
        )

    def is_idle(self, now: float) -> bool:
        """Whether it should go to sleep."""
        timeout = self.launch.idle_timeout
        if (
            timeout is None
            or self.open_requests
            or self.state in ("launching", "sleeping", "failed")
        ):
            return False
        return now >= max(self.last_used, self.last_loading) + timeout

    def to_json(self) -> str:
        launch = self.launch
        return _Saved(
            id=launch.id,
            uid=launch.uid,
            created=launch.created,
            spec=launch.spec,
            engine=launch.backend.name,
            options=dict(launch.options),
            constraints=launch.constraints,
            idle_timeout=launch.idle_timeout,
            replica_count=self.replica_count,
            footprint=self.footprint,
            info=self.info,
            is_asleep=self.is_asleep,
        ).model_dump_json()

    @classmethod
    def from_json(cls, document: str) -> Self:
        saved = _Saved.model_validate_json(document)
        backend = choose_backend(saved.spec, saved.engine)(saved.options)
        launch = Launch(
            saved.id,
            saved.uid,
            saved.spec,
            backend,
            saved.created,
            saved.options,
            saved.constraints,
            saved.idle_timeout,
        )
        return cls(
            launch,
            saved.replica_count,
            saved.footprint,
            saved.info,
            saved.is_asleep,
            is_inherited=True,
            may_have_strays=not saved.is_asleep,
        )

    @classmethod
    def from_request(cls, request: LaunchRequest, spec: ModelSpec) -> Self:
        """Refuses at once whatever can be refused without the model's files."""
        options = request.engine_options
        if request.context_length is not None:
            options["context_length"] = request.context_length
        backend = choose_backend(spec, request.model_engine)(options)
        check_remote_code(backend)
        uid = request.model_uid or spec.name[:200]
        if not is_valid_uid(uid):
            uid = "-".join(re.findall(r"\w+", uid, re.ASCII)) or "model"
        constraints = _constraints(request, backend)
        created = int(time.time())
        launch = Launch(
            uuid4().hex, uid, spec, backend, created, options, constraints, request.idle_timeout
        )
        return cls(launch, request.replica)


class _Saved(BaseModel):
    """A row of the store. A change that old rows would not pass needs a migration."""

    id: str
    uid: str
    created: int
    spec: ModelSpec
    engine: str
    options: dict[str, Any]
    constraints: Constraints
    idle_timeout: float | None
    replica_count: int
    footprint: Footprint | None
    info: ModelInfo | None
    is_asleep: bool


def _constraints(request: LaunchRequest, backend: Backend) -> Constraints:
    """One meaning from `n_gpu`, `gpu_idx` and the engine's `device`, which must agree."""
    n_gpu = None if request.n_gpu == "auto" else int(request.n_gpu)
    gpu_idx = tuple(dict.fromkeys(request.gpu_idx))
    if backend.device is not None:
        kind, _, index = backend.device.partition(":")
        named = (int(index),) if index else gpu_idx
        if (n_gpu or gpu_idx) if kind == "cpu" else (n_gpu == 0 or gpu_idx not in ((), named)):
            raise InvalidRequestError(
                f"device: {backend.device} contradicts n_gpu or gpu_idx. Give only one of them.",
                param="device",
            )
        gpu_idx = named
        if n_gpu is None and not gpu_idx:
            n_gpu = int(kind != "cpu")

    if n_gpu is None and gpu_idx:  # as in Xinference, the replicas share the list between them
        n_gpu = max(len(gpu_idx) // request.replica, 1)
    if gpu_idx and not 0 < (n_gpu or 0) <= len(gpu_idx):
        raise InvalidRequestError(
            f"n_gpu: should be from 1 to {len(gpu_idx)}, the length of gpu_idx, got {n_gpu}.",
            param="n_gpu",
        )
    if n_gpu is not None and n_gpu > backend.max_gpus:
        param = "gpu_idx" if request.n_gpu == "auto" else "n_gpu"
        raise InvalidRequestError(
            f"{param}: this gives each replica {n_gpu} GPUs, and the {backend.name} engine uses "
            f"at most {backend.max_gpus}. To use more GPUs, ask for more replicas.",
            param=param,
        )
    return Constraints(n_gpu, gpu_idx, request.worker_ip)
