"""A repository on each kind of hub, through that hub's own SDK. Only the downloader imports it."""

import io
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from hashlib import file_digest
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, cast

import huggingface_hub as hf
import requests
from filelock import FileLock
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from xinf.errors import InvalidRequestError, LaunchError
from xinf.model.cache import bytes_under, repo_folder, snapshot_folder
from xinf.model.spec import HubRepo

OnBytes = Callable[[int], None]  # is given the number of a file's bytes that have just come

_POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 20


class Remote(ABC):
    def __init__(self, repo: HubRepo) -> None:
        self.repo = repo

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of every file, by its path in the repository."""

    @abstractmethod
    def download(self, name: str, on_bytes: OnBytes) -> Path:
        """Into the cache. It goes on from what an interrupted download left."""

    @abstractmethod
    def request(self, name: str, headers: Mapping[str, str] = {}) -> requests.Response:
        """A file as a stream, of which only what is read is transferred."""

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self.request(name) as response:
            response.raise_for_status()
            response.raw.decode_content, response.raw.auto_close = True, False
            yield io.BufferedReader(cast(Any, response.raw), 2**16)


def connect(repo: HubRepo) -> Remote:
    if repo.hub == "huggingface":
        return _HuggingFace(repo)
    remote, module, extra = {
        "modelscope": (_ModelScope, "modelscope_hub", "modelscope"),
        "openmind_hub": (_OpenMind, "openmind_hub", "openmind"),
    }[repo.hub]
    if find_spec(module) is None:
        raise InvalidRequestError(
            f"Downloading from {repo.hub} needs its SDK. Run `pip install 'xinf[{extra}]'` on "
            "each worker.",
            param="download_hub",
        )
    return remote(repo)


class _HuggingFace(Remote):
    def __init__(self, repo: HubRepo) -> None:
        super().__init__(repo)
        self._revision = repo.revision or "main"

    def sizes(self) -> dict[str, int]:
        tree = hf.HfApi().list_repo_tree(self.repo.id, revision=self._revision, recursive=True)
        return {entry.path: entry.size for entry in tree if isinstance(entry, hf.RepoFile)}

    def download(self, name: str, on_bytes: OnBytes) -> Path:
        meter = _meter(on_bytes)
        if name.endswith((".safetensors", ".bin", ".gguf")):
            self._download_blob(name, meter)
        path = hf.hf_hub_download(self.repo.id, name, revision=self._revision, tqdm_class=meter)
        # Asking for one file by revision records its commit, which then pins all the others.
        self._revision = Path(path).parents[name.count("/")].name
        return Path(path)

    def request(self, name: str, headers: Mapping[str, str] = {}) -> requests.Response:
        hf.get_hf_file_metadata(url := self._url(name))  # whose errors tell gated from missing
        headers = {**build_hf_headers(), **headers}
        return requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self.repo.id, name, revision=self._revision)

    def _download_blob(self, name: str, meter: Any) -> None:
        """The SDK drops a partial file when it exits. This keeps it, and the SDK links it."""
        file = hf.get_hf_file_metadata(self._url(name))
        is_by_xet = file.xet_file_data is not None and not hf.constants.HF_HUB_DISABLE_XET
        if is_by_xet or not (file.size and file.etag and file.etag.isalnum()):
            return
        folder = repo_folder(self.repo)
        blob, lock = folder / "blobs" / file.etag, folder.parent / ".locks" / folder.name
        partial = blob.with_suffix(".xinf.incomplete")
        for needed in (blob.parent, folder / "snapshots", lock):
            needed.mkdir(parents=True, exist_ok=True)
        with FileLock(lock / f"{file.etag}.lock", mode=0o664):
            if blob.exists():
                return
            with partial.open("ab") as sink:
                had = sink.tell()
                check_room(file.size - had, folder)
                if had < file.size:
                    http_get(
                        self._url(name),
                        sink,
                        resume_size=had,
                        headers=build_hf_headers(),
                        expected_size=file.size,
                        tqdm_class=meter,
                    )
            if had and not _is_intact(partial, file.size, file.etag):
                partial.unlink()
                raise LaunchError(f"The resumed download of {name} was damaged. Launch again.")
            partial.rename(blob)


class _ModelScope(Remote):
    def __init__(self, repo: HubRepo) -> None:
        super().__init__(repo)
        # Otherwise the SDK asks the cloud's metadata service which region this host is in.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        from modelscope_hub import HubApi

        self._api = HubApi()
        self._revision = repo.revision or "master"
        self._files: dict[str, Any] = {}

    def sizes(self) -> dict[str, int]:
        listed = self._api.list_repo_files(self.repo.id, "model", revision=self._revision)
        self._files = {file.path: file for file in listed if not file.is_dir}
        return {name: file.size for name, file in self._files.items()}

    def download(self, name: str, on_bytes: OnBytes) -> Path:
        with _watching(repo_folder(self.repo), on_bytes):
            path = self._api.download_file(
                self.repo.id,
                "model",
                name,
                revision=self._revision,
                cache_dir=repo_folder(self.repo),
                local_dir=snapshot_folder(self.repo),
                expected_sha256=self._files[name].sha256,
                file_size=self._files[name].size,
            )
        return Path(path)

    def request(self, name: str, headers: Mapping[str, str] = {}) -> requests.Response:
        response = self._api.legacy.download_stream(
            self.repo.id, "model", name, self._revision, dict(headers)
        )
        return cast(requests.Response, response)


class _OpenMind(Remote):
    def sizes(self) -> dict[str, int]:
        from openmind_hub import list_repo_tree

        tree = list_repo_tree(self.repo.id, recursive=True, revision=self.repo.revision)
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}  # not folders

    def download(self, name: str, on_bytes: OnBytes) -> Path:
        from openmind_hub import om_hub_download

        if (path := snapshot_folder(self.repo) / name).exists():
            return path  # the SDK would fetch it again
        with _watching(repo_folder(self.repo), on_bytes):
            om_hub_download(
                self.repo.id,
                name,
                revision=self.repo.revision,
                cache_dir=repo_folder(self.repo),
                local_dir=snapshot_folder(self.repo),
                local_dir_use_symlinks=False,
            )
        return path

    def request(self, name: str, headers: Mapping[str, str] = {}) -> requests.Response:
        from openmind_hub import build_om_headers, om_hub_url

        url = om_hub_url(self.repo.id, name, revision=self.repo.revision)
        headers = {**build_om_headers(), **headers}
        return requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)


def check_room(size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise LaunchError(
            f"The download needs {size >> 20:,} MiB more in {folder}, and {free >> 20:,} MiB are "
            "free. See `xinf cached` and `xinf remove-cache`."
        )


def _is_intact(path: Path, size: int, etag: str) -> bool:
    """The tag of a large file is its SHA-256."""
    with path.open("rb") as file:
        is_same = len(etag) != 64 or file_digest(file, "sha256").hexdigest() == etag
    return is_same and path.stat().st_size == size


def _meter(on_bytes: OnBytes) -> Any:
    """Stands in for a file's progress bar. Hugging Face's SDK takes a class and builds its own."""

    class Meter(AbstractContextManager["Meter"]):
        def __init__(self, initial: int = 0, **_: object) -> None:
            self.update(initial)

        def update(self, count: float) -> None:
            on_bytes(int(count))

        def update_transfer(self, count: float) -> None:
            """Xet's bytes from the network. `update` counts them once they are written."""
            if count:
                on_bytes(0)  # a sign of life

        def _ignore(self, *_: object, **__: object) -> None:
            pass

        __exit__ = close = set_postfix_str = set_transfer_postfix_str = _ignore

    return Meter


@contextmanager
def _watching(folder: Path, on_bytes: OnBytes) -> Iterator[None]:
    """Progress from an SDK that reports none: the growth of the folder that it writes to."""
    done = threading.Event()

    def watch(before: int) -> None:
        while not done.wait(_POLL_SECONDS):
            if (now := bytes_under(folder)) != before:
                on_bytes(now - before)
            before = now

    watcher = threading.Thread(target=watch, args=[bytes_under(folder)], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
