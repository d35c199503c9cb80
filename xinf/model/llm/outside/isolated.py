"""The base of vLLM and SGLang: engines that read transformers' files, in their own environment."""

import json
import math
import os
import shlex
import socket
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import psutil
from pydantic import BaseModel, Field, ValidationError

from xinf import settings
from xinf.engine.engine import EngineInfo
from xinf.engine.request import SamplingParams
from xinf.engine.vision import Vision
from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.backends import Installation
from xinf.model.environments import (
    CURRENT,
    Environment,
    UnusableEnvironmentError,
    find_environment,
)
from xinf.model.llm.outside.address import HOST
from xinf.model.llm.outside.backend import OutsideBackend, Plan
from xinf.model.llm.outside.child import Command
from xinf.model.llm.outside.options import as_flags
from xinf.model.memory import Architecture, Grant
from xinf.model.spec import ModelSpec
from xinf.protocol.body import explain

# Both engines have GPU kernels for these.
GPU_FORMATS = ("pytorch", "gptq", "awq", "fp8", "compressed-tensors", "modelopt", "mxfp4")
COMMON_ALIASES = {
    "torch_dtype": "dtype",
    **dict.fromkeys(("tp", "tp_size"), "tensor_parallel_size"),
    **dict.fromkeys(("pp", "pp_size"), "pipeline_parallel_size"),
}
_ONLY_BUILT_IN = ("num_threads", "runner", "tuned_kernels")
_QUANTIZERS = {"fp8": "fp8", "4-bit": "bitsandbytes", "bitsandbytes": "bitsandbytes"}


class Shape(BaseModel, frozen=True):
    """The engine's own options that xinf has to read too."""

    dtype: Literal["auto", "float32", "float", "bfloat16", "float16", "half"] = "auto"
    tensor_parallel_size: int | None = Field(default=None, gt=0)
    pipeline_parallel_size: int | None = Field(default=None, gt=0)


@dataclass(frozen=True, slots=True)
class Adapter:
    label: str  # what the engine calls it: a user's name for it may hold any character
    path: str
    rank: int


