"""From what a launch says (a catalog name, a hub id or a folder) to one model spec."""

import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.catalog import HUB_ID, Family
from xinf.model.spec import HubRepo, ModelSpec
from xinf.protocol.management import LaunchRequest


def resolve(request: LaunchRequest, families: Mapping[str, Family]) -> ModelSpec:
    name = request.model_name
    if family := families.get(name.lower()):
        return _from_family(family, request)

    source: HubRepo | Path
    if request.model_path:
        source = _folder(request.model_path, "model_path")
    elif name.startswith(("/", ".", "~")) or _find_folder(name):
        source = _folder(name, "model_name")
        name = source.name
    elif re.fullmatch(HUB_ID, name):
        source = HubRepo(name)
    else:
        near = get_close_matches(name.lower(), families) or sorted(families)
        raise NotFoundError(
            f"{name!r} is not a catalog name, a hub id like 'owner/name', or a folder on the "
            f"server. The catalog has {', '.join(near)}.",
            param="model_name",
            code="model_not_found",
        )
    if request.model_size_in_billions is not None:
        raise InvalidRequestError(
            f"model_size_in_billions picks among a catalog family's sizes, and {name!r} is one "
            "model. Leave it out.",
            param="model_size_in_billions",
        )
    return ModelSpec(
        name,
        source,
        format=(request.model_format or "pytorch").lower(),
        quantization=(request.quantization or "none").lower(),
    )


def _from_family(family: Family, request: LaunchRequest) -> ModelSpec:
    variants = list(family.model_specs)
    for field in ("model_format", "model_size_in_billions", "quantization"):
        if (wanted := getattr(request, field)) is None:
            continue
        offered = [_plain(getattr(variant, field)) for variant in variants]
        if _plain(wanted) not in offered:
            raise InvalidRequestError(
                f"{family.model_name} has no {field} {wanted}. "
                f"Choose from {', '.join(dict.fromkeys(offered))}.",
                param=field,
            )
        variants = [v for v in variants if _plain(getattr(v, field)) == _plain(wanted)]
    chosen = variants[0]
    source: HubRepo | Path
    if request.model_path:
        source = _folder(request.model_path, "model_path")
    elif chosen.model_uri:
        source = _folder(chosen.model_uri.removeprefix("file://"), "model_name")
    else:
        assert chosen.model_id is not None
        source = HubRepo(chosen.model_id, chosen.model_revision)
    return ModelSpec(
        family.model_name,
        source,
        format=chosen.model_format,
        quantization=chosen.quantization,
        family=family.model_name,
        size_in_billions=chosen.model_size_in_billions,
        languages=family.model_lang,
        chat_template=family.chat_template,
        stop=family.stop,
        stop_token_ids=family.stop_token_ids,
    )


def _plain(value: object) -> str:
    """One spelling for comparing: "0_5", "0.50" and 0.5 agree, and so do "Q4_0" and "q4_0"."""
    try:
        return f"{float(str(value).replace('_', '.')):g}"
    except ValueError:
        return str(value).lower()


def _folder(path: str, param: str) -> Path:
    if folder := _find_folder(path):
        return folder
    raise InvalidRequestError(
        f"{path} is not a model folder on the server: it has no config.json.", param=param
    )


def _find_folder(path: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # an overlong name, or an unknown ~user
        if ((folder := Path(path).expanduser().resolve()) / "config.json").is_file():
            return folder
    return None
