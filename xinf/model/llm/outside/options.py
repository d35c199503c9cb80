"""The launch options that every outside engine takes, and the rest, which are its own."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from xinf.errors import InvalidRequestError
from xinf.protocol.body import explain

Count = Annotated[int, Field(gt=0, lt=2**31)]
_NAME = re.compile(r"[a-z][a-z0-9_.]{0,79}")
_ALIASES = {
    "max_model_len": "context_length",
    "n_ctx": "context_length",
    "max_running_requests": "max_num_seqs",
    "n_parallel": "max_num_seqs",
}


@dataclass(frozen=True, slots=True)
class OutsideOptions:
    context_length: Count | None = None
    max_num_seqs: Count = 32
    max_queued_requests: Count = 256
    kv_cache_tokens: Count | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # a LoRA adapter's path, by its name
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d{1,3})?)$")] | None = None
    trust_remote_code: bool = False
    extra: dict[str, Any] = field(default_factory=dict)  # the engine's own, in snake_case


_OPTIONS = TypeAdapter(OutsideOptions)
_COMMON = {each.name for each in fields(OutsideOptions)} - {"extra"}


def parse_options(
    given: Mapping[str, Any], aliases: Mapping[str, str], defaults: Mapping[str, Any]
) -> OutsideOptions:
    named: dict[str, Any] = {}
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if not _NAME.fullmatch(name):
            raise InvalidRequestError(
                f"{spelling:.80}: not an option's name. Write it as in max_num_seqs.",
                param=spelling[:80],
                code="unknown_parameter",
            )
        name = aliases.get(name) or _ALIASES.get(name, name)
        if named.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name}: set twice, to different values.", param=name)
    named = {**defaults, **named}
    try:
        options = _OPTIONS.validate_python({k: v for k, v in named.items() if k in _COMMON})
    except ValidationError as error:
        raise explain(error.errors()[0]) from None
    return replace(options, extra={k: v for k, v in named.items() if k not in _COMMON})


def check_not_reserved(names: Iterable[str], reserved: Iterable[str], engine: str) -> None:
    """A command line takes any unique prefix of a flag for the flag, so those are refused too."""
    for name in names:
        stem = name.partition(".")[0].removeprefix("no_")
        if taken := next((each for each in sorted(reserved) if each.startswith(stem)), None):
            raise InvalidRequestError(
                f"{name}: a launch cannot set {engine}'s {taken}. xinf alone decides where the "
                "engine listens, who may call it, which files it opens and how its answers are "
                "formed. Leave it out.",
                param=name,
            )


def as_flags(extra: Mapping[str, Any], false_prefix: str | None = "no-") -> list[str]:
    """Options as a command line, on which no value can be taken for another flag.

    `True` is a bare flag. `False` is the flag behind `false_prefix`, or nothing without one.
    """
    flags: list[str] = []
    for name, value in extra.items():
        flag = name.replace("_", "-")
        if value is True:
            flags.append(f"--{flag}")
        elif value is False:
            flags += [f"--{false_prefix}{flag}"] if false_prefix else []
        elif isinstance(value, list):
            words = [_word(item) for item in value]
            if any(re.match(r"-(?![\d.]+$)", word) for word in words):
                raise InvalidRequestError(f"{name}: no value may start with a dash.", param=name)
            flags += [f"--{flag}", *words]
        elif value is not None:
            flags.append(f"--{flag}={_word(value)}")
    return flags


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
