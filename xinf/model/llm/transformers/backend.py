"""Registers the built-in engine. Nothing heavy is imported until a model is loaded."""

import re
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from xinf.engine.options import EngineOptions
from xinf.errors import InvalidRequestError
from xinf.model.backends import BUILT_IN, Installation, register_backend
from xinf.model.llm.backend import LLMBackend, TokenEngine
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.quantization import METHODS
from xinf.model.memory import Footprint, Grant
from xinf.model.spec import ModelSpec
from xinf.protocol.body import explain

_ALIASES = {"max_model_len": "context_length", "dtype": "torch_dtype"}  # vLLM's names
_OPTIONS = TypeAdapter(EngineOptions)
_DEVICE = re.compile(r"cpu|mps|cuda(:\d{1,3})?")


@register_backend
class TransformersBackend(LLMBackend):
    name = BUILT_IN
    preload = (
        "xinf.model.llm.transformers.loader",
        "xinf.model.llm.transformers.kernels.cpu.kernels",
        "transformers.models.auto.tokenization_auto",
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = _parse_options(options)
        self.device = self.options.device
        self.trust_remote_code = self.options.trust_remote_code

    @classmethod
    def installation(cls) -> Installation:
        readable = (name for name, method in METHODS.items() if method.is_installed)
        return Installation(_version(), formats=("pytorch", *readable))

    @classmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        if spec.format == "pytorch" and spec.quantization != "none":
            return f"it does not quantize to {spec.quantization}"
        if spec.format in here.formats:
            return None
        if method := METHODS.get(spec.format):
            packages = " ".join(method.packages)
            return f"to read {spec.format} it needs `pip install {packages}` on the worker"
        return f"it does not read the {spec.format} format"

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        return footprint(self.options, config, weight_bytes)

    def load(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> TokenEngine:
        from xinf.model.llm.transformers.loader import load_engine

        # The process sees only the GPU that it was given, whatever index was asked for.
        options = replace(self.options, device=grant.device_kind)
        return load_engine(path, options, cache_dir, grant.kv_bytes)


@cache
def _version() -> str:
    return version("transformers")


def _parse_options(given: Mapping[str, Any]) -> EngineOptions:
    if "adapters" in given:
        raise InvalidRequestError(
            f"peft_model_config: the {BUILT_IN} engine does not load LoRA adapters. Merge the "
            "adapter into the model, or choose another engine.",
            param="peft_model_config",
            code="unsupported_parameter",
        )
    known = [field.name for field in fields(EngineOptions)]
    named: dict[str, Any] = {}
    for spelling, value in given.items():
        name = _ALIASES.get(spelling, spelling)
        if name not in known:
            raise InvalidRequestError(
                f"{spelling:.80}: unknown engine option. Choose from {', '.join(known)}.",
                param=spelling[:80],
                code="unknown_parameter",
            )
        if named.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name}: set twice, to different values.", param=name)
    try:
        options = _OPTIONS.validate_python(named)
    except ValidationError as error:
        raise explain(error.errors()[0]) from None

    for name, value in asdict(options).items():
        if type(value) is int and not 0 < value < 2**31:
            raise InvalidRequestError(
                f"{name}: should be from 1 to {2**31 - 1}, got {value!r:.40}.", param=name
            )
    if options.device is not None and not _DEVICE.fullmatch(options.device):
        raise InvalidRequestError(
            f"device: should be cpu, mps, cuda or cuda:N, got {options.device!r:.40}.",
            param="device",
        )
    return options
