"""From what a launch says (a catalog name, a hub id or a path) to one model spec."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import cast, get_args

from xinf import settings
from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.catalog import builtin_families
from xinf.model.family import HUB_ID, Family, Variant
from xinf.model.files import AUTO, gguf_stem, is_gguf, is_gguf_quantization, quantization_in
from xinf.model.kinds import KINDS
from xinf.model.local import find_model, holds_model, is_gguf_file
from xinf.model.spec import GGUF, Hub, HubRepo, ModelSpec
from xinf.protocol.management import LaunchRequest

_CHOICES = {  # a launch's fields, and the variant's that they pick by
    "model_format": "format",
    "model_size_in_billions": "size",
    "quantization": "quantization",
    "download_hub": "hub",
}


def resolve(request: LaunchRequest, families: Mapping[str, Family]) -> ModelSpec:
    family = families.get(request.model_name.lower())
    spec = _from_family(family, request) if family else _from_name(request, families)
    spec = replace(spec, enable_thinking=request.enable_thinking)
    if isinstance(spec.source, HubRepo) or not is_gguf_file(spec.source):
        return spec
    if (request.model_format or GGUF).lower() != GGUF:
        raise InvalidRequestError(
            f"model_format: {spec.source} is a GGUF file, not {request.model_format}.",
            param="model_format",
        )
    return replace(spec, format=GGUF, quantization=quantization_in(spec.source.name) or "none")


def _from_name(request: LaunchRequest, families: Mapping[str, Family]) -> ModelSpec:
    name, gguf = request.model_name, _gguf_choice(request)
    source: HubRepo | Path
    if request.model_path:
        source = find_model(request.model_path, gguf, "model_path")
    elif name.startswith(("/", ".", "~")) or holds_model(name):
        source = find_model(name, gguf, "model_name")
        given = Path(name).expanduser()
        name = gguf_stem(source.name) if is_gguf_file(given) else given.resolve().name
    elif re.fullmatch(HUB_ID, name):
        if gguf is None and request.model_format is None and name.lower().endswith("gguf"):
            gguf = AUTO
        source = HubRepo(name, hub=_hub(request.download_hub or settings.download_hub()), gguf=gguf)
    else:
        near = get_close_matches(name.lower(), families)
        hint = f"The catalog has {', '.join(near)}." if near else "See `xinf registrations`."
        raise NotFoundError(
            f"{name!r} is not a catalog name, a hub id like 'owner/name', or a folder or GGUF "
            f"file on the server. {hint}",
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
        format=(request.model_format or (GGUF if gguf else "pytorch")).lower(),
        quantization=(request.quantization or "none").lower(),
        kind=request.model_type,
    )


def _gguf_choice(request: LaunchRequest) -> str | None:
    wanted = request.quantization or "none"
    if request.model_format is not None:
        is_asked = request.model_format.lower() == GGUF
    else:
        is_asked = _is_for_llama_cpp(request) or is_gguf(wanted) or is_gguf_quantization(wanted)
    if not is_asked:
        return None
    return AUTO if wanted.lower() == "none" else wanted


def _is_for_llama_cpp(request: LaunchRequest) -> bool:
    return (request.model_engine or "").lower() == "llama.cpp"


def _hub(name: str) -> Hub:
    if name.lower() not in get_args(Hub):
        raise InvalidRequestError(
            f"xinf cannot download from {name}. Its hubs are {', '.join(get_args(Hub))}.",
            param="download_hub",
        )
    return cast(Hub, name.lower())


def _from_family(family: Family, request: LaunchRequest) -> ModelSpec:
    if request.model_type not in (None, family.kind):
        raise InvalidRequestError(
            f"model_type: {family.model_name} is {KINDS[family.kind].noun}. Give {family.kind}, "
            f"not {request.model_type}.",
            param="model_type",
        )
    if _quantizes_as_it_loads(family, request):
        plain = request.model_copy(update={"model_format": "pytorch", "quantization": "none"})
        return replace(_from_family(family, plain), quantization="int8")
    chosen = _choose(family, request)
    source: HubRepo | Path
    if request.model_path:
        source = find_model(request.model_path, _gguf_choice(request), "model_path")
    elif chosen.path:
        source = find_model(chosen.path, chosen.gguf, "model_name")
    else:
        assert chosen.id is not None
        source = HubRepo(chosen.id, chosen.revision, _hub(chosen.hub), chosen.gguf)

    spec = family.completing(
        ModelSpec(
            family.model_name,
            source,
            format=chosen.format,
            quantization=chosen.quantization,
            kind=family.kind,
            family=family.model_family or family.model_name,
            size_in_billions=chosen.size,
        )
    )
    # The catalog's lengths only describe: a model's own files know better.
    is_builtin = family is builtin_families().get(family.model_name.lower())
    return replace(spec, context_length=None) if is_builtin else spec


def _quantizes_as_it_loads(family: Family, request: LaunchRequest) -> bool:
    """A family's own int8 checkpoints come first, unless the launch names the pytorch format."""
    wanted = (request.model_format or "").lower()
    formats = {each.format for each in family.variants if _plain(each.quantization) == "int8"}
    is_int8 = _plain(request.quantization) == "int8" and "pytorch" not in formats
    return is_int8 and (wanted == "pytorch" or not (wanted or formats))


def _choose(family: Family, request: LaunchRequest) -> Variant:
    variants: Sequence[Variant] = family.variants
    narrowed = ""
    for field, attribute in _CHOICES.items():
        if (wanted := getattr(request, field)) is None:
            continue
        matches = [each for each in variants if _plain(getattr(each, attribute)) == _plain(wanted)]
        if not matches:
            offered = dict.fromkeys(_plain(getattr(each, attribute)) for each in variants)
            raise InvalidRequestError(
                f"{family.model_name} has no {field} {wanted}{narrowed}. "
                f"Choose from {', '.join(offered)}.",
                param=field,
            )
        variants = matches
        narrowed += f" {'and' if narrowed else 'with'} {field} {wanted}"

    if _is_for_llama_cpp(request):
        variants = [each for each in variants if each.format == GGUF] or variants
    # The first spec that is left: unquantized if it can be, and from the usual hub if it is there.
    first, hub = variants[0], settings.download_hub()
    alike = (each for each in variants if (each.format, each.size) == (first.format, first.size))
    return min(alike, key=lambda each: (each.hub != hub, each.quantization != "none"))


@lru_cache(maxsize=1024)
def _plain(value: object) -> str:
    """One spelling for comparing: "0_5", "0.50" and 0.5 agree, as do "FP16" and "f16"."""
    try:
        return f"{float(str(value).replace('_', '.')):g}"
    except ValueError:
        return re.sub("^fp(16|32)$", r"f\1", str(value).lower())
