"""Compares what should run with what does. Pure, so it is tested without a cluster."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from xinf.cluster.placement import Need, Room, Spot
from xinf.cluster.state import Launch, ReplicaStatus, WorkerReport
from xinf.errors import XinfError
from xinf.model.memory import Footprint

# The order in which replicas are kept when there are too many. Other stages are on their way out.
_KEPT_FIRST = {"ready": 0, "loading": 1, "downloading": 2, "pending": 3}


@dataclass(frozen=True, slots=True)
class Wanted:
    """A launch as it stands at this moment."""

    launch: Launch
    footprint: Footprint
    replicas: int  # none while it sleeps
    all_or_nothing: bool = False
    may_start: bool = True  # not while it backs off, or its replicas may yet be reported
    avoid: str | None = None  # the worker where it last crashed
    last_used: float | None = None  # `None` if it is never evicted
    is_protected: bool = False  # from eviction, for now


@dataclass(frozen=True, slots=True)
class Stop:
    worker: str
    replica_id: str
    is_graceful: bool  # its requests finish first


@dataclass(frozen=True, slots=True)
class Decision:
    """What to do for a launch that is short of replicas."""

    now: Sequence[Spot] = ()
    later: Sequence[Spot] = ()  # once other replicas have left
    victims: Sequence[Wanted] = ()  # which must be evicted for that
    refusal: XinfError | None = None  # why some have no place at all

    @property
    def evictions(self) -> Sequence[Wanted]:
        """The victims, once all of them may go."""
        return () if any(victim.is_protected for victim in self.victims) else self.victims


@dataclass(frozen=True, slots=True)
class Plan:
    stops: list[Stop] = field(default_factory=list)
    decisions: dict[str, Decision] = field(default_factory=dict)  # by launch id


def reconcile(
    wanted: Sequence[Wanted], reports: Collection[WorkerReport], troubles: Mapping[str, str] = {}
) -> Plan:
    """The next step towards `wanted`. Where memory is short, earlier launches come first."""
    plan = Plan()
    counts = {each.launch.id: each.replicas for each in wanted}
    staying: defaultdict[str, list[tuple[WorkerReport, ReplicaStatus]]] = defaultdict(list)
    leaving: list[Spot] = []
    for report in reports:
        for replica in report.replicas:
            if replica.launch_id in counts and replica.stage in _KEPT_FIRST:
                staying[replica.launch_id].append((report, replica))
                continue
            leaving.append(Spot.held_by(report.address, replica))
            if replica.stage == "failed" or replica.launch_id not in counts:
                plan.stops.append(Stop(report.address, replica.id, is_graceful=False))

    held: dict[str, list[Spot]] = {}
    for launch_id, count in counts.items():
        replicas = staying[launch_id]
        if len(replicas) > count:
            replicas = _best_first(replicas)
            for report, replica in replicas[count:]:
                plan.stops.append(Stop(report.address, replica.id, is_graceful=True))
                leaving.append(Spot.held_by(report.address, replica))
        held[launch_id] = [Spot.held_by(r.address, replica) for r, replica in replicas[:count]]

    if short := [w for w in wanted if w.may_start and len(held[w.launch.id]) < w.replicas]:
        placer = _Placer(Room(reports, troubles), wanted, held, leaving)
        for each in short:
            if each.launch.id in held:  # or it has just been evicted
                plan.decisions[each.launch.id] = placer.decide(each)

    # In this same plan, or a victim's next request would wake it before it had gone.
    for decision in plan.decisions.values():
        for victim in decision.evictions:
            for report, replica in staying[victim.launch.id]:
                plan.stops.append(Stop(report.address, replica.id, is_graceful=True))
    return plan


def _best_first(
    replicas: list[tuple[WorkerReport, ReplicaStatus]],
) -> list[tuple[WorkerReport, ReplicaStatus]]:
    """The furthest along, and among those one from each host before a second from any."""
    seen: defaultdict[str, int] = defaultdict(int)
    ranks = {}
    for report, replica in sorted(replicas, key=lambda pair: _KEPT_FIRST[pair[1].stage]):
        seen[report.host] += 1
        ranks[replica.id] = _KEPT_FIRST[replica.stage], seen[report.host]
    return sorted(replicas, key=lambda pair: ranks[pair[1].id])


class _Placer:
    """Shares one `Room` among the launches, and finds those who can give way."""

    def __init__(
        self, room: Room, wanted: Sequence[Wanted], held: dict[str, list[Spot]], leaving: list[Spot]
    ) -> None:
        self._room = room
        self._held = held
        self._leaving = leaving
        self._evictable = sorted(
            (each for each in wanted if each.last_used is not None and held[each.launch.id]),
            key=lambda each: (each.is_protected, each.last_used),
        )

    def decide(self, wanted: Wanted) -> Decision:
        launch, held = wanted.launch, self._held[wanted.launch.id]
        missing = wanted.replicas - len(held)
        need = Need(wanted.footprint, launch.constraints, tuple(held), wanted.avoid)
        now = self._room.place(need, missing)
        if held:  # it must not give way to itself, nor to those who come after it
            self._evictable = [each for each in self._evictable if each is not wanted]
        if len(now) == missing:
            return Decision(now)

        rest = Need(wanted.footprint, launch.constraints, (*held, *now), wanted.avoid)
        if found := self._make_room(rest, missing - len(now) if wanted.all_or_nothing else 1):
            return self._reserve(Decision(now, *found))
        if wanted.all_or_nothing:
            self._room.release(now)
            now = []
        return Decision(now, refusal=self._room.refusal(launch.uid, need, missing - len(now)))

    def _make_room(self, need: Need, count: int) -> tuple[list[Spot], list[Wanted]] | None:
        """Where `count` replicas will fit, and the least recently used models that must go."""
        future = self._room.copy()
        future.release(self._leaving)
        candidates, gone = iter(self._evictable), []
        while not future.fits(need, count):
            if (victim := next(candidates, None)) is None:
                return None
            future.release(self._held[victim.launch.id])
            gone.append(victim)
        victims = []
        for victim in reversed(gone):  # some were on other devices, or too small to matter
            future.take(self._held[victim.launch.id])
            if not future.fits(need, count):
                future.release(self._held[victim.launch.id])
                victims.append(victim)
        return future.place(need, count), victims

    def _reserve(self, decision: Decision) -> Decision:
        """Keep later launches from counting on the same room, or on the same victims."""
        self._room.take(decision.later)
        for victim in decision.victims:
            self._evictable.remove(victim)
            self._leaving += self._held.pop(victim.launch.id)
        return decision
