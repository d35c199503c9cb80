"""The downloaded models on this host: finding, listing and deleting them. It never asks a hub.

Hugging Face's are in its standard cache. The other hubs' are under XINF_HOME in the same layout,
`models--OWNER--NAME/snapshots/REVISION/FILE`, but as plain files in place of links to blobs.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args
from urllib.parse import quote

from xinf import settings
from xinf.errors import ConflictError, InvalidRequestError, LaunchError, XinfError
from xinf.model import blocks, files
from xinf.model.local import list_files
from xinf.model.spec import GGUF, Hub, HubRepo
from xinf.model.survey import Survey
from xinf.protocol.cache import CachedModel

_TOKENIZER_FILES = "tokenizer.json *.model *.tiktoken vocab.json vocab.txt tekken.json".split()
_CLASS = re.compile(r'"(\w+)\.\w+"')


def repo_folder(repo: HubRepo) -> Path:
    return _root(repo.hub) / f"models--{repo.id.replace('/', '--')}"


def snapshot_folder(repo: HubRepo) -> Path:
    """Where the files of this revision are, if they have been downloaded."""
    revision = repo.revision or ("master" if repo.hub == "modelscope" else "main")
    if repo.hub == "huggingface":
        with suppress(OSError):  # a commit has no entry there
            revision = (repo_folder(repo) / "refs" / revision).read_text().strip()
    return repo_folder(repo) / "snapshots" / quote(revision, safe="")


def find_cached(repo: HubRepo) -> Path | None:
    """The model's folder or first GGUF file, if all that it needs is on disk."""
    folder = snapshot_folder(repo)
    if repo.gguf is None:
        lacks_code = repo.with_code and not _has_all_code(folder)
        return folder if _is_complete(folder) and not lacks_code else None
    with suppress(InvalidRequestError):  # the hub may have what the cache lacks
        return folder / files.choose_gguf(list_files(folder), repo.gguf, repo.id)[0]
    return None


def has_all_weights(folder: Path) -> bool:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return True
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a bad index
            shards = json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"]
            return all((folder / shard).exists() for shard in set(shards.values()))
    return False


def note_no_modules(snapshot: Path) -> None:
    """Record that the repository has no sentence-transformers stages, as the hub's client does."""
    with suppress(OSError):
        _no_modules_mark(snapshot).parent.mkdir(parents=True, exist_ok=True)
        _no_modules_mark(snapshot).touch()


def bytes_under(folder: Path) -> int:
    return _size(folder.rglob("*"))


def list_cached() -> list[CachedModel]:
    """An entry for each GGUF model, and one for the rest of each repository that has weights."""
    entries = (entry for repo in _repos() for entry in repo.entries())
    return sorted(entries, key=lambda entry: entry.model_version.lower())


def remove_cached(version: str, launched: Mapping[str, HubRepo | Path], dry_run: bool) -> list[str]:
    """Delete a GGUF model or a whole repository, and return its paths: none if it is not here.

    `version` is only compared with what the cache holds, so it cannot name any other file.
    `launched` gives, by uid, the models whose files must stay.
    """
    for repo in _repos():
        gguf = next((name for name in repo.gguf_models() if repo.version(name) == version), None)
        if gguf is None and repo.version() != version:
            continue
        if users := [uid for uid, source in launched.items() if repo.is_used_by(source, gguf)]:
            raise ConflictError(
                f"{version} is used by {', '.join(map(repr, users))}. Terminate that first.",
                param="model_version",
            )
        paths = repo.own_files(gguf) if gguf else [repo.folder]
        if not dry_run:
            repo.delete(gguf)
        return list(map(str, paths))
    return []


