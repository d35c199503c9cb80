"""The registry of backends. A new backend is one file with `@register_backend` in it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar

from xinf.errors import InvalidRequestError
from xinf.model.discovery import discover
from xinf.model.kinds import KINDS
from xinf.model.memory import Footprint
from xinf.model.spec import ModelSpec
from xinf.protocol.management import ModelType

BUILT_IN = "Transformers"


@dataclass(frozen=True, slots=True)
class Installation:
    """An engine as one host has it."""

    version: str | None = None
    problem: str | None = None  # why it cannot be used, and what to do: "it is not installed: ..."
    device_kinds: tuple[str, ...] = ("cpu", "cuda", "mps")  # that this build can use
    formats: tuple[str, ...] = ("pytorch",)  # that it can read with the packages it has


class Backend(ABC):
    """A way to run models, with one launch's options.

    It is built in the API process and pickled to the model's, so its module imports no engine.
    """

    name: ClassVar[str]  # as `model_engine` spells it. An engine has a backend for each kind
    kind: ClassVar[ModelType] = "LLM"
    priority: ClassVar[int] = 0  # the highest that matches runs a launch that names none
    cpu_priority: ClassVar[int] = 0  # the same for a launch that will run on the CPU
    max_gpus: ClassVar[int] = 1  # that one replica can use on one worker
    max_workers: ClassVar[int] = 1  # that one replica can span
    changes_adapters: ClassVar[bool] = False  # while it serves
    has_stages: ClassVar[bool] = False  # whether it can divide its layers among workers
    preload: ClassVar[tuple[str, ...]] = ()  # slow modules, which must not touch a device

    # What the launch's options say, for those who place and admit it.
    device: str | None = None
    trust_remote_code: bool = False

    @abstractmethod
    def __init__(self, options: Mapping[str, Any]) -> None:
        """Keep the launch's engine options, or raise an `InvalidRequestError` that names one."""

    @classmethod
    def installation(cls) -> Installation:
        """Asked on each worker, and often: it may read a few files, but imports no engine."""
        return Installation()

    @classmethod
    @abstractmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        """Why this usable installation cannot run the model on such a device, or `None`."""

    @abstractmethod
    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        """The memory for a model with this `config.json` and weight files of this size."""

    def held_bytes(self, spec: ModelSpec, config: Mapping[str, Any], weight_bytes: int) -> int:
        """What `footprint` should take for the size of the files, if it quantizes as it loads."""
        return weight_bytes

    def staged_footprint(
        self, config: Mapping[str, Any], weight_bytes: int, count: int, param: str = "shards"
    ) -> Footprint:
        """The same with its `blocks`, or an `InvalidRequestError` if it cannot be cut so."""
        raise NotImplementedError


_BackendType = TypeVar("_BackendType", bound=type[Backend])
_registered: dict[tuple[ModelType, str], type[Backend]] = {}


def register_backend(backend: _BackendType) -> _BackendType:
    if _registered.setdefault((backend.kind, backend.name.lower()), backend) is not backend:
        raise ValueError(f"Two {backend.kind} backends are named {backend.name}.")
    return backend


@cache
def all_backends() -> tuple[type[Backend], ...]:
    """Kind by kind, and then best first, for a CPU."""
    discover("register_backend", entry_point_group="xinf.backends")
    kinds = list(KINDS)
    return tuple(sorted(_registered.values(), key=lambda b: (kinds.index(b.kind), -b.cpu_priority)))


def backends_for(kind: ModelType | None, name: str | None = None) -> list[type[Backend]]:
    """`None` stands for any kind, or any name. At least one has the name, or this raises."""
    able = [backend for backend in all_backends() if kind in (None, backend.kind)]
    if name is None:
        return able
    if named := [backend for backend in able if backend.name.lower() == name.lower()]:
        return named
    purpose = "" if kind is None else f" for {KINDS[kind].noun}"
    names = ", ".join(dict.fromkeys(backend.name for backend in able))
    raise InvalidRequestError(
        f"There is no engine named {name!r}{purpose}. Choose from {names}.", param="model_engine"
    )


def find_backend(name: str, kind: ModelType | None = None) -> type[Backend]:
    return backends_for(kind, name)[0]


def engines() -> list[type[Backend]]:
    """Each engine's first backend, which speaks for its installation."""
    return [find_backend(name) for name in dict.fromkeys(each.name for each in all_backends())]


def installations() -> dict[str, Installation]:
    """What this host has now, by engine name."""
    found = {}
    for backend in engines():
        try:
            found[backend.name] = backend.installation()
        except Exception as error:  # noqa: BLE001 - one broken engine must not hide the others
            found[backend.name] = Installation(problem=f"looking for it failed: {error}")
    return found


def objection(
    backend: type[Backend], spec: ModelSpec, device_kind: str, here: Installation | None
) -> str | None:
    """Why a host cannot run the model with this engine. `here` is `None` if it lacks the plugin."""
    if here is None:
        return "the package that registers it is not installed"
    reason = here.problem or backend.why_not(spec, device_kind, here)
    if reason is None and spec.format not in here.formats:
        reason = f"it reads {', '.join(here.formats)}, not {spec.format}"
    if reason is None and device_kind not in here.device_kinds:
        reason = f"this build runs on {', '.join(here.device_kinds)}, not on {device_kind}"
    return reason and reason.rstrip(".")
