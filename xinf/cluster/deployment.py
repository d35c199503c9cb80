"""All that the supervisor knows of one launch, and which part of that is kept on disk."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from xinf.cluster.fleet import Placed
from xinf.cluster.reconcile import Wanted
from xinf.cluster.restarts import DELAYS, Restarts
from xinf.cluster.roster import or_its_host
from xinf.cluster.state import Choice, Constraints, Launch, Pin
from xinf.errors import XinfError
from xinf.model.backends import find_backend
from xinf.model.info import ModelInfo
from xinf.model.memory import Footprint
from xinf.model.spec import ModelSpec
from xinf.protocol.management import ModelState

_GRACE = 1.0  # seconds, in which the requests that woke a model reach it


@dataclass(slots=True, eq=False)
class Deployment:
    launch: Launch
    replica_count: int
    footprint: Footprint | None = None  # once its files are surveyed and its engine chosen
    info: ModelInfo | None = None  # once all of its replicas have been ready
    is_asleep: bool = False
    request: dict[str, Any] | None = None  # the launch's body, to compare a stack's entry with
    adapter_marks: dict[str, str] = field(default_factory=dict)  # of their files when last read

    # The rest starts afresh with each supervisor.
    is_inherited: bool = False  # from an earlier supervisor
    may_have_strays: bool = False  # replicas on workers that have not reported to this one yet
    was_placed: bool = False
    suspect: str | None = None  # a worker that failed to survey it
    replicas: list[Placed] = field(default_factory=list)  # every part of each
    ready: list[Placed] = field(default_factory=list)  # only the parts that take requests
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
    def has_other_files(self) -> bool:
        """Whether its files had changed when its first replica was loaded again."""
        loaded = self.ready[0].status.info if self.ready else None
        return bool(self.info and loaded and loaded.fingerprint != self.info.fingerprint)

    @property
    def replica_footprint(self) -> Footprint:
        """Of its next replica. A prompt that fitted once must fit every later replica."""
        assert self.footprint is not None
        return self.footprint.holding(self.info.context_length) if self.info else self.footprint

    def located(self, workers: Collection[str]) -> Launch:
        """With where it may go, given the addresses of the workers that are live or expected."""
        is_tied = any(place.worker_ip for place in self.launch.places)
        if not (is_tied and (self.was_placed or self.is_inherited)):
            return self.launch
        return self.launch.with_places(lambda place: or_its_host(place, workers))

    def wanted(
        self, now: float, min_residence: float, workers: Collection[str], is_fleet_complete: bool
    ) -> Wanted:
        crash = self.restarts.last
        can_sleep = self.launch.idle_timeout is not None and self.info is not None
        may_have_strays = self.may_have_strays and not is_fleet_complete
        return Wanted(
            self.located(workers),
            self.replica_footprint,
            replicas=0 if self.is_asleep else self.replica_count,
            all_or_nothing=self.info is None,
            may_start=self.restarts.allow_start(now) and not may_have_strays,
            avoid=crash.worker if crash else self.suspect,
            last_used=(now if self.open_requests else self.last_used) if can_sleep else None,
            is_protected=not self.ready or now < self.last_loading + max(min_residence, _GRACE),
            may_have_strays=may_have_strays,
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
            engine=launch.backend.name if launch.choice else launch.engine,
            engine_reason=launch.choice.reason if launch.choice else "",
            options=dict(launch.options),
            envs=dict(launch.envs),
            constraints=launch.constraints,
            pins=launch.pins,
            idle_timeout=launch.idle_timeout,
            request_limits=launch.request_limits,
            replica_count=self.replica_count,
            footprint=self.footprint,
            info=self.info,
            is_asleep=self.is_asleep,
            request=self.request,
            adapter_marks=self.adapter_marks,
        ).model_dump_json()

    @classmethod
    def from_json(cls, document: str) -> Self:
        saved = _Saved.model_validate_json(document)
        choice = None
        if saved.engine is not None and saved.spec.kind is not None:
            backend = find_backend(saved.engine, saved.spec.kind)(saved.options)
            choice = Choice(backend, saved.engine_reason) if saved.footprint else None
        launch = Launch(
            saved.id,
            saved.uid,
            saved.spec,
            saved.created,
            saved.engine,
            saved.options,
            choice,
            saved.envs,
            saved.constraints,
            saved.pins,
            saved.idle_timeout,
            saved.request_limits,
        )
        return cls(
            launch,
            saved.replica_count,
            saved.footprint,
            saved.info,
            saved.is_asleep,
            saved.request,
            saved.adapter_marks,
            is_inherited=True,
            may_have_strays=not saved.is_asleep,
        )


class _Saved(BaseModel):
    """A row of the store. A change that old rows would not pass needs a migration."""

    id: str
    uid: str
    created: int
    spec: ModelSpec
    engine: str | None  # the one that was chosen, or until then the one that was asked for
    engine_reason: str = ""
    options: dict[str, Any]
    envs: dict[str, str] = {}
    constraints: Constraints
    pins: tuple[Pin, ...] = ()
    idle_timeout: float | None
    request_limits: int | None = None
    replica_count: int
    footprint: Footprint | None
    info: ModelInfo | None
    is_asleep: bool
    request: dict[str, Any] | None = None
    adapter_marks: dict[str, str] = {}
