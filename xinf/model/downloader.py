"""The child process of `xinf.model.download`. It reports in lines of JSON on stdout."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, ClassVar, cast

from huggingface_hub import HfApi, RepoFile, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from xinf.errors import LaunchError, NotFoundError, XinfError
from xinf.model.download import weight_files

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")


def needed_files(names: Iterable[str]) -> list[str]:
    """Settings, tokenizer and one copy of the weights.

    The weights come last, so that a folder which has them is complete.
    """
    names = sorted(name for name in names if "/" not in name)
    small = [name for name in names if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)]
    weights = weight_files(names)
    return small + weights if weights else []


def survey(repo_id: str, revision: str) -> dict[str, object]:
    folder, sizes = _begin(repo_id, revision)
    return {"folder": str(folder), "weight_bytes": sum(sizes[n] for n in weight_files(sizes))}


def download(repo_id: str, revision: str) -> dict[str, object]:
    folder, sizes = _begin(repo_id, revision)
    done, total = 0, sum(sizes.values())
    for name, size in sizes.items():
        _Meter.done, _Meter.of = done, total
        hf_hub_download(repo_id, name, revision=folder.name, tqdm_class=cast(Any, _Meter))
        done += size
        _say(done=done, total=total)
    return {"folder": str(folder)}


def _begin(repo_id: str, revision: str) -> tuple[Path, dict[str, int]]:
    """The model's folder with its config.json in it, and the sizes of the files that it needs."""
    tree = HfApi().list_repo_tree(repo_id, revision=revision)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    names = needed_files(sizes)
    if "config.json" not in names:
        raise LaunchError(
            f"{repo_id} is not a transformers model: it needs a config.json, and weights as "
            "safetensors or PyTorch files."
        )
    # Asking for one file by revision records its commit, which then pins all the others.
    folder = Path(hf_hub_download(repo_id, "config.json", revision=revision)).parent
    return folder, {name: sizes[name] for name in names}


class _Meter(AbstractContextManager["_Meter"]):
    """Stands in for a file's progress bar. The hub's client takes a class and builds its own."""

    done: ClassVar[int] = 0
    of: ClassVar[int] = 0

    def __init__(self, initial: int = 0, **_: object) -> None:
        self.update(initial)

    def update(self, count: float) -> None:
        _Meter.done += int(count)
        _say(done=min(_Meter.done, _Meter.of), total=_Meter.of)

    def update_transfer(self, count: float) -> None:
        """The Xet client's bytes from the network. `update` counts them once they are written."""
        if count:
            self.update(0)  # a sign of life

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    __exit__ = close = set_postfix_str = set_transfer_postfix_str = _ignore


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


def _say(**fields: object) -> None:
    os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


def _interrupt_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


def main(job: str, repo_id: str, revision: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=_interrupt_when_stdin_closes, daemon=True).start()
        try:
            _say(result={"survey": survey, "download": download}[job](repo_id, revision))
        except Exception as cause:  # noqa: BLE001 - the parent shows it as the launch's failure
            error = _explain(cause, repo_id)
            _say(status=error.status, body=error.to_body())
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


if __name__ == "__main__":
    main(*sys.argv[1:])
