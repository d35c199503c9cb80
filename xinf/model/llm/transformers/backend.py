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
from xinf.model.llm.transformers.footprint import footprint
from xinf.model.llm.transformers.quantization import METHODS
from xinf.model.llm.transformers.stage.cuts import legal_cuts
from xinf.model.memory import Footprint, Grant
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

    def staged_footprint(
        self, config: Mapping[str, Any], weight_bytes: int, count: int, param: str = "shards"
    ) -> Footprint:
        return footprint(self.options, config, weight_bytes, legal_cuts(config, count, param))

    def load(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> TokenEngine:
        from xinf.model.llm.transformers.loader import load_engine

        # The process sees only the GPUs that it was given, whatever index was asked for.
        options = replace(self.options, device=grant.device_kind)
        return load_engine(path, options, cache_dir, grant)

    def load_stage(self, path: Path, cache_dir: Path, grant: Grant) -> Stage:
        from xinf.model.llm.transformers.loader import load_stage

        assert grant.shard is not None
        return load_stage(
            path, replace(self.options, device=grant.device_kind), cache_dir, grant.shard
        )


@cache
def _version() -> str:
    return version("transformers")
