"""Registers the built-in engine. Nothing heavy is imported until a model is loaded."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xinf.engine.options import EngineOptions
from xinf.engine.pipeline import Stage
from xinf.model.backends import BUILT_IN, Installation, register_backend
from xinf.model.llm.backend import LLMBackend, TokenEngine
from xinf.model.llm.transformers.compiled import compiling_meanwhile
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.quantization import METHODS
from xinf.model.llm.transformers.stage.cuts import legal_cuts
from xinf.model.memory import Architecture, Footprint, Grant
from xinf.model.options import parse_options
from xinf.model.spec import ModelSpec


@register_backend
class TransformersBackend(LLMBackend):
    name = BUILT_IN
    max_gpus = 16
    changes_adapters = has_stages = True
    preload = (
        "xinf.model.llm.transformers.loader",
        "xinf.model.llm.transformers.kernels.cpu.kernels",
        "transformers.models.auto.tokenization_auto",
    )

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = parse_options(EngineOptions, options, BUILT_IN)
        self.device = self.options.device
        self.trust_remote_code = self.options.trust_remote_code

    @classmethod
    def installation(cls) -> Installation:
        readable = (name for name, method in METHODS.items() if method.is_installed)
        return Installation(_version(), formats=("pytorch", *readable))

    @classmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        if _is_int8(spec):
            return None if device_kind == "cpu" else "it quantizes to int8 only on a CPU"
        if spec.format == "pytorch" and spec.quantization != "none":
            return f"it does not quantize to {spec.quantization}, only to int8"
        if spec.format in here.formats:
            return None
        if method := METHODS.get(spec.format):
            packages = " ".join(method.packages)
            return f"to read {spec.format} it needs `pip install {packages}` on the worker"
        return f"it does not read the {spec.format} format"

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        return footprint(self.options, config, weight_bytes)

    def staged_footprint(
        self, config: Mapping[str, Any], weight_bytes: int, count: int, param: str = "shards"
    ) -> Footprint:
        return footprint(self.options, config, weight_bytes, legal_cuts(config, count, param))

    def held_bytes(self, spec: ModelSpec, config: Mapping[str, Any], weight_bytes: int) -> int:
        if not _is_int8(spec):
            return weight_bytes
        return weight_bytes // Architecture.from_config(config).bytes_per_value

    def load(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> TokenEngine:
        with compiling_meanwhile(path, options := self._options_for(spec, grant), cache_dir):
            from xinf.model.llm.transformers.loader import load_engine

            return load_engine(path, options, cache_dir, grant)

    def load_stage(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> Stage:
        assert grant.shard is not None
        with compiling_meanwhile(path, options := self._options_for(spec, grant), cache_dir):
            from xinf.model.llm.transformers.loader import load_stage

            return load_stage(path, options, cache_dir, grant.shard)

    def _options_for(self, spec: ModelSpec, grant: Grant) -> EngineOptions:
        # The process sees only the GPUs that it was given, whatever index was asked for.
        options = replace(self.options, device=grant.device_kind)
        return replace(options, quantization="int8") if _is_int8(spec) else options


def _is_int8(spec: ModelSpec) -> bool:
    return (spec.format, spec.quantization) == ("pytorch", "int8")


@cache
def _version() -> str:
    return version("transformers")
