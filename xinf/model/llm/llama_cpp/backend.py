"""Registers llama.cpp, and turns a launch into its `CommonParams`."""

import json
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

from xinf.engine.engine import EngineInfo
from xinf.errors import LaunchError
from xinf.model import gguf
from xinf.model.backends import Installation, register_backend
from xinf.model.llm.backend import TokenEngine
from xinf.model.llm.llama_cpp.dialect import NAME, LlamaCppDialect
from xinf.model.llm.llama_cpp.tuning import Tuning
from xinf.model.llm.llama_cpp.vision import LlamaCppVision, choose_projector
from xinf.model.llm.llama_cpp.vocabulary import GgufVocabulary
from xinf.model.llm.outside.backend import OutsideBackend, Plan
from xinf.model.llm.outside.child import Child, Command
from xinf.model.llm.outside.dialect import Dialect
from xinf.model.llm.outside.engine import OutsideEngine
from xinf.model.llm.vocabulary import Vocabulary
from xinf.model.memory import Architecture, Footprint
from xinf.model.spec import GGUF, ModelSpec

_SERVER = (sys.executable, "-P", "-m", "xinf.model.llm.llama_cpp.server")
_DEVICE_KINDS = {"CPU": "cpu", "CUDA": "cuda", "MTL": "mps", "Metal": "mps"}  # by a name's start
_MAX_SLOTS = 256
_SPARE_HTTP_THREADS = 8  # a stream holds one to its end, and tokenizing needs others


@register_backend
class LlamaCppBackend(OutsideBackend):
    name = NAME
    max_gpus = 16
    process_bytes = 500 * 2**20
    defaults: ClassVar[Mapping[str, Any]] = {"max_num_seqs": 8}  # each is given a whole context
    aliases: ClassVar[Mapping[str, str]] = {"num_threads": "n_threads"}

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.tuning = Tuning.parse(self.options.extra)

    @classmethod
    def installation(cls) -> Installation:
        try:
            return _examine(metadata.version("xllamacpp"))
        except metadata.PackageNotFoundError:
            problem = "it is not installed: run `pip install 'xinf[llama-cpp]'`"
            return Installation(problem=problem, formats=(GGUF,))

    @classmethod
    def why_not(cls, spec: ModelSpec, device_kind: str, here: Installation) -> str | None:
        if spec.format != GGUF:
            return f"it reads GGUF files, not the {spec.format} format"
        if device_kind not in here.device_kinds:
            return (
                f"this build of xllamacpp cannot use {device_kind}: install the one for your GPU, "
                "or launch with --device cpu"
            )
        return None

    def read_config(self, path: Path) -> Mapping[str, Any]:
        return gguf.to_config(gguf.read_metadata(path))

    def bytes_per_value(self, model: Architecture, device_kind: str) -> tuple[int, int]:
        return model.bytes_per_value, self.tuning.bytes_per_kv_value

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        """With `n_gpu_layers`, a GPU holds only its share of the weights."""
        on_cpu = super().footprint(config, weight_bytes + self.tuning.cache_ram_mib * 2**20)
        offloaded, layers = self.tuning.n_gpu_layers, config.get("num_hidden_layers")
        if offloaded is not None and layers and 0 <= offloaded < layers:
            weight_bytes = weight_bytes * offloaded // layers
        return Footprint(on_cpu.cpu, super().footprint(config, weight_bytes).accelerator)

    def max_running(self, plan: Plan) -> int:
        """Slots that shared one KV cache would all fail when it filled up."""
        return min(self.options.max_num_seqs, plan.kv_tokens // plan.context_length, _MAX_SLOTS)

    def command(self, plan: Plan) -> Command:
        slots = self.max_running(plan)
        params = self.tuning.as_params() | {
            "model.path": str(plan.path),
            "hostnames": [str(plan.address.socket)],
            "api_keys": [plan.address.key],
            "ui": False,
            "endpoint_slots": False,
            "n_parallel": slots,
            "n_ctx": slots * plan.context_length,
            "n_threads_http": slots + _SPARE_HTTP_THREADS,
            "lora_adapters": [_adapter_file(*each) for each in self.options.adapters.items()],
            # Chats are rendered before they get here, and a template it cannot read would stop it.
            "use_jinja": False,
            "chat_template": "chatml",
        }
        if projector := choose_projector(plan.path, self.tuning.multimodal_projector):
            params["mmproj.path"] = str(projector)
        if plan.grant.device_kind == "cpu":
            params |= {"n_gpu_layers": 0, "no_op_offload": True, "mmproj_use_gpu": False}
        file = plan.address.folder / "params.json"
        file.write_text(json.dumps(params))
        return Command([*_SERVER, str(file)], uses_socket=True)

    def dialect(self, plan: Plan, child: Child) -> Dialect:
        props, vocabulary = child.call("/props"), GgufVocabulary(plan.path, child)
        context = props["default_generation_settings"]["n_ctx"]
        if context < plan.context_length:
            raise LaunchError(
                f"llama.cpp gives this model a context of at most {context} tokens, not "
                f"{plan.context_length}. Lower --context-length."
            )
        summary = (
            f"{NAME} (xllamacpp {metadata.version('xllamacpp')}), {props['model_ftype']}, "
            f"{props['total_slots']} slots of {plan.context_length} tokens"
        )
        vocab_size, adapters = len(vocabulary.pieces()), tuple(self.options.adapters)
        sees = props["modalities"]["vision"]
        vision = LlamaCppVision(child, vocabulary, props["media_marker"]) if sees else None
        info = EngineInfo(
            plan.context_length, vocab_size, plan.grant.device_kind, summary, adapters, vision
        )
        return LlamaCppDialect(info, vocabulary)

    def read_vocabulary(self, path: Path, engine: TokenEngine) -> Vocabulary:
        assert isinstance(engine, OutsideEngine)
        assert isinstance(engine.dialect, LlamaCppDialect)
        return engine.dialect.vocabulary


@cache
def _examine(version: str) -> Installation:
    """The builds for each kind of GPU have the same name and version, so one has to be asked."""
    asked = subprocess.run(_SERVER, capture_output=True, text=True, errors="replace")
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2] or f"exit code {asked.returncode}"
        return Installation(version, f"xllamacpp does not load ({cause})", formats=(GGUF,))
    names = asked.stdout.split()
    kinds = {kind for start, kind in _DEVICE_KINDS.items() for n in names if n.startswith(start)}
    return Installation(version, device_kinds=tuple(sorted(kinds)), formats=(GGUF,))


def _adapter_file(name: str, path: str) -> str:
    given = Path(path).expanduser()
    files = sorted(given.glob("*.gguf")) if given.is_dir() else [given]
    if len(files) != 1 or not files[0].is_file():
        raise LaunchError(
            f"The adapter {name!r} should be one GGUF file, and {path} is not. llama.cpp's "
            "convert_lora_to_gguf.py makes one from a PEFT adapter."
        )
    return str(files[0])