class IsolatedBackend(OutsideBackend):
    """A subclass gives `device_kind`, `own_command` and `dialect`."""

    package: ClassVar[str]  # also the name of its module, and of xinf's extra
    bnb_package: ClassVar[str]  # that lets it read bitsandbytes' weights
    gpu_packages: ClassVar[tuple[str, ...] | None] = None  # to leave out, if it can run on a CPU
    max_gpus = 64
    max_workers = 64
    process_bytes = 3 * 2**30  # three processes with torch in each, or CUDA graphs and activations

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        extra = self.options.extra
        if name := next((name for name in _ONLY_BUILT_IN if name in extra), None):
            raise InvalidRequestError(f"{name}: only the built-in engine has it.", param=name)
        try:
            self.shape = Shape.model_validate(extra)
        except ValidationError as error:
            raise explain(error.errors()[0]) from None
        self.extra = {name: extra[name] for name in extra if name not in Shape.model_fields}
        as_flags(self.extra)  # for its refusals

    @classmethod
    @abstractmethod
    def device_kind(cls, environment: Environment) -> str:
        """The one that the build in this environment is for."""

    @abstractmethod
    def own_command(self, plan: Plan) -> Command:
        """`command` adds the variables that both engines need."""

    @classmethod
    def installation(cls) -> Installation:
        try:
            environment = find_environment(cls.package)
        except UnusableEnvironmentError as error:
            return Installation(problem=error.message)
        kind = cls.device_kind(environment)
        formats: tuple[str, ...] = ("pytorch",)
        if kind == "cuda":
            formats = GPU_FORMATS + (("bnb",) if environment.version(cls.bnb_package) else ())
        return Installation(environment.version(cls.package), None, (kind,), formats)

    @classmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        quantizes = spec.format == "pytorch" and spec.quantization != "none"
        if spec.format not in (*GPU_FORMATS, "bnb"):
            return f"it does not read the {spec.format} format"
        if quantizes and _quantizer(spec) is None:
            return f"it quantizes to fp8 or 4-bit while loading, and not to {spec.quantization}"
        if device_kind not in here.device_kinds:
            return f"the build installed is for {' or '.join(here.device_kinds)}, not {device_kind}"
        if device_kind == "cpu" and (quantizes or spec.format != "pytorch"):
            return "it needs a GPU for quantized weights"
        needs_bnb = spec.format == "bnb" or _quantizer(spec) == "bitsandbytes"
        if needs_bnb and "bnb" not in here.formats:
            built = settings.engines_dir() / cls.package / CURRENT / "bin" / "python"
            python = shlex.quote(settings.engine_python(cls.package) or str(built))
            return f"it needs `uv pip install --python {python} {cls.bnb_package}` for bitsandbytes"
        return None

    def dtype(self, device_kind: str) -> str:
        """Few CPUs are quick in 16 bits. On a GPU, both engines take "auto" for 16 bits."""
        is_widened = self.shape.dtype == "auto" and device_kind == "cpu"
        return "float32" if is_widened else self.shape.dtype

    def bytes_per_value(self, model: Architecture, device_kind: str) -> tuple[int, int]:
        size = 4 if self.dtype(device_kind) in ("float32", "float") else 2
        return size, size

    @cached_property
    def environment(self) -> Environment:
        """The one that this replica runs from, whatever is installed while it loads."""
        try:
            environment = find_environment(self.package)
        except UnusableEnvironmentError as error:
            raise LaunchError(f"Cannot start {self.name}: {error.message}.") from None
        environment.hold()
        return environment

    def command(self, plan: Plan) -> Command:
        command = self.own_command(plan)
        env = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if interface := _interface_with(own_address(plan.grant)):
            # Left alone, torch's collectives listen wherever the host's name leads.
            env |= unless_set({"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface})
        return replace(command, env={**env, **self.environment.variables(), **command.env})

    def common_flags(self, plan: Plan, widest_tensor_split: int) -> dict[str, Any]:
        """Those that both engines spell alike."""
        tensor, pipeline = self._split(plan, widest_tensor_split)
        return {
            "dtype": self.dtype(plan.grant.device_kind),
            "quantization": _quantizer(plan.spec),
            "trust_remote_code": self.trust_remote_code or None,
            "tensor_parallel_size": tensor,
            "pipeline_parallel_size": pipeline,
        }

    def _split(self, plan: Plan, widest: int) -> tuple[int, int]:
        """Tensors split only by a divisor of the heads. Pipeline stages take the other devices."""
        devices = count_devices(plan.grant)
        tensor, pipeline = self.shape.tensor_parallel_size, self.shape.pipeline_parallel_size
        if tensor is None:
            heads = _text_config(plan).get("num_attention_heads") or widest
            tensor = max(devices // pipeline, 1) if pipeline else math.gcd(widest, heads)
        pipeline = pipeline or max(devices // tensor, 1)
        if tensor * pipeline != devices:
            raise LaunchError(
                f"tensor_parallel_size {tensor} by pipeline_parallel_size {pipeline} takes "
                f"{tensor * pipeline} devices, but the replica has {devices}. Set --n-gpu and "
                "--n-worker to match, or leave both sizes out."
            )
        return tensor, pipeline

    def adapter_labels(self) -> dict[str, str]:
        return {name: f"adapter-{index}" for index, name in enumerate(self.options.adapters)}

    def read_adapters(self) -> list[Adapter]:
        adapters = []
        for name, label in self.adapter_labels().items():
            folder = Path(self.options.adapters[name]).expanduser().absolute()
            try:
                config = json.loads((folder / "adapter_config.json").read_bytes())
                rank = max(map(int, [config["r"], *(config.get("rank_pattern") or {}).values()]))
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise LaunchError(
                    f"The adapter {name!r} should be a folder with a LoRA adapter_config.json, "
                    f"and {folder} is not: {error}."
                ) from None
            adapters.append(Adapter(label, str(folder), rank))
        return adapters

    def describe(self, plan: Plan, context_length: int, vision: Vision | None = None) -> EngineInfo:
        version = self.environment.version(self.package)
        return EngineInfo(
            context_length=min(context_length, plan.context_length),
            vocab_size=_text_config(plan)["vocab_size"],
            device=plan.grant.device_kind,
            summary=f"{self.name} {version}",
            adapters=tuple(self.options.adapters),
            vision=vision,
        )


def count_devices(grant: Grant) -> int:
    """On all of the replica's workers. A worker's CPU is one."""
    return max(grant.gpu_count, 1) * (grant.node.count if grant.node else 1)


def own_address(grant: Grant) -> str:
    """Where the engine's processes reach this worker's. Engines take an IP address, not a name."""
    if grant.node is None:
        return HOST
    try:
        found = socket.getaddrinfo(grant.node.host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise LaunchError(f"Cannot resolve this worker's {grant.node.host}: {error}.") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """The worker's variables and the launch's own win over these."""
    return {name: value for name, value in defaults.items() if name not in os.environ}


def is_greedy(sampling: SamplingParams) -> bool:
    """Neither engine takes a `top_p` of 0, which keeps only the likeliest token."""
    return sampling.temperature == 0 or sampling.top_p == 0 or sampling.top_k == 1


def sampling_fields(sampling: SamplingParams) -> dict[str, Any]:
    """All but the seed, which each engine spells its own way."""
    fields: dict[str, Any] = {
        "temperature": 0,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias} or None,
    }
    if not is_greedy(sampling):
        fields["temperature"] = sampling.temperature
        fields["top_p"] = sampling.top_p
        fields["top_k"] = sampling.top_k if sampling.top_k > 0 else -1
        fields["min_p"] = sampling.min_p
    return fields


def _quantizer(spec: ModelSpec) -> str | None:
    """For weights to be quantized while loading. Quantized ones name their method themselves."""
    return _QUANTIZERS.get(spec.quantization.lower()) if spec.format == "pytorch" else None


def _text_config(plan: Plan) -> Mapping[str, Any]:
    config = plan.config
    named = {**config, **(config.get("text_config") or config.get("llm_config") or {})}
    older = {
        "num_attention_heads": named.get("n_head"),
        "vocab_size": named.get("padded_vocab_size"),
    }
    return older | named


def _interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None
