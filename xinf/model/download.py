"""Gets a model's files onto this host.

A download runs in a child process, because the hub's native client cannot be stopped from another
thread. The child stops when its stdin closes, which covers both a cancel and this process's death.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from xinf import settings
from xinf.errors import LaunchError, error_from_response
from xinf.model import gguf
from xinf.model.files import gguf_parts, is_gguf, quantization_in
from xinf.model.spec import GGUF, HubRepo

T = TypeVar("T")

_GRACE_SECONDS = 3  # for the child to delete its partial file
_SURVEY_SECONDS = 25
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first kind that a model has


@dataclass(frozen=True, slots=True)
class Survey:
    """What a memory estimate needs to know of a model's files."""

    config: dict[str, Any]
    weight_bytes: int
    format: str = "pytorch"
    quantization: str = "none"


async def fetch(source: HubRepo | Path, on_progress: Callable[[int, int], None]) -> Path:
    """The model's folder or first GGUF file. `on_progress` gets the bytes done and the bytes in all."""
    if isinstance(source, Path):
        if not await _ask_disk(source, source.exists):
            raise LaunchError(f"{source} is missing on this worker.")
        return source
    if folder := await _ask_disk(source.id, lambda: find_cached(source)):
        return folder
    return Path((await _ask_hub("download", source, on_progress))["folder"])


async def survey(source: HubRepo | Path) -> Survey:
    """Downloads no weights, and asks the hub only about a model that is not cached."""
    folder = source if isinstance(source, Path) else await asyncio.to_thread(find_cached, source)
    if folder is not None:
        return await asyncio.to_thread(_survey_folder, folder)
    assert isinstance(source, HubRepo)
    try:
        async with asyncio.timeout(_SURVEY_SECONDS):
            found = await _ask_hub("survey", source, lambda *_: None)
    except TimeoutError:
        raise LaunchError(
            f"{source.id} is not cached, and the hub did not answer in {_SURVEY_SECONDS} seconds. "
            "Check the network and HF_ENDPOINT."
        ) from None
    return _of_config(_read_config(Path(found["folder"])), found["weight_bytes"])


def weight_files(names: Iterable[str]) -> list[str]:
    """One copy of the weights, of the files at a model's top level."""
    names = sorted(name for name in names if "/" not in name)
    kinds = ([name for name in names if fnmatch(name, pattern)] for pattern in _WEIGHTS)
    return next(filter(None, kinds), [])


def find_cached(repo: HubRepo) -> Path | None:
    """The repository's folder if all that is needed is on disk. Never asks the hub."""
    from huggingface_hub import try_to_load_from_cache  # slow, and only a launch needs it

    try:
        config = try_to_load_from_cache(repo.id, "config.json", revision=repo.revision)
    except ValueError:  # a malformed id, which the download explains
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / name).exists() for name in _TOKENIZER_FILES)
    return folder if has_tokenizer and has_all_weights(folder) else None


def has_all_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return True
        if (index := folder / f"{name}.index.json").exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return all((folder / shard).exists() for shard in shards)
    return False


def _survey_folder(folder: Path) -> Survey:
    try:
        if is_gguf(folder.name) and not folder.is_dir():
            size = sum(folder.with_name(part).stat().st_size for part in gguf_parts(folder.name))
            metadata = gguf.read_metadata(folder)
            quantization = quantization_in(folder.name) or gguf.file_type(metadata) or "none"
            return Survey(gguf.to_config(metadata), size, GGUF, quantization)
        names = weight_files(path.name for path in folder.iterdir())
        weight_bytes = sum((folder / name).stat().st_size for name in names)
    except OSError as error:
        raise LaunchError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return _of_config(_read_config(folder), weight_bytes)


def _of_config(config: dict[str, Any], weight_bytes: int) -> Survey:
    found = config.get("quantization_config")
    if not isinstance(found, dict) or not found:
        return Survey(config, weight_bytes)
    method = str(found.get("quant_method", "")).lower()
    if method in ("gptq", "awq"):
        return Survey(config, weight_bytes, method, f"Int{found.get('bits', 4)}")
    if method == "bitsandbytes" or found.get("load_in_4bit") or found.get("load_in_8bit"):
        return Survey(
            config, weight_bytes, "bnb", "8-bit" if found.get("load_in_8bit") else "4-bit"
        )
    if not method:
        return Survey(config, weight_bytes, "mlx", f"{found.get('bits', 4)}bit")
    return Survey(config, weight_bytes, method, method)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise LaunchError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise LaunchError(f"{path} should hold a JSON object.")
    return config


async def _ask_disk(model: Path | str, look: Callable[[], T]) -> T:
    """A dead mount never answers."""
    patience = settings.stuck_seconds()
    try:
        return await asyncio.wait_for(asyncio.to_thread(look), patience)
    except TimeoutError:
        raise LaunchError(f"The disk with {model} was silent for {patience:g} seconds.") from None


async def _next_report(reports: asyncio.StreamReader, repo: HubRepo) -> bytes:
    """A downloader is also silent while it waits for another that is fetching the same file."""
    patience = settings.stuck_seconds()
    while True:
        with suppress(TimeoutError):
            return await asyncio.wait_for(reports.readline(), patience)
        if time.time() - await _ask_disk(repo.id, lambda: _last_written(repo)) >= patience:
            raise LaunchError(
                f"The download of {repo.id} was stuck: no bytes came for {patience:g} seconds. "
                "If the network is that slow, raise XINF_STUCK_SECONDS."
            )


def _last_written(repo: HubRepo) -> float:
    from huggingface_hub.constants import HF_HUB_CACHE

    latest = 0.0
    for blob in Path(HF_HUB_CACHE, f"models--{repo.id.replace('/', '--')}").glob("blobs/*"):
        with suppress(OSError):  # a finished one is renamed
            latest = max(latest, blob.stat().st_mtime)
    return latest


async def _ask_hub(job: str, repo: HubRepo, on_progress: Callable[[int, int], None]) -> Any:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "xinf.model.downloader"),
        *(job, repo.id, repo.revision or "main"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        start_new_session=True,
    )
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        while line := await _next_report(child.stdout, repo):
            match json.loads(line):
                case {"done": done, "total": total}:
                    on_progress(done, total)
                case {"result": result}:
                    return result
                case {"status": status, "body": body}:
                    raise error_from_response(status, body)
        raise LaunchError(f"The download of {repo.id} died with exit code {await child.wait()}.")
    finally:
        child.stdin.close()
        try:
            await asyncio.wait_for(child.wait(), _GRACE_SECONDS)
        except TimeoutError:
            child.kill()
            await child.wait()
