"""Compares what should run with what does. Pure, so it is tested without a cluster."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from xinf.cluster.groups import ALIVE, Group, groups_in
from xinf.cluster.placement import Need, Room, Spot
from xinf.cluster.state import Launch, WorkerReport
from xinf.errors import XinfError
from xinf.model.memory import Footprint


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
    may_have_strays: bool = False  # parts on workers that have not reported yet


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
    by_id = {each.launch.id: each for each in wanted}
    staying: defaultdict[str, list[Group]] = defaultdict(list)
    leaving: list[Spot] = []
    for group in groups_in(reports):
        owner = by_id.get(group.assignment.launch.id)
        if owner and group.stage in ALIVE:
            staying[owner.launch.id].append(group)
        elif not (owner and owner.may_have_strays and group.stage == "incomplete"):
            leaving.append(Spot.held_by(group))
            if not (owner and group.stage == "draining"):
                plan.stops.extend(_abrupt_stops(group))

    held: dict[str, list[Spot]] = {}
    for launch_id, each in by_id.items():
        groups = staying[launch_id]
        if len(groups) > each.replicas:
            groups = _best_first(groups, each.replicas, {r.address: r.host for r in reports})
            plan.stops.extend(map(_graceful_stop, groups[each.replicas :]))
            leaving += map(Spot.held_by, groups[each.replicas :])
        held[launch_id] = list(map(Spot.held_by, groups[: each.replicas]))

    if short := [w for w in wanted if w.may_start and len(held[w.launch.id]) < w.replicas]:
        placer = _Placer(Room(reports, troubles), wanted, held, leaving)
        for each in short:
            if each.launch.id in held:  # or it has just been evicted
                plan.decisions[each.launch.id] = placer.decide(each)

    # In this same plan, or a victim's next request would wake it before it had gone.
    for decision in plan.decisions.values():
        for victim in decision.evictions:
            plan.stops.extend(map(_graceful_stop, staying[victim.launch.id]))
    return plan


def _abrupt_stops(group: Group) -> list[Stop]:
    return [Stop(part.worker, part.status.id, is_graceful=False) for part in group.parts]


def _graceful_stop(group: Group) -> Stop:
    """The head's requests need the other parts. Once it has gone, they are an incomplete group."""
    return Stop(group.head.worker, group.head.status.id, is_graceful=True)


def _best_first(groups: list[Group], count: int, hosts: Mapping[str, str]) -> list[Group]:
    """One for each pin that is wanted, the furthest along, and one from each host before more."""
    seen: defaultdict[str, int] = defaultdict(int)
    vacant = set(range(count))
    ranks = {}
    for group in sorted(groups, key=lambda group: ALIVE.index(group.stage)):
        host, pin = hosts[group.head.worker], group.assignment.pin
        seen[host] += 1
        claim = 1 if pin is None else 0 if pin in vacant else 2
        vacant -= {pin}
        ranks[group.id] = claim, ALIVE.index(group.stage), seen[host]
    return sorted(groups, key=lambda group: ranks[group.id])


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
        pins = tuple(pin.constraints for pin in launch.pins[: wanted.replicas])
        need = Need(wanted.footprint, launch.constraints, tuple(held), wanted.avoid, launch, pins)
        now = self._room.place(need, missing)
        if held:  # it must not give way to itself, nor to those who come after it
            self._evictable = [each for each in self._evictable if each is not wanted]
        if len(now) == missing:
            return Decision(now)

        rest = replace(need, siblings=(*held, *now))
        if found := self._make_room(rest, missing - len(now) if wanted.all_or_nothing else 1):
            return self._reserve(Decision(now, *found))
        if wanted.all_or_nothing:
            self._room.release(now)
            now, rest = [], need
        return Decision(now, refusal=self._room.refusal(launch.uid, rest, missing - len(now)))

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
