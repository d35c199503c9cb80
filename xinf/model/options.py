"""Reads a launch's engine options into a dataclass, and names the one that is wrong."""

import re
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from xinf.errors import InvalidRequestError
from xinf.protocol.body import explain

T = TypeVar("T")

_ALIASES = {"max_model_len": "context_length", "dtype": "torch_dtype"}  # vLLM's names
_DEVICE = re.compile(r"cpu|mps|cuda(:\d{1,3})?")


def parse_options(
    kind: type[T], given: Mapping[str, Any], engine: str, aliases: Mapping[str, str] = {}
) -> T:
    """Every integer among the options is a count, and so positive."""
    known = list(vars(kind)["__dataclass_fields__"])
    if "adapters" in given and "adapters" not in known:
        raise InvalidRequestError(
            f"peft_model_config: the {engine} engine does not load LoRA adapters. Merge the "
            "adapter into the model, or choose another engine.",
            param="peft_model_config",
            code="unsupported_parameter",
        )
    named: dict[str, Any] = {}
    for spelling, value in given.items():
        name = aliases.get(spelling) or _ALIASES.get(spelling, spelling)
        if name not in known:
            raise InvalidRequestError(
                f"{spelling:.80}: unknown engine option. Choose from {', '.join(known)}.",
                param=spelling[:80],
                code="unknown_parameter",
            )
        if named.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name}: set twice, to different values.", param=name)
    try:
        options: T = _adapter(cast(Hashable, kind)).validate_python(named)
    except ValidationError as error:
        raise explain(error.errors()[0]) from None
    for name in named:
        _check_range(name, getattr(options, name))
    return options


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _check_range(name: str, value: object) -> None:
    if type(value) is int and not 0 < value < 2**31:
        raise InvalidRequestError(
            f"{name}: should be from 1 to {2**31 - 1}, got {value!r:.40}.", param=name
        )
    if name == "device" and value is not None and not _DEVICE.fullmatch(str(value)):
        raise InvalidRequestError(
            f"device: should be cpu, mps, cuda or cuda:N, got {value!r:.40}.", param=name
        )
