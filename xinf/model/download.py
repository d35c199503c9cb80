"""Gets a model's files onto this host.

A download runs in a child process, because the hub's native client cannot be stopped from another
thread. The child stops when its stdin closes, which covers both a cancel and this process's death.
"""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from xinf.errors import LaunchError, error_from_response
from xinf.model.spec import HubRepo

_GRACE_SECONDS = 3  # for the child to delete its partial file
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


async def fetch(source: HubRepo | Path, on_progress: Callable[[int, int], None]) -> Path:
    """Return the model's folder. `on_progress` gets the bytes done and the bytes in all."""
    if isinstance(source, Path):
        return source
    return await asyncio.to_thread(find_cached, source) or await _download(source, on_progress)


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


async def _download(repo: HubRepo, on_progress: Callable[[int, int], None]) -> Path:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "xinf.model.downloader", repo.id, repo.revision or "main"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        start_new_session=True,
    )
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        async for line in child.stdout:
            match json.loads(line):
                case {"done": done, "total": total}:
                    on_progress(done, total)
                case {"folder": folder}:
                    return Path(folder)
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
