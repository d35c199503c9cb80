"""Finds memory for replicas. Pure, so it is tested without a cluster.

A device has room for what was measured free, less what replicas were promised and have not yet
taken. Workers on one host share its devices, and so those promises.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from xinf.cluster.groups import Group
from xinf.cluster.roster import Roster, abridged
from xinf.cluster.state import Constraints, Device, Launch, WorkerReport
from xinf.engine.options import PAGE_SIZE
from xinf.errors import InvalidRequestError, XinfError
from xinf.model.blocks import Shard
from xinf.model.memory import Demand, Footprint
from xinf.model.sharding import divide, spare_tokens

KV_SHARE = 0.25  # of the room that a replica's weights leave; the rest is for later models
NO_MEMORY = "insufficient_memory"

_Pool = tuple[str, int | None]  # a host, and a GPU's index or `None` for main memory


@dataclass(frozen=True, slots=True)
class Need:
    """What each replica of one launch asks for."""

    footprint: Footprint
    constraints: Constraints = field(default_factory=Constraints)
    siblings: tuple["Spot", ...] = ()  # where its other replicas are
    avoid: str | None = None  # a worker to choose last
    launch: Launch | None = None  # whose engine a worker must be able to run
    pins: tuple[Constraints, ...] = ()  # each in place of the constraints, for one replica

    def batches(self, count: int) -> Iterator[tuple[int | None, Self, int]]:
        """The next `count` replicas, as a pin or none, what that asks for, and how many."""
        held = {sibling.pin for sibling in self.siblings}
        vacant = [pin for pin in range(len(self.pins)) if pin not in held][:count]
        for pin in vacant:
            yield pin, replace(self, constraints=self.pins[pin], pins=()), 1
        if count > len(vacant):
            yield None, self, count - len(vacant)


@dataclass(frozen=True, slots=True)
class Spot:
    """Memory for one replica."""

    worker: str
    gpus: tuple[int, ...]
    reserved_bytes: int
    kv_bytes: int = 0
    pin: int | None = None
    followers: tuple["Spot", ...] = ()  # its other parts, if it spans workers
    shard: Shard | None = None

    @property
    def parts(self) -> tuple["Spot", ...]:
        """By rank."""
        return self, *self.followers

    @classmethod
    def held_by(cls, group: Group) -> Self:
        """What comes free when the replica ends."""
        head, *followers = (
            cls(
                part.worker,
                part.status.assignment.gpus,
                max(part.status.assignment.reserved_bytes, part.status.used_bytes),
                pin=group.assignment.pin,
            )
            for part in group.parts
        )
        return replace(head, followers=tuple(followers)) if followers else head


class Room:
    """The memory that a cluster has left. `place` takes from it, and `release` gives back."""

    def __init__(self, reports: Iterable[WorkerReport], troubles: Mapping[str, str] = {}) -> None:
        self._roster = Roster(reports, troubles)
        self._workers = self._roster.reports
        self._promised: defaultdict[_Pool, int] = defaultdict(int)
        self._neighbours: defaultdict[str, list[str]] = defaultdict(list)  # by host
        self._unified = {  # the hosts whose GPU uses main memory
            report.host
            for report in self._workers.values()
            if any(device.kind == "mps" for device in report.devices)
        }
        for address, report in self._workers.items():
            self._neighbours[report.host].append(address)
            for replica in report.replicas:
                untaken = max(replica.assignment.reserved_bytes - replica.used_bytes, 0)
                self._promise(address, replica.assignment.gpus, untaken)
        # Each worker's roomiest device, so that a search can skip nearly all of the workers.
        self._best_cpu: dict[str, int] = {}
        self._best_gpu: dict[str, int] = {}
        self._unranked = set(self._workers)
        self._unfit: dict[tuple[str, Constraints], dict[str, str]] = {}  # by launch id

    def available(self, worker: str, device: Device) -> int:
        return device.free_bytes - self._promised.get(self._pool_of(worker, device), 0)

    def place(self, need: Need, count: int) -> list[Spot]:
        """Take room for `count` replicas, or for as many as fit."""
        spots = self._place(need, count, KV_SHARE)
        if 0 < len(spots) < count:  # perhaps the first ones' KV caches took the others' room
            self.release(spots)
            spots = self._place(need, count, kv_share=0)
        return spots

    def fits(self, need: Need, count: int) -> bool:
        spots = self._place(need, count, kv_share=0)
        self.release(spots)
        return len(spots) == count

    def take(self, spots: Iterable[Spot], sign: int = 1) -> None:
        for spot in (part for whole in spots for part in whole.parts):
            self._promise(spot.worker, spot.gpus, sign * spot.reserved_bytes)
            self._unranked.update(self._neighbours[self._workers[spot.worker].host])

    def release(self, spots: Iterable[Spot]) -> None:
        self.take(spots, sign=-1)

    def copy(self) -> Self:
        room = copy(self)
        room._promised, room._unranked = self._promised.copy(), self._unranked.copy()
        room._best_cpu, room._best_gpu = self._best_cpu.copy(), self._best_gpu.copy()
        return room

    def refusal(self, uid: str, need: Need, missing: int) -> XinfError:
        """Why `missing` more replicas do not fit, with the numbers."""
        fitting = self._place(need, missing, kv_share=0)
        self.release(fitting)
        _, need, _ = next(replace(need, siblings=(*need.siblings, *fitting)).batches(1))
        if error := self._roster.why_none(need.constraints, self._unfit_for(need)):
            return error
        usable = self._usable(need)
        count, span = self._roster.gpu_count(need.constraints), need.constraints.n_worker
        demand = _demand(need, count)
        devices = [(a, d) for a in usable for d in self._roster.devices(a, need.constraints, count)]
        offers = [
            f"{device.kind}:{device.index} of {address} has "
            f"{_size(max(self.available(address, device), 0))} of {_size(device.total_bytes)} left"
            for address, device in sorted(devices, key=lambda pair: -self.available(*pair))
        ]
        only = f", only for {len(fitting)}" if fitting else ""
        spread = f" over {count} GPUs" if count > 1 else ""
        if span > 1:
            spread += f" {'in whole layers over' if demand.blocks else 'on each of'} {span} workers"
        return InvalidRequestError(
            f"There is not enough memory for {missing} more replica{'s' * (missing > 1)} of "
            f"{uid!r}{only}. Each needs {_size(demand.fixed_bytes + demand.min_kv_bytes)}{spread}: "
            f"{_size(demand.fixed_bytes)} for its weights and process, and at least "
            f"{_size(demand.min_kv_bytes)} of KV cache. But {abridged(offers, '; ')}. Terminate a "
            "model, add a worker, or ask for a shorter context_length or fewer replicas.",
            code=NO_MEMORY,
        )

    def _place(self, need: Need, count: int, kv_share: float) -> list[Spot]:
        """Each replica goes to the host with the fewest of its siblings, then to the roomiest."""
        crowding = _Crowding(self._workers, need.avoid)
        for sibling in need.siblings:
            crowding.add(sibling)
        spots: list[Spot] = []
        for pin, each, how_many in need.batches(count):
            workers, gpu_count = self._usable(each), self._roster.gpu_count(each.constraints)
            circles = self._roster.circles(workers) if each.constraints.n_worker > 1 else [workers]
            for _ in range(how_many):
                take = self._take_stages if each.constraints.is_sharded else self._take_one
                found = (take(c, each, gpu_count, kv_share, crowding) for c in circles)
                if (spot := next(filter(None, found), None)) is None:
                    break
                crowding.add(spot)
                spots.append(spot if pin is None else replace(spot, pin=pin))
        return spots

    def _take_one(
        self, workers: list[str], need: Need, gpu_count: int, kv_share: float, crowding: "_Crowding"
    ) -> Spot | None:
        """Room for all the parts of one replica, each on a worker of its own."""
        best = self._best_gpu if gpu_count else self._best_cpu
        demand = _demand(need, gpu_count)
        least = (demand.fixed_bytes + demand.min_kv_bytes) // max(gpu_count, 1)
        while self._unranked:
            self._rank(self._unranked.pop())
        workers.sort(key=best.__getitem__, reverse=True)
        parts: list[Spot] = []
        for address in crowding.ordered(workers):
            if best[address] >= least and (
                spot := self._spot_on(address, need, gpu_count, kv_share, crowding)
            ):
                self.take([spot])  # at once, as the next worker may share its host
                parts.append(spot)
                if len(parts) == need.constraints.n_worker:
                    return spot if len(parts) == 1 else self._join(parts, demand)
        self.release(parts)
        return None

    def _join(self, parts: list[Spot], demand: Demand) -> Spot:
        """Every part holds its share of every token, so the least KV cache is what all can use."""
        self.release(parts)
        kv_bytes = min(part.kv_bytes for part in parts)
        head, *followers = (
            Spot(part.worker, part.gpus, demand.fixed_bytes + kv_bytes, kv_bytes) for part in parts
        )
        spot = replace(head, followers=tuple(followers))
        self.take([spot])
        return spot

    def _take_stages(
        self, workers: list[str], need: Need, gpu_count: int, kv_share: float, crowding: "_Crowding"
    ) -> Spot | None:
        """Room for one replica whose layers are divided among the roomiest workers."""
        if need.avoid in workers:
            others = [worker for worker in workers if worker != need.avoid]
            if spot := self._take_stages(others, need, gpu_count, kv_share, crowding):
                return spot
        demand, count = _demand(need, gpu_count), need.constraints.n_worker
        blocks, per_token = demand.blocks, max(demand.kv_bytes_per_token, 1)
        assert blocks is not None
        homes = self._roomiest(workers, need, gpu_count)
        rooms = [room for *_, room in homes]
        if len(homes) < count or not (
            stages := divide(blocks, rooms, demand.min_kv_bytes // per_token)
        ):
            return None
        spare = spare_tokens(blocks, rooms, stages) * per_token
        tokens = _kv_bytes(demand, spare, kv_share) // per_token // PAGE_SIZE * PAGE_SIZE
        parts = []
        for index, ((worker, device, _room), own) in enumerate(zip(homes, stages, strict=True)):
            kv_bytes = blocks.kv_bytes(*own, tokens)
            size = blocks.overhead_bytes + blocks.weight_bytes(*own) + kv_bytes
            gpus = (device.index,) if gpu_count else ()
            parts.append(
                Spot(worker, gpus, size, kv_bytes, shard=Shard(index, count, *own, tokens))
            )
        spot = replace(parts[0], followers=tuple(parts[1:]))
        self.take([spot])
        return spot

    def _roomiest(
        self, workers: list[str], need: Need, gpu_count: int
    ) -> list[tuple[str, Device, int]]:
        """A worker, a device and its room for each stage. Stages on one device share it evenly."""
        offers = [
            (w, d) for w in workers for d in self._roster.devices(w, need.constraints, gpu_count)
        ]
        chosen: list[tuple[str, Device]] = []
        tenants: Counter[_Pool] = Counter()

        def room(offer: tuple[str, Device], newcomers: int) -> int:
            return self.available(*offer) // (tenants[self._pool_of(*offer)] + newcomers)

        while offers and len(chosen) < need.constraints.n_worker:
            chosen.append(best := max(offers, key=lambda offer: room(offer, 1)))
            tenants[self._pool_of(*best)] += 1
            offers = [offer for offer in offers if offer[0] != best[0]]
        # Workers measure a device at different moments. The last one chosen saw the least.
        rooms = {self._pool_of(*home): room(home, 0) for home in chosen}
        return [(*home, rooms[self._pool_of(*home)]) for home in chosen]

    def _pool_of(self, worker: str, device: Device) -> _Pool:
        return self._workers[worker].host, device.index if device.kind == "cuda" else None

    def _usable(self, need: Need) -> list[str]:
        unfit = self._unfit_for(need)
        return [each for each in self._roster.workers(need.constraints) if each not in unfit]

    def _unfit_for(self, need: Need) -> dict[str, str]:
        if (launch := need.launch) is None:
            return {}
        if (key := (launch.id, need.constraints)) not in self._unfit:
            backend = type(launch.backend)
            self._unfit[key] = self._roster.unfit(backend, launch.spec, need.constraints)
        return self._unfit[key]

    def _spot_on(
        self, worker: str, need: Need, gpu_count: int, kv_share: float, crowding: "_Crowding"
    ) -> Spot | None:
        demand = _demand(need, gpu_count)
        parts = max(gpu_count, 1)  # which share the replica equally
        choices = sorted(
            (crowding.on_gpu[worker, device.index], -room, device.index)
            for device in self._roster.devices(worker, need.constraints, gpu_count)
            if (room := parts * self.available(worker, device))
            >= demand.fixed_bytes + demand.min_kv_bytes
        )[:parts]
        if len(choices) < parts:
            return None
        spare = min(-negated for _, negated, _ in choices) - demand.fixed_bytes
        kv_bytes = _kv_bytes(demand, spare, kv_share)
        gpus = tuple(sorted(index for *_, index in choices)) if gpu_count else ()
        return Spot(worker, gpus, demand.fixed_bytes + kv_bytes, kv_bytes)

    def _promise(self, worker: str, gpus: tuple[int, ...], size: int) -> None:
        host = self._workers[worker].host
        if not gpus or host in self._unified:
            self._promised[host, None] += size
        else:
            for index in gpus:
                self._promised[host, index] += int(size / len(gpus))

    def _rank(self, worker: str) -> None:
        self._best_cpu[worker] = self._best_gpu[worker] = -1
        for device in self._workers[worker].devices:
            best = self._best_cpu if device.kind == "cpu" else self._best_gpu
            best[worker] = max(best[worker], self.available(worker, device))


class _Crowding:
    """How many replicas of one launch each host, worker and GPU has."""

    def __init__(self, workers: Mapping[str, WorkerReport], avoid: str | None) -> None:
        self._workers = workers
        self._avoid = avoid
        self._on_host: dict[str, int] = {}
        self._on_worker: dict[str, int] = {}
        self.on_gpu: Counter[tuple[str, int]] = Counter()

    def add(self, spot: Spot) -> None:
        for part in spot.parts:
            host = self._workers[part.worker].host
            self._on_host[host] = self._on_host.get(host, 0) + 1
            self._on_worker[part.worker] = self._on_worker.get(part.worker, 0) + 1
            self.on_gpu.update((part.worker, index) for index in part.gpus)

    def ordered(self, workers: list[str]) -> Iterable[str]:
        """The least crowded first, and otherwise as given. Lazy, as the first often fits."""
        crowded: list[tuple[int, int, int, str]] = []
        for address in workers:
            if on_host := self._on_host.get(self._workers[address].host):
                crowded.append((on_host, self._on_worker.get(address, 0), len(crowded), address))
            elif address != self._avoid:
                yield address
        yield from (address for *_, address in sorted(crowded) if address != self._avoid)
        if self._avoid in workers:
            yield self._avoid


def _demand(need: Need, gpu_count: int) -> Demand:
    """On each worker, or for stages on all of them together."""
    demand = need.footprint.accelerator if gpu_count else need.footprint.cpu
    span = need.constraints.n_worker
    if blocks := demand.blocks:
        weights = blocks.weight_bytes(0, len(blocks.kv_bytes_per_token))
        return replace(demand, fixed_bytes=span * blocks.overhead_bytes + weights)
    return demand if span == 1 else demand.divided(span)


def _kv_bytes(demand: Demand, spare: int, kv_share: float) -> int:
    kv_bytes = max(demand.min_kv_bytes, min(int(kv_share * spare), demand.max_kv_bytes))
    has_room = kv_share and demand.context_kv_bytes <= spare
    return max(kv_bytes, demand.context_kv_bytes) if has_room else kv_bytes


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
