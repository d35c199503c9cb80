"""Launching models and describing them. The field names are Xinference's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    computed_field,
    field_validator,
    model_validator,
)

from xinf.protocol.body import Body

ModelType = Literal["LLM", "embedding", "rerank", "audio"]
Stage = Literal["pending", "downloading", "loading", "ready", "draining", "failed"]
ModelState = Literal["launching", "ready", "degraded", "sleeping", "waking", "recovering", "failed"]
Name = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]
ReplicaCount = Annotated[int, Field(ge=1, le=10_000, strict=True)]
GpuIndices = Annotated[tuple[Annotated[int, Field(ge=0, lt=1000)], ...], Field(max_length=64)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,199}$")]
VariableValue = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]

MAX_ADAPTERS = 256  # of one model

_UID = re.compile(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)*", re.ASCII)
_ROUTE_WORDS = frozenset({"adapters", "cancel", "logs", "progress", "requests", "scale", "stats"})
_ROUTE_NAMES = frozenset({"instances"})


def _check_gpu_count(count: Any) -> Any:
    if not re.fullmatch(r"auto|\d{1,3}", str(count), re.ASCII):
        raise ValueError('input should be "auto" or a number of GPUs, where 0 means the CPU')
    return count


class Placement(Body):
    """Where a replica may go."""

    model_config = ConfigDict(strict=False)

    n_gpu: Annotated[Any, AfterValidator(_check_gpu_count)] = "auto"  # on each of its workers
    gpu_idx: GpuIndices = ()
    worker_ip: Name | None = None  # a worker's host, or its whole address

    @model_validator(mode="before")
    @classmethod
    def _read_null_as_cpu(cls, data: Any) -> Any:
        """The one null that Xinference's client does not send for "unset"."""
        if isinstance(data, dict) and data.get("n_gpu", "auto") is None:
            return data | {"n_gpu": 0 if data.get("gpu_idx") in (None, []) else "auto"}
        return data

    @field_validator("gpu_idx", mode="before")
    @classmethod
    def _allow_one_index(cls, indices: Any) -> Any:
        return [indices] if type(indices) is int else indices


class ReplicaConfig(Body):
    replica_uid: Name | None = None  # a label for the replica's descriptions
    devices: Annotated[list[Placement], Field(min_length=1, max_length=1)]


class Lora(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=200)]
    local_path: Name

    @field_validator("lora_name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not is_valid_uid(f"model:{name}"):
            raise ValueError("a name is words of letters, digits and _.:@+- as a uid is")
        return name


class PeftConfig(Body):
    lora_list: list[Lora] = Field(default=[], max_length=MAX_ADAPTERS)

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "image_lora_load_kwargs": ({},),
        "image_lora_fuse_kwargs": ({},),
    }

    @field_validator("lora_list")
    @classmethod
    def _check_names(cls, loras: list[Lora]) -> list[Lora]:
        if len({lora.lora_name for lora in loras}) < len(loras):
            raise ValueError("each adapter needs a lora_name of its own")
        return loras


class LaunchRequest(Placement):
    """The body of `POST /v1/models`. Fields that are not listed here are engine options."""

    model_config = ConfigDict(extra="allow", strict=False)

    model_name: Name  # a catalog name, a hub id or a folder on the server
    model_uid: Annotated[str, Field(max_length=200)] | None = None
    model_type: ModelType | None = None  # without it, the family or the files say
    model_engine: Name | None = None
    model_size_in_billions: Any = None  # 7, 0.5, "0.5" or "0_5"
    model_format: Name | None = None
    quantization: Name | None = None
    model_path: Name | None = None  # a folder or a GGUF file to use in place of a download
    download_hub: Name | None = None
    context_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    enable_thinking: bool | None = None  # for requests that do not say
    peft_model_config: PeftConfig | None = None
    envs: dict[VariableName, VariableValue] = Field(default={}, max_length=64)

    replica: ReplicaCount = 1
    n_worker: Annotated[int, Field(ge=1, le=1000, strict=True)] = 1  # that each replica spans
    shards: Annotated[int, Field(ge=1, le=64, strict=True)] = 1  # stages, each on its own worker
    replica_config: list[ReplicaConfig] = Field(default=[], max_length=1000)
    request_limits: Annotated[int, Field(ge=0, lt=2**31, strict=True)] | None = None  # per replica
    idle_timeout: Annotated[float, Field(gt=0, le=10**9)] | None = None  # in seconds

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "reasoning_content": (True,),
        "enable_virtual_env": (False,),
        "virtual_env_packages": ([],),
        "virtual_env_find_links": ([],),
    }

    @property
    def engine_options(self) -> dict[str, Any]:
        options = dict(self.model_extra or {})
        if self.context_length is not None:
            options["context_length"] = self.context_length
        if self.peft_model_config and (loras := self.peft_model_config.lora_list):
            options["adapters"] = {lora.lora_name: lora.local_path for lora in loras}
        return options

    @field_validator("envs", mode="before")
    @classmethod
    def _allow_numbers(cls, envs: Any) -> Any:
        if not isinstance(envs, dict):
            return envs
        return {name: str(v) if type(v) in (int, float) else v for name, v in envs.items()}

    @field_validator("model_type", mode="before")
    @classmethod
    def _check_type(cls, given: Any) -> str:
        kinds: dict[str, str] = {kind.lower(): kind for kind in get_args(ModelType)}
        if str(given).lower() not in kinds:
            raise ValueError(f"xinf serves the types {', '.join(kinds.values())}")
        return kinds[str(given).lower()]

    @field_validator("model_uid")
    @classmethod
    def _check_uid(cls, uid: str) -> str:
        if uid in _ROUTE_NAMES:
            raise ValueError("this uid is the name of a route; choose another")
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


