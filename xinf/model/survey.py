"""What a model's files say about it, without the weights being read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from xinf.errors import LaunchError
from xinf.model import files, gguf
from xinf.model.kinds import kinds_of
from xinf.model.local import find_projector, is_gguf_file
from xinf.model.spec import GGUF, HubRepo
from xinf.protocol.management import ModelType

_SAVER = "config_sentence_transformers.json"
READ_FILES = (files.MODULES, _SAVER, "config.json")  # all that a survey opens


@dataclass(frozen=True, slots=True)
class Survey:
    """What the choice of an engine and a memory estimate need to know."""

    config: dict[str, Any]  # in transformers' terms, for GGUF too
    weight_bytes: int
    format: str = "pytorch"
    quantization: str = "none"
    # For a repository's GGUF model, the source narrowed to its file, so that all workers agree.
    pinned: HubRepo | None = None
    kinds: tuple[ModelType, ...] = ("LLM",)  # that it can be launched as, the likeliest first

    @classmethod
    def of_path(cls, path: Path) -> Self:
        try:
            if is_gguf_file(path):
                parts = [path.with_name(part) for part in files.gguf_parts(path.name)]
                parts += filter(None, [find_projector(path)])
                size = sum(part.stat().st_size for part in parts)
                return cls.of_gguf(path.name, gguf.read_metadata(path), size)
            names = files.weight_files(entry.name for entry in path.iterdir())
            size = sum((path / name).stat().st_size for name in names)
        except OSError as error:
            raise LaunchError(f"Cannot read {error.filename}: {error.strerror}.") from error
        return cls.of_config(path / "config.json", size)

    @classmethod
    def of_gguf(cls, name: str, metadata: Mapping[str, Any], weight_bytes: int) -> Self:
        quantization = files.quantization_in(name) or gguf.file_type(metadata) or "none"
        config = gguf.to_config(metadata)
        return cls(config, weight_bytes, GGUF, quantization, kinds=kinds_of(config))

    @classmethod
    def of_config(cls, path: Path, weight_bytes: int) -> Self:
        config = _read_config(path)
        kinds = kinds_of(config, _saved_as(path.parent))
        return cls(config, weight_bytes, *_storage(config.get("quantization_config")), kinds=kinds)


def _saved_as(folder: Path) -> str | None:
    """The class of sentence-transformers that saved the model, if one did."""
    if not (folder / files.MODULES).exists():
        return None
    settings = _read_config(folder / _SAVER) if (folder / _SAVER).exists() else {}
    return str(settings.get("model_type", "SentenceTransformer"))


def _storage(settings: object) -> tuple[str, str]:
    """A format and a quantization, as Xinference's catalog spells them."""
    if not isinstance(settings, dict) or not settings:
        return "pytorch", "none"
    method = str(settings.get("quant_method", "")).lower()
    if method in ("gptq", "awq"):
        return method, f"Int{settings.get('bits', 4)}"
    if method == "bitsandbytes" or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bnb", "8-bit" if settings.get("load_in_8bit") else "4-bit"
    if not method:  # MLX is the one that does not name itself
        return "mlx", f"{settings.get('bits', 4)}bit"
    return method, method


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise LaunchError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise LaunchError(f"{path} should hold a JSON object.")
    return config
