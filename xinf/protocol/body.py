"""What all request bodies share: nulls mean "unset", and nothing is silently ignored."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from xinf.errors import InvalidRequestError

MAX_FIELDS = 128


class Body(BaseModel):
    """A JSON object from a client. An unknown field is refused by name."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, protected_namespaces=()
    )

    # Fields of other servers that xinf cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("input should be a JSON object")
        if len(data) > MAX_FIELDS:
            raise ValueError(f"an object may have {MAX_FIELDS} fields, and this has {len(data)}")
        given = {name: value for name, value in data.items() if value is not None}
        for name in list(given):
            if name in cls.unsupported:
                if given.pop(name) not in cls.unsupported[name]:
                    advice = "this value is not supported; leave the field out"
                    raise PydanticCustomError("unsupported_parameter", advice, {"field": name})
            elif name not in cls.model_fields and cls.model_config["extra"] == "forbid":
                near = get_close_matches(name[:80], cls.model_fields, n=1)
                advice = f"unknown field; {f'the nearest is {near[0]}' if near else 'leave it out'}"
                raise PydanticCustomError("unknown_parameter", advice, {"field": name})
        return given


def explain(finding: Mapping[str, Any]) -> InvalidRequestError:
    """Turn one of pydantic's findings into a sentence that starts with the field's path."""
    path, code = list(finding["loc"]), None
    if finding["type"] in ("unknown_parameter", "unsupported_parameter"):
        path.append(finding["ctx"]["field"])
        code = finding["type"]
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p:.80}" for p in path).lstrip(".")

    problem = finding["msg"].removeprefix("Value error, ")
    if isinstance(finding["input"], str | int | float):
        problem += f", got {finding['input']!r:.80}"
    message = f"{param or 'body'}: {problem[0].lower()}{problem[1:]}."
    return InvalidRequestError(message, param=param or None, code=code)