class ScaleRequest(Body):
    replica: ReplicaCount


class RegistrationRequest(Body):
    """The body of `POST /v1/model_registrations/{type}`."""

    model: str  # the family's JSON, as a string
    persist: bool = True  # if not, it lasts until the supervisor stops

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"worker_ip": ()}


def is_valid_uid(uid: str) -> bool:
    """Whether `uid` can stand in a URL path with no doubt about where it ends."""
    is_route = uid in _ROUTE_NAMES or not _ROUTE_WORDS.isdisjoint(uid.split("/")[1:])
    return bool(_UID.fullmatch(uid)) and not is_route


class Reply(BaseModel):
    """A JSON object from the server. Unknown fields are dropped, so old clients keep working."""

    # A field with a default is still always sent, and the OpenAPI file should say so.
    model_config = ConfigDict(
        frozen=True, protected_namespaces=(), json_schema_serialization_defaults_required=True
    )


class ErrorDetail(Reply):
    message: str
    type: str
    param: str | None  # the field at fault
    code: str | None


class ErrorReply(Reply):
    error: ErrorDetail
    detail: str  # the message again, for Xinference's clients


class FamilySummary(Reply):
    """An entry of `GET /v1/catalog`."""

    model_name: str
    model_type: ModelType
    model_description: str
    model_ability: list[str]  # those that xinf serves
    sizes_in_billions: list[float]
    formats: list[str]
    is_builtin: bool


class Registered(Reply):
    """`POST /v1/catalog`."""

    families: list[FamilySummary]
    left_out: list[str]  # what the JSON asks for that xinf does not do


class EngineOffer(Reply):
    """Whether an engine can run one variant of a family, on any worker of the cluster."""

    model_engine: str
    model_format: str
    model_size_in_billions: int | str | None
    quantization: str
    problem: str | None  # why it cannot


class Launched(Reply):
    model_uid: str


class PlannedReplica(Reply):
    worker: str
    gpus: list[int]  # none means the CPU
    reserved_bytes: int  # with the KV cache
    kv_bytes: int
    rank: int = 0  # among the parts of a replica that spans workers
    layers: list[int] | None = None  # of a stage: its first, and the one after its last


class LaunchPlan(Launched):
    """`POST /v1/models?dry_run=true`."""

    model_engine: str = ""
    engine_reason: str = ""
    model_format: str = ""
    replicas: list[PlannedReplica]
    evicts: list[str]  # the uids that would be put to sleep
    engines: list[EngineOffer] = []  # all those for this kind of model


class ReplicaDescription(PlannedReplica):
    id: str
    model_uid: str
    replica_uid: str | None = None  # its label in `replica_config`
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
    model_engine: str | None = None  # once it is chosen
    engine_reason: str | None = None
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
    dimensions: int | None = None  # of an embedder's vectors
    max_tokens: int | None = None  # the context length again, for all but an LLM
    language: list[str] | None = None  # and `model_lang` again
    replica: int = 1
    n_worker: int = 1
    shards: int = 1
    request_limits: int | None = None
    address: str
    accelerators: list[str] = []

    device: str
    engine_reason: str = ""  # why this engine runs it
    fingerprint: str = ""  # differs between launches that could answer differently
    engine_summary: str  # which runner and kernels are in use
    state: ModelState
    error: str | None  # why it has fewer ready replicas than it should
    restarts: int
    idle_timeout: float | None
    replicas: list[ReplicaDescription]
    adapters: dict[str, str] = {}  # the path of each LoRA adapter, by its name
    parent: str | None = None  # the model's uid, if this entry is one of its adapters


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


class EngineDescription(Reply):
    """An engine as one worker has it."""

    name: str
    version: str | None
    problem: str | None  # why it cannot be used, and what to do
    device_kinds: list[str]
    formats: list[str]


class WorkerDescription(Reply):
    """An entry of `GET /v1/workers`."""

    address: str
    host: str
    devices: list[DeviceDescription]
    engines: list[EngineDescription] = []
    replicas: list[ReplicaDescription]
    models: dict[str, ModelDescription] = {}  # by uid: those that it runs a part of

    @computed_field(alias="work-ip")  # type: ignore[prop-decorator]
    @property
    def work_ip(self) -> str:
        """Xinference's name for the address."""
        return self.address


class AbortResult(Reply):
    msg: Literal["DONE", "NOT_FOUND"]
