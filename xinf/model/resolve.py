"""From what a launch says (a catalog name, a hub id or a folder) to one model spec."""

import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.catalog import HUB_ID, Family
from xinf.model.files import AUTO, gguf_stem, is_gguf, is_gguf_quantization, quantization_in
from xinf.model.local import find_model, holds_model, is_gguf_file
from xinf.model.spec import GGUF, HubRepo, ModelSpec
from xinf.protocol.management import LaunchRequest


def resolve(request: LaunchRequest, families: Mapping[str, Family]) -> ModelSpec:
    name = request.model_name
    if family := families.get(name.lower()):
        return _from_family(family, request)

    source: HubRepo | Path
    if request.model_path:
        source = find_model(request.model_path, _gguf_choice(request), "model_path")
    elif name.startswith(("/", ".", "~")) or is_gguf(name) or holds_model(name):
        source = find_model(name, _gguf_choice(request), "model_name")
        name = gguf_stem(source.name) if is_gguf(name) else Path(name).expanduser().resolve().name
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
    spec = ModelSpec(
        name,
        source,
        format=(request.model_format or "pytorch").lower(),
        quantization=(request.quantization or "none").lower(),
    )
    return _as_found(spec)


def _gguf_choice(request: LaunchRequest) -> str | None:
    wanted = request.quantization or ""
    if is_gguf(wanted) or is_gguf_quantization(wanted):
        return wanted
    return AUTO if (request.model_format or "").lower() == GGUF else None


def _as_found(spec: ModelSpec) -> ModelSpec:
    if isinstance(spec.source, Path) and is_gguf_file(spec.source):
        return replace(spec, format=GGUF, quantization=quantization_in(spec.source.name) or "none")
    return spec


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
        source = find_model(request.model_path, _gguf_choice(request), "model_path")
    elif chosen.model_uri:
        source = find_model(chosen.model_uri.removeprefix("file://"), None, "model_name")
    else:
        assert chosen.model_id is not None
        source = HubRepo(chosen.model_id, chosen.model_revision)
    spec = ModelSpec(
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
    return _as_found(spec)


def _plain(value: object) -> str:
    """One spelling for comparing: "0_5", "0.50" and 0.5 agree, and so do "Q4_0" and "q4_0"."""
    try:
        return f"{float(str(value).replace('_', '.')):g}"
    except ValueError:
        return str(value).lower()
