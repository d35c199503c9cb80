"""Finds a model at a path on this host: a folder in transformers' format, or a GGUF file."""

import os
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from xinf.errors import InvalidRequestError
from xinf.model import files

_MAX_FILES = 10_000  # that are looked at in a folder


def find_model(path: str, gguf: str | None, param: str) -> Path:
    """The folder, or the first file of the GGUF model that `gguf` picks, as in `HubRepo`."""
    given = Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user
    with suppress(OSError):  # an overlong name
        if given.is_file() and files.is_gguf(given.name):
            # The file's own link is not followed: in a hub's cache it leads to a nameless blob.
            return _check_file(given.parent.resolve() / given.name, gguf, param)
        folder = Path(os.path.realpath(given))
        if gguf is None and has_config(folder) and not _is_only_gguf(folder):
            return folder
        names = list_files(folder)
        if has_config(folder) or files.gguf_models(names):
            return folder / files.choose_gguf(names, gguf or files.AUTO, path)[0]
    raise InvalidRequestError(
        f"{path} is not a model on the server: there is no config.json or GGUF file there.",
        param=param,
    )


def holds_model(path: str) -> bool:
    with suppress(OSError):
        if files.is_gguf(path) and Path(path).is_file():
            return True
        return has_config(Path(path)) or bool(files.gguf_models(list_files(Path(path))))
    return False


def has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def is_gguf_file(path: Path) -> bool:
    return files.is_gguf(path.name) and not path.is_dir()


def list_files(folder: Path) -> set[str]:
    """Those at the top and one level down, where repositories keep their larger quantizations."""
    found = islice(chain(folder.glob("*"), folder.glob("*/*")), _MAX_FILES)
    return {path.relative_to(folder).as_posix() for path in found if path.is_file()}


def find_projector(model: Path) -> Path | None:
    """Beside a GGUF model, or above it if its folder is named for a quantization."""
    root = model.parent.parent if files.is_gguf_quantization(model.parent.name) else model.parent
    found = (path for folder in {root, model.parent} for path in folder.glob("*"))
    names = {path.relative_to(root).as_posix() for path in islice(found, _MAX_FILES)}
    name = files.projector_for(model.relative_to(root).as_posix(), names)
    return root / name if name else None


def _is_only_gguf(folder: Path) -> bool:
    names = list_files(folder)
    return bool(files.gguf_models(names)) and not files.weight_files(names)


def _check_file(file: Path, gguf: str | None, param: str) -> Path:
    shown = files.quantization_in(file.name)
    if shown and gguf and files.is_gguf_quantization(gguf):
        files.choose_gguf(files.gguf_parts(file.name), gguf, str(file))
    parts = [file.with_name(name) for name in files.gguf_parts(file.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise InvalidRequestError(
            f"{missing} is missing, and it is one of the model's {len(parts)} parts.", param=param
        )
    return parts[0]
