"""Requests that have a single answer, and what a backend offers to serve them.

A `Task` crosses from the API to a replica. The model turns it into a `Job`, and works on its open
jobs in short steps. Between steps a job can be dropped, and a newcomer gets its turn.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar
from uuid import uuid4

from xinf.errors import XinfError
from xinf.model.backends import Backend, Installation
from xinf.model.info import ModelInfo
from xinf.model.llm.generation import Ending
from xinf.model.memory import Architecture, Demand, Footprint, Grant
from xinf.model.options import parse_options
from xinf.model.spec import ModelSpec
from xinf.protocol.management import ModelType

R = TypeVar("R")

_PROCESS_BYTES = 800 * 2**20  # Python, torch, transformers and a step's activations
_ACCELERATOR_BYTES = 2**30  # the device's context and a step's activations


@dataclass(frozen=True)
class Task(Generic[R]):
    """A request whose result is an `R`. Both are pickled, so their module imports no torch."""

    kind: ClassVar[ModelType]

    id: str = field(default_factory=lambda: uuid4().hex, kw_only=True)

    @property
    def num_bytes(self) -> int:
        """Roughly. Small tasks travel together, and a large one alone."""
        return 0


@dataclass(eq=False, kw_only=True)
class Job:
    """A task under way. The tokens are those worked on so far, which a caller who leaves owes."""

    result: Any = None  # a step ends the job by setting this
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Answer(Ending):
    """How a task ended."""

    result: Any = None
    failure: XinfError | None = None


class TaskModel(Protocol):
    """A loaded model. Nothing here is called on an event loop."""

    @property
    def info(self) -> ModelInfo: ...

    def prepare(self, task: Any) -> Job:
        """Decode or tokenize, or raise `InvalidRequestError`. Runs on several threads at once."""

    def step(self, jobs: Sequence[Any]) -> None:
        """Advance any of the open jobs, which come oldest first, by seconds of work at most.

        It runs on one thread, in inference mode. If it raises, it is tried on each job alone, and
        only a job that fails then ends with the error.
        """


@dataclass(frozen=True)
class TaskOptions:
    """The launch options that every such backend takes. `None` lets it choose."""

    max_queued_requests: int = 256
    device: str | None = None
    torch_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    num_threads: int | None = None
    trust_remote_code: bool = False

    def dtype_on(self, device_kind: str) -> str:
        """For transformers, whose "auto" is the stored precision. On a CPU that can be slow."""
        return "float32" if (self.torch_dtype, device_kind) == ("auto", "cpu") else self.torch_dtype


Options = TypeVar("Options", bound=TaskOptions)


class TaskBackend(Backend, Generic[Options]):
    """Runs a PyTorch model on one device, with no KV cache to size."""

    options_type: type[Options]
    aliases: ClassVar[Mapping[str, str]] = {}  # other servers' names for its options

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = parse_options(self.options_type, options, self.name, self.aliases)
        self.device = self.options.device
        self.trust_remote_code = self.options.trust_remote_code

    @classmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        if spec.format != "pytorch":
            return f"it does not read the {spec.format} format"
        if spec.quantization != "none":
            return f"it does not quantize to {spec.quantization}"
        return None

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        stored = Architecture.from_config(config).bytes_per_value
        values = weight_bytes // stored + self.cached_values(config)

        def demand(overhead: int, device_kind: str) -> Demand:
            per_value = {"auto": stored, "float32": 4}.get(self.options.dtype_on(device_kind), 2)
            return Demand(overhead + values * per_value, 0, 0)

        return Footprint(demand(_PROCESS_BYTES, "cpu"), demand(_ACCELERATOR_BYTES, "cuda"))

    def cached_values(self, config: Mapping[str, Any]) -> int:
        """How many numbers it holds between steps, beside its weights."""
        return 0

    @abstractmethod
    def load(self, spec: ModelSpec, path: Path, grant: Grant) -> TaskModel:
        """Load onto `grant.device_kind` and warm up, in the model's process and off its loop."""
