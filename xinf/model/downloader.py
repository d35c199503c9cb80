"""The child process of `xinf.model.download`. It reports in lines of JSON on stdout."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from xinf.errors import LaunchError, NotFoundError, XinfError
from xinf.model import blocks, files, gguf
from xinf.model.block_download import BlockDownload
from xinf.model.blocks import Shard
from xinf.model.cache import note_no_modules
from xinf.model.hubs import Remote, connect
from xinf.model.spec import HubRepo
from xinf.model.survey import READ_FILES, Survey

Say = Callable[..., None]


def survey(remote: Remote) -> dict[str, object]:
    sizes = _needed(remote)
    if first := _first_gguf(sizes):
        with remote.open(first) as stream:
            metadata = gguf.parse_metadata(stream, f"{remote.repo.id}/{first}")
        found = Survey.of_gguf(first, metadata, sum(sizes.values()))
        return {"survey": asdict(found), "gguf": first}
    *_, config = (remote.download(name, lambda _: None) for name in READ_FILES if name in sizes)
    found = Survey.of_config(config, sum(sizes[name] for name in files.weight_files(sizes)))
    return {"survey": asdict(found), "gguf": None}


def download(remote: Remote, say: Say, shard: Shard | None = None) -> dict[str, object]:
    sizes = _needed(remote)
    weights = files.weight_files(sizes) if shard else []
    if not all(name.endswith(".safetensors") for name in weights):
        raise LaunchError(blocks.NEEDS_SAFETENSORS)
    weight_bytes = sum(sizes.pop(name) for name in weights)
    done, finished, total = 0, 0, sum(sizes.values())

    def on_bytes(count: int) -> None:
        nonlocal done
        done += count
        say(done=min(done, total), total=total)

    paths = {}
    for name, size in sizes.items():
        paths[name] = remote.download(name, on_bytes)
        finished += size
        on_bytes(finished - done)
    if first := _first_gguf(sizes):
        return {"path": str(paths[first])}
    folder = next(iter(paths.values())).parent
    if files.MODULES not in sizes:
        note_no_modules(folder)
    if shard is not None:
        own = BlockDownload(remote, weights, shard, folder)
        total += own.num_bytes
        own.run(on_bytes)
        (folder / blocks.WEIGHT_BYTES).write_text(str(weight_bytes))
    return {"path": str(folder)}


def _first_gguf(names: Iterable[str]) -> str | None:
    return next(iter(files.gguf_models(names)), None)


def _needed(remote: Remote) -> dict[str, int]:
    """The sizes of the model's files, in the order to fetch them."""
    listed = remote.sizes()
    names = {name for name in listed if {"", ".."}.isdisjoint(name.split("/"))}
    needed = files.needed_files(names, remote.repo.gguf, remote.repo.id, remote.repo.with_code)
    return {name: listed[name] for name in needed}


def _explain(error: Exception, repo_id: str) -> XinfError:
    match error:
        case XinfError():
            return error
        case GatedRepoError():
            return LaunchError(
                f"{repo_id} is gated. Accept its terms on the hub, and set HF_TOKEN on the server."
            )
        case RepositoryNotFoundError():
            return NotFoundError(
                f"The hub has no model {repo_id}. If it is private, set HF_TOKEN on the server.",
                param="model_name",
                code="model_not_found",
            )
    cause = " ".join(str(error).split())
    return LaunchError(f"Could not download {repo_id}: {type(error).__name__}: {cause:.500}")


def _say(descriptor: int, **fields: object) -> None:
    os.write(descriptor, json.dumps(fields).encode() + b"\n")


def _interrupt_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


def main(job: str, repo: HubRepo, shard: Shard | None) -> None:
    say = partial(_say, os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an SDK prints is not a report
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()
        try:
            remote = connect(repo)
            say(result=survey(remote) if job == "survey" else download(remote, say, shard))
        except Exception as cause:  # noqa: BLE001 - the parent shows it as the launch's failure
            error = _explain(cause, repo.id)
            say(status=error.status, body=error.to_body())
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    source, part = map(json.loads, sys.argv[2:])
    main(sys.argv[1], HubRepo(**source), part and Shard(**part))
