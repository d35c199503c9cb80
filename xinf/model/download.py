"""Gets a model's files onto this host.

A download runs in a child process, because the hub's native client cannot be stopped from another
thread. The child stops when its stdin closes, which covers both a cancel and this process's death.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from xinf import settings
from xinf.errors import LaunchError, error_from_response
from xinf.model import blocks
from xinf.model.blocks import Shard
from xinf.model.cache import find_cached, repo_folder, snapshot_folder
from xinf.model.spec import GGUF, HubRepo
from xinf.model.survey import Survey

__all__ = ["Survey", "fetch", "survey"]

T = TypeVar("T")

_GRACE_SECONDS = 3  # for the child to close its partial file
_SURVEY_SECONDS = 25
_MAX_REPORT_BYTES = 2**24  # a survey's holds a whole config.json


async def fetch(
    source: HubRepo | Path, on_progress: Callable[[int, int], None], shard: Shard | None = None
) -> Path:
    """The model's folder or first GGUF file. `on_progress` gets the bytes done and in all.

    For a shard, the folder may have only that one's blocks.
    """
    if isinstance(source, Path):
        if not await _ask_disk(source, source.exists):
            raise LaunchError(f"{source} is missing on this worker.")
        return source
    if path := await _ask_disk(
        source.id, lambda: find_cached(source) or _find_blocks(source, shard)
    ):
        return path
    return Path((await _ask_hub("download", source, on_progress, shard))["path"])


async def survey(source: HubRepo | Path) -> Survey:
    """Downloads no weights, and asks the hub only about a model that is not cached."""
    if isinstance(source, Path):
        return await asyncio.to_thread(Survey.of_path, source)
    if cached := await asyncio.to_thread(_survey_cached, source):
        return cached
    try:
        return await _survey_hub(source)
    except LaunchError:
        if in_part := await asyncio.to_thread(_survey_blocks, source):
            return in_part
        raise


async def _survey_hub(source: HubRepo) -> Survey:
    try:
        async with asyncio.timeout(_SURVEY_SECONDS):
            found = await _ask_hub("survey", source, lambda *_: None)
    except TimeoutError:
        raise LaunchError(
            f"{source.id} is not cached, and the hub did not answer in {_SURVEY_SECONDS} seconds. "
            f"Check the network{' and HF_ENDPOINT' * (source.hub == 'huggingface')}."
        ) from None
    pinned = replace(source, gguf=found["gguf"]) if found["gguf"] else None
    return replace(Survey(**found["survey"]), pinned=pinned, kinds=tuple(found["survey"]["kinds"]))


def _find_blocks(repo: HubRepo, shard: Shard | None) -> Path | None:
    folder = snapshot_folder(repo)
    return folder if shard and blocks.files_of(shard, folder) else None


def _survey_blocks(repo: HubRepo) -> Survey | None:
    """So that stages that have their blocks need no hub, as after a restart of the supervisor."""
    folder = snapshot_folder(repo)
    with suppress(OSError, ValueError):
        weight_bytes = int((folder / blocks.WEIGHT_BYTES).read_text())
        return None if repo.gguf else Survey.of_config(folder / "config.json", weight_bytes)
    return None


def _survey_cached(repo: HubRepo) -> Survey | None:
    if (path := find_cached(repo)) is None:
        return None
    if (found := Survey.of_path(path)).format != GGUF:
        return found
    name = path.relative_to(snapshot_folder(repo)).as_posix()
    return replace(found, pinned=replace(repo, gguf=name))


async def _ask_disk(model: Path | str, look: Callable[[], T]) -> T:
    """A dead mount never answers."""
    patience = settings.stuck_seconds()
    try:
        async with asyncio.timeout(patience):  # on 3.11, `wait_for` can swallow a cancellation
            return await asyncio.to_thread(look)
    except TimeoutError:
        raise LaunchError(f"The disk with {model} was silent for {patience:g} seconds.") from None


async def _next_report(reports: asyncio.StreamReader, repo: HubRepo) -> bytes:
    """A downloader is also silent while it waits for another that is fetching the same file."""
    patience = settings.stuck_seconds()
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                return await reports.readline()
        if time.time() - await _ask_disk(repo.id, lambda: _last_written(repo)) >= patience:
            raise LaunchError(
                f"The download of {repo.id} was stuck: no bytes came for {patience:g} seconds. "
                "If the network is that slow, raise XINF_STUCK_SECONDS."
            )


def _last_written(repo: HubRepo) -> float:
    latest = 0.0
    for path in repo_folder(repo).rglob("*"):
        with suppress(OSError):  # a finished one is renamed
            latest = max(latest, path.stat().st_mtime)
    return latest


async def _ask_hub(
    job: str, repo: HubRepo, on_progress: Callable[[int, int], None], shard: Shard | None = None
) -> Any:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "xinf.model.downloader"),
        *(job, json.dumps(asdict(repo)), json.dumps(shard and asdict(shard))),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"},
        limit=_MAX_REPORT_BYTES,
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
            async with asyncio.timeout(_GRACE_SECONDS):
                await child.wait()
        except TimeoutError:
            child.kill()
            await child.wait()