@dataclass(frozen=True, slots=True)
class _Repo:
    hub: Hub
    id: str
    folder: Path

    def version(self, gguf: str | None = None) -> str:
        prefix = "" if self.hub == "huggingface" else f"{self.hub}:"
        return f"{prefix}{self.id}/{gguf}" if gguf else f"{prefix}{self.id}"

    def snapshots(self) -> list[Path]:
        """The newest first."""
        return sorted(self.folder.glob("snapshots/*"), key=lambda path: -path.lstat().st_mtime)

    def gguf_models(self) -> list[str]:
        return files.gguf_models(name for each in self.snapshots() for name in list_files(each))

    def parts(self, gguf: str) -> list[Path]:
        paths = (each / part for each in self.snapshots() for part in files.gguf_parts(gguf))
        return [path for path in paths if path.exists()]

    def own_files(self, gguf: str) -> list[Path]:
        """Quantizations share a vision projector, so it goes with the last of them."""
        if self.gguf_models() != [gguf]:
            return self.parts(gguf)
        every = (each / name for each in self.snapshots() for name in list_files(each))
        return [*self.parts(gguf), *(path for path in every if files.is_projector(path.name))]

    def entries(self) -> Iterator[CachedModel]:
        rest = bytes_under(self.folder)
        for name in self.gguf_models():
            parts = self.parts(name)
            rest -= (size := _size(parts))
            is_whole = len({part.name for part in parts}) == len(files.gguf_parts(name))
            kind = GGUF, files.quantization_in(name) or "none"
            yield self._entry(name, kind, parts[0], size, is_whole)

        snapshots = self.snapshots()
        with_weights = (each for each in snapshots if files.weight_files(list_files(each)))
        if snapshot := next(with_weights, None):
            yield self._entry(None, _kind(snapshot), snapshot, rest, _is_complete(snapshot))
        elif snapshot := next(
            (each for each in snapshots if (each / blocks.FOLDER).exists()), None
        ):
            yield self._entry(None, _kind(snapshot), snapshot, rest, False)
        elif any(self.folder.rglob("*.incomplete")):
            yield self._entry(None, ("unknown", "unknown"), self.folder, rest, False)

    def is_used_by(self, source: HubRepo | Path, gguf: str | None) -> bool:
        if isinstance(source, Path):  # which may be in the cache, or hold links into it
            used = [source, *source.glob("*")]
            held = self.parts(gguf) if gguf else self.folder.rglob("*")
            return not set(map(os.path.realpath, used)).isdisjoint(map(os.path.realpath, held))
        if (source.hub, source.id) != (self.hub, self.id):
            return False
        if gguf is None or source.gguf is None:
            return True
        with suppress(InvalidRequestError):
            return bool(files.choose_gguf(files.gguf_parts(gguf), source.gguf, self.id))
        return False

    def delete(self, gguf: str | None) -> None:
        paths = self.own_files(gguf) if gguf else list(self.folder.glob("snapshots/**/*"))
        try:
            if self.hub == "huggingface":
                _delete_with_blobs(paths)
            if gguf is None:
                shutil.rmtree(self.folder)
            else:
                for path in paths:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise XinfError(f"Cannot delete {self.version(gguf)}: {error}.") from error

    def _entry(
        self, gguf: str | None, kind: tuple[str, str], path: Path, size: int, is_complete: bool
    ) -> CachedModel:
        return CachedModel(
            model_name=self.id,
            model_version=self.version(gguf),
            model_hub=self.hub,
            model_id=self.id,
            model_format=kind[0],
            quantization=kind[1],
            path=str(path),
            size_bytes=size,
            is_complete=is_complete,
        )


def _root(hub: Hub) -> Path:
    if hub != "huggingface":
        return settings.home() / "downloads" / "v1" / hub  # a new layout takes a new number
    from huggingface_hub.constants import HF_HUB_CACHE  # slow, and only a launch needs it

    return Path(HF_HUB_CACHE)


def _repos() -> Iterator[_Repo]:
    for hub in get_args(Hub):
        for folder in _root(hub).glob("models--*"):
            if not folder.is_symlink():  # that would be someone's own folder
                yield _Repo(hub, folder.name.removeprefix("models--").replace("--", "/", 1), folder)


def _is_complete(folder: Path) -> bool:
    has_tokenizer = any(path.exists() for name in _TOKENIZER_FILES for path in folder.glob(name))
    has_network = (folder / "config.json").exists() and has_all_weights(folder)
    return has_tokenizer and has_network and _has_all_modules(folder)


def _has_all_modules(folder: Path) -> bool:
    """transformers caches an embedder without its pooling, and a guess gives wrong vectors."""
    try:
        if not (folder / files.MODULES).exists():
            is_embedder = Survey.of_path(folder).kinds[0] == "embedding"
            return not is_embedder or _no_modules_mark(folder).exists()
        modules = json.loads((folder / files.MODULES).read_bytes())
        stored = (each["path"] for each in modules if not each["type"].endswith("Normalize"))
        return all((folder / path).exists() for path in stored)
    except (LaunchError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return True  # no download would mend it, and the load says what is wrong


def _has_all_code(folder: Path) -> bool:
    """The modules that its settings name. "owner/name--module.Class" is another repository's."""
    for path in folder.glob("*config.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            named = json.dumps(json.loads(path.read_bytes())["auto_map"])
            if not all((folder / f"{name}.py").exists() for name in _CLASS.findall(named)):
                return False
    return True


def _no_modules_mark(snapshot: Path) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / files.MODULES


def _kind(folder: Path) -> tuple[str, str]:
    try:
        found = Survey.of_path(folder)
    except LaunchError:
        return "unknown", "unknown"
    return found.format, found.quantization


def _size(paths: Iterable[Path]) -> int:
    """A link and its blob count once."""
    sizes = {}
    for path in paths:
        with suppress(OSError):  # a finished download is renamed
            if path.is_file():
                status = path.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _delete_with_blobs(paths: Iterable[Path]) -> None:
    """The hub's client knows which blobs other revisions and repositories still share."""
    from huggingface_hub import scan_cache_dir

    root, doomed = _root("huggingface").resolve(), {p.parent.resolve() / p.name for p in paths}
    cache = scan_cache_dir(root)
    held = (file for repo in cache.repos for each in repo.revisions for file in each.files)
    plan = cache.delete_files(*(file for file in held if file.file_path in doomed))
    # A link that someone added may lead to a file of their own.
    ours = (blob for blob in plan.blobs if blob.parent.resolve().is_relative_to(root))
    replace(plan, blobs=frozenset(ours)).execute()
