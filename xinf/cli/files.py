"""Files that a user wrote, and the paths that they name."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from xinf.errors import InvalidRequestError

MAX_BYTES = 2**24


def read_bytes(file: BinaryIO) -> bytes:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise InvalidRequestError(f"{file.name} is over the limit of {MAX_BYTES >> 20} MiB.")
    return data


def read_text(file: BinaryIO) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without, and any kind of line end."""
    data = read_bytes(file)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidRequestError(
            f"{file.name}: line {line} is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from None


def with_whole_paths(launch: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A launch's body, with its relative paths taken from `folder`."""

    def moved(fields: Mapping[str, Any], name: str, is_path: Callable[[str], bool]) -> Any:
        value = fields.get(name)
        if not isinstance(value, str) or not value or value.startswith("~"):
            return fields
        with suppress(OSError, ValueError):  # a name that no path could have is the server's
            if is_path(value):
                return {**fields, name: _whole(folder / value)}
        return fields

    def is_model(name: str) -> bool:
        """Any other name is a catalog's or a hub's."""
        path = folder / name
        return name.startswith((".", "/")) or path.is_dir() or (_is_gguf(path) and path.is_file())

    body = dict(moved(moved(launch, "model_name", is_model), "model_path", bool))
    match launch.get("peft_model_config"):
        case {"lora_list": list(adapters), **rest} if all(isinstance(a, dict) for a in adapters):
            adapters = [moved(each, "local_path", is_model) for each in adapters]
            body["peft_model_config"] = {"lora_list": adapters, **rest}
    return body


def _whole(path: Path) -> str:
    # A link's target may lack the suffix by which a GGUF file is known.
    return str(path.parent.resolve() / path.name if _is_gguf(path) else path.resolve())


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"
