"""Launching models and describing them. The field names are Xinference's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from xinf.protocol.body import Body

Stage = Literal["pending", "downloading", "loading", "ready", "draining", "failed"]
ModelState = Literal["launching", "ready", "degraded", "sleeping", "waking", "recovering", "failed"]
Name = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]
ReplicaCount = Annotated[int, Field(ge=1, le=10_000, strict=True)]
GpuIndex = Annotated[int, Field(ge=0, lt=1000)]

_UID = re.compile(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)*", re.ASCII)
_ROUTE_WORDS = frozenset({"cancel", "logs", "progress", "requests", "scale", "stats"})


class LaunchRequest(Body):
    """The body of `POST /v1/models`. Fields that are not listed here are engine options."""

    model_config = ConfigDict(extra="allow", strict=False)

    model_name: Name  # a catalog name, a hub id or a folder on the server
    model_uid: Annotated[str, Field(max_length=200)] | None = None
    model_type: Literal["LLM"] = "LLM"
    model_engine: Name | None = None
    model_size_in_billions: Any = None  # 7, 0.5, "0.5" or "0_5"
    model_format: Name | None = None
    quantization: Name | None = None
    model_path: Name | None = None  # a folder to use in place of a download
    context_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None

    replica: ReplicaCount = 1
    n_gpu: Any = "auto"  # for each replica; 0 is the CPU
    gpu_idx: Annotated[tuple[GpuIndex, ...], Field(max_length=64)] = ()
    worker_ip: Name | None = None  # a worker's host, or its whole address
    idle_timeout: Annotated[float, Field(gt=0, le=10**9)] | None = None  # in seconds

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n_worker": (1,),
        "request_limits": (),
        "peft_model_config": ({},),
        "enable_thinking": (),
        "envs": ({},),
        "replica_config": ([],),
        "enable_virtual_env": (False,),
        "virtual_env_packages": ([],),
        "virtual_env_find_links": ([],),
    }

    @property
    def engine_options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @field_validator("model_uid")
    @classmethod
    def _check_uid(cls, uid: str) -> str:
        if not is_valid_uid(uid):
            raise ValueError(
                "a uid is words of letters, digits and _.:@+- joined by slashes, and no word "
                f"after a slash may be one of {', '.join(sorted(_ROUTE_WORDS))}"
            )
        return uid

    @field_validator("model_size_in_billions")
    @classmethod
    def _check_size(cls, size: Any) -> Any:
        if not re.fullmatch(r"\d{1,6}([._]\d{1,6})?", str(size), re.ASCII):
            raise ValueError('a size looks like 7, 0.5 or "0_5"')
        return size

    @field_validator("n_gpu")
    @classmethod
    def _check_n_gpu(cls, count: Any) -> Any:
        if not re.fullmatch(r"auto|\d{1,3}", str(count), re.ASCII):
            raise ValueError('input should be "auto" or a number of GPUs, where 0 means the CPU')
        return count

    @field_validator("gpu_idx", mode="before")
    @classmethod
    def _allow_one_index(cls, indices: Any) -> Any:
        return [indices] if type(indices) is int else indices


class ScaleRequest(Body):
    replica: ReplicaCount


class RegistrationRequest(Body):
    """The body of `POST /v1/model_registrations/{type}`."""

    model: str  # the family's JSON, as a string
    persist: bool = True  # if not, it lasts until the supervisor stops

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"worker_ip": ()}


def is_valid_uid(uid: str) -> bool:
    """Whether `uid` can stand in a URL path with no doubt about where it ends."""
    return bool(_UID.fullmatch(uid)) and _ROUTE_WORDS.isdisjoint(uid.split("/")[1:])


class Reply(BaseModel):
    """A JSON object from the server. Unknown fields are dropped, so old clients keep working."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Launched(Reply):
    model_uid: str


class PlannedReplica(Reply):
    worker: str
    gpus: list[int]  # none means the CPU
    reserved_bytes: int  # with the KV cache
    kv_bytes: int


class LaunchPlan(Launched):
    """`POST /v1/models?dry_run=true`."""

    replicas: list[PlannedReplica]
    evicts: list[str]  # the uids that would be put to sleep


class ReplicaDescription(PlannedReplica):
    id: str
    model_uid: str
    stage: Stage
    pid: int | None
    used_bytes: int


class LaunchProgress(Reply):
    """`GET /v1/models/{uid}/progress`. A failure stays readable until its uid is used again."""

    stage: Stage = "pending"
    progress: float = 0.0  # of the whole launch, from 0 to 1
    bytes_done: int = 0
    bytes_total: int = 0  # 0 when there is nothing to download
    error: str | None = None  # the cause, when the stage is "failed"
    replicas: list[ReplicaDescription] = []


class ModelDescription(Reply):
    """An entry of `GET /v1/models`: OpenAI's fields, then Xinference's, then ours."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "xinf"

    model_type: str = "LLM"
    model_name: str
    model_family: str | None = None
    model_ability: list[str]
    model_lang: list[str] = []
    model_engine: str
    model_format: str
    model_size_in_billions: int | str | None = None
    quantization: str
    context_length: int
    replica: int = 1
    address: str
    accelerators: list[str] = []

    device: str
    engine_summary: str  # which runner and kernels are in use
    state: ModelState
    error: str | None  # why it has fewer ready replicas than it should
    restarts: int
    idle_timeout: float | None
    replicas: list[ReplicaDescription]


class ModelList(Reply):
    object: Literal["list"] = "list"
    data: list[ModelDescription]


class DeviceDescription(Reply):
    kind: str
    index: int
    name: str
    total_bytes: int
    free_bytes: int  # as measured
    available_bytes: int  # that, less what replicas were promised and have not yet taken


class WorkerDescription(Reply):
    """An entry of `GET /v1/workers`."""

    address: str
    host: str
    devices: list[DeviceDescription]
    replicas: list[ReplicaDescription]


class AbortResult(Reply):
    msg: Literal["DONE", "NOT_FOUND"]
