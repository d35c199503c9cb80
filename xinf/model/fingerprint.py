"""One short text that changes whenever a launch could answer differently. It reads no weights."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xinf.model.files import gguf_parts, is_gguf
from xinf.model.spec import HubRepo, ModelSpec

_SUFFIXES = frozenset(".bin .gguf .jinja .json .model .py .safetensors .tiktoken .txt".split())
# Options that say how much runs at once. Any other is taken to change the answers.
_CAPACITY = frozenset(
    """
    cache_ram_mib enable_prefix_caching gpu_memory_utilization kv_cache_tokens
    max_num_batched_tokens max_num_seqs max_queued_requests mem_fraction_static n_batch
    n_gpu_layers n_threads n_threads_batch n_ubatch num_threads tensor_parallel_size
    """.split()
)
_LEFT_OUT = _CAPACITY | {"adapters"}  # each of which has a mark of its own


def fingerprint(spec: ModelSpec, path: Path, engine: str, options: Mapping[str, Any]) -> str:
    """`path` is the model's folder or first GGUF file on this host."""
    source = spec.source
    # Hugging Face's cache names a folder by its commit, which is the same on every host.
    is_commit = isinstance(source, HubRepo) and source.hub == "huggingface"
    facts = {
        "files": path.as_posix().rpartition("/snapshots/")[2] if is_commit else _stamps(path),
        "engine": [engine, spec.format, spec.quantization],
        "options": {name: value for name, value in options.items() if name not in _LEFT_OUT},
        "template": [spec.chat_template, spec.enable_thinking, spec.context_length],
        "parsing": [spec.stop, sorted(spec.stop_token_ids), spec.reasoning_tags, spec.tool_parser],
    }
    return _digest(facts)


def adapter_mark(path: str) -> str:
    """What an adapter adds to its model's fingerprint."""
    return _digest(_stamps(Path(os.path.expanduser(path))))  # noqa: PTH111 - which never raises


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    if is_gguf(path.name) and not path.is_dir():
        files = [path.with_name(part) for part in gguf_parts(path.name)]
    else:  # with the numbered folders of a sentence-transformers model
        files = sorted([*path.glob("*"), *path.glob("[0-9]*_*/*")])
    stamps = []
    for file in files:
        with suppress(OSError):  # the load says what is wrong with a file that it needs
            if file.suffix.lower() in _SUFFIXES:
                stat = file.stat()
                stamps.append((file.name, stat.st_size, stat.st_mtime_ns))
    return stamps
