"""The nouns that the supervisor and the workers exchange."""

from dataclasses import dataclass

from xinf.errors import XinfError
from xinf.model.backends import Backend
from xinf.model.llm.model import ModelInfo
from xinf.model.spec import ModelSpec
from xinf.protocol.management import Stage


@dataclass(frozen=True, slots=True)
class Launch:
    """A model that should be running."""

    id: str  # never used twice, unlike the uid
    uid: str
    spec: ModelSpec
    backend: Backend
    created: int


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    """What a worker knows of one attempt to run a launch."""

    id: str  # also the actor's name, so an old reference never reaches a newer process
    launch_id: str
    stage: Stage = "pending"
    bytes_done: int = 0
    bytes_total: int = 0
    address: str = ""  # once it is ready
    info: ModelInfo | None = None  # once it is ready
    error: XinfError | None = None  # once it has failed


@dataclass(frozen=True, slots=True)
class WorkerReport:
    """Everything on one worker. Reports are whole, so a lost one costs nothing."""

    address: str
    version: int  # a report that was overtaken on its way has a lower one
    replicas: tuple[ReplicaStatus, ...] = ()
