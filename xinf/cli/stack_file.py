"""Reading a stack's TOML file. A mistake is named by its line or its field."""

import json
import tomllib
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from xinf.cli import files
from xinf.errors import InvalidRequestError
from xinf.protocol.body import explain
from xinf.protocol.stack import StackRequest

VERSION = 1


def read(file: BinaryIO) -> dict[str, Any]:
    """Its launch bodies by uid, with whole paths. Engine options are for the server to check."""
    text = files.read_text(file)
    try:
        return _models(tomllib.loads(text), Path(file.name).parent)
    except tomllib.TOMLDecodeError as error:
        problem = f"not valid TOML: {error}."
    except RecursionError:
        problem = "its values are nested too deeply."
    except ValidationError as error:
        problem = explain(error.errors()[0]).message
    except ValueError as error:
        problem = str(error)
    raise InvalidRequestError(f"{file.name}: {problem}")


def _models(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "version" not in document:
        raise ValueError(f"version: it is missing. Begin the file with `version = {VERSION}`.")
    if type(version := document["version"]) is not int or version != VERSION:
        raise ValueError(f"version: this xinf reads version {VERSION}, not {version!r:.40}.")
    if unknown := sorted(document.keys() - {"version", "models"}):
        raise ValueError(f"{unknown[0]:.80}: unknown field. A model's go under [models.UID].")
    if not isinstance(entries := document.get("models"), dict):
        raise ValueError("models: give each model a table named for its uid, as in [models.chat].")
    for uid, entry in entries.items():
        _check_entry(f"models.{uid:.200}", entry)
    models = {uid: files.with_whole_paths(entry, folder) for uid, entry in entries.items()}
    StackRequest.model_validate({"models": models})
    return models


def _check_entry(where: str, entry: object) -> None:
    """The mistakes that only TOML invites."""
    if not isinstance(entry, dict):
        raise ValueError(f"{where}: should be a table, such as [models.chat], with a model_name.")
    for name, value in entry.items():
        if "model_name" not in entry and isinstance(value, dict) and name != "envs":
            uid = f"{where.removeprefix('models.')}.{name:.80}"
            raise ValueError(
                f'{where}.model_name: missing. Quote a uid that has a dot: [models."{uid}"].'
            )
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(
                f"{where}.{name:.80}: dates, times, inf and nan are not taken. Quote text."
            ) from None
