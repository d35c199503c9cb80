"""The nouns that the supervisor and the workers exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from xinf.errors import XinfError
from xinf.model.backends import Backend, Installation
from xinf.model.blocks import Shard
from xinf.model.info import ModelInfo
from xinf.model.memory import Node
from xinf.model.spec import ModelSpec
from xinf.protocol.management import Stage


@dataclass(frozen=True, slots=True)
class Constraints:
    """Where a launch's replicas may go."""

    n_gpu: int | None = None  # on each of its workers. `None` takes one if the cluster has any
    gpu_idx: tuple[int, ...] = ()  # the only GPUs that it may use, on any worker
    worker_ip: str | None = None  # a worker's host, or its whole address
    n_worker: int = 1  # that each replica spans
    is_sharded: bool = False  # whether those divide its layers, as stages of one engine

    @property
    def span_param(self) -> str:
        return "shards" if self.is_sharded else "n_worker"


@dataclass(frozen=True, slots=True)
class Pin:
    """A place for one replica alone: an entry of `replica_config`."""

    label: str
    constraints: Constraints


@dataclass(frozen=True, slots=True)
class Choice:
    backend: Backend
    reason: str


@dataclass(frozen=True, slots=True)
class Launch:
    """A model that should be running."""

    id: str  # never used twice, unlike the uid
    uid: str
    spec: ModelSpec
    created: int
    engine: str | None = None  # the one that it asked for
    options: Mapping[str, Any] = field(default_factory=dict)  # what the backend is built from
    choice: Choice | None = None  # made once, when its files have been surveyed
    envs: Mapping[str, str] = field(default_factory=dict)  # for its processes
    constraints: Constraints = Constraints()
    pins: tuple[Pin, ...] = ()  # in place of the constraints, for its first replicas
    idle_timeout: float | None = None  # `None` keeps it in memory
    request_limits: int | None = None  # the most open requests for each replica

    @property
    def backend(self) -> Backend:
        assert self.choice is not None, "only a launch whose engine is chosen is placed"
        return self.choice.backend

    @property
    def adapters(self) -> Mapping[str, str]:
        """The path of each LoRA adapter, by its name."""
        paths: Mapping[str, str] = self.options.get("adapters", {})
        return paths

    @property
    def places(self) -> list[Constraints]:
        """Each of which must suit its engine."""
        return list(dict.fromkeys(pin.constraints for pin in self.pins)) or [self.constraints]

    def with_places(self, change: Callable[[Constraints], Constraints]) -> Self:
        pins = tuple(replace(pin, constraints=change(pin.constraints)) for pin in self.pins)
        return replace(self, constraints=change(self.constraints), pins=pins)


@dataclass(frozen=True, slots=True)
class Device:
    """Memory that replicas can be placed in, as its worker last measured it."""

    kind: Literal["cpu", "cuda", "mps"]
    index: int
    name: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True, slots=True)
class Assignment:
    """The supervisor's order to run one replica, or one part of it."""

    replica_id: str  # also the actor's name, so an old reference never reaches a newer process
    launch: Launch
    gpus: tuple[int, ...]  # the indices of its devices; none means the CPU
    reserved_bytes: int  # over all of its devices, with the KV cache
    kv_bytes: int
    pin: int | None = None  # an index into the launch's pins
    group_id: str | None = None  # in a replica that spans workers, the id of its first part
    node: Node | None = None  # which part this is
    shard: Shard | None = None
    next_stage: tuple[str, str] | None = None  # its worker and its id

    @property
    def rank(self) -> int:
        return self.node.rank if self.node else 0


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    """What a worker knows of one attempt to run an assignment."""

    assignment: Assignment
    stage: Stage = "pending"
    bytes_done: int = 0
    bytes_total: int = 0
    used_bytes: int = 0  # measured, on the devices that it was assigned
    pid: int | None = None  # once it has a process
    address: str = ""  # once it is ready
    info: ModelInfo | None = None  # once it is ready
    error: XinfError | None = None  # once it has failed
    adapter_marks: Mapping[str, str] = field(default_factory=dict)  # of those that it started with

    @property
    def id(self) -> str:
        return self.assignment.replica_id

    @property
    def launch_id(self) -> str:
        return self.assignment.launch.id


@dataclass(frozen=True, slots=True)
class WorkerReport:
    """Everything on one worker. Reports are whole, so a lost one costs nothing."""

    address: str
    incarnation: str  # random for each worker process
    version: int  # within an incarnation, a report that was overtaken has a lower one
    host: str  # the same for workers that share a machine, and so its memory
    devices: tuple[Device, ...] = ()
    replicas: tuple[ReplicaStatus, ...] = ()
    is_leaving: bool = False  # it is draining, takes no more replicas, and then exits
    engines: Mapping[str, Installation] = field(default_factory=dict)  # by name
