"""What all request bodies share: nulls mean "unset", and nothing is silently ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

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
        known = _names_of(cls)
        for name in list(given):
            if name in cls.unsupported:
                if given.pop(name) not in cls.unsupported[name]:
                    advice = "this value is not supported; leave the field out"
                    raise PydanticCustomError("unsupported_parameter", advice, {"field": name})
            elif name not in known and cls.model_config["extra"] == "forbid":
                near = get_close_matches(name[:80], known, n=1)
                advice = f"unknown field; {f'the nearest is {near[0]}' if near else 'leave it out'}"
                raise PydanticCustomError("unknown_parameter", advice, {"field": name})
        return given

    @staticmethod
    def fault(field: str, advice: str) -> PydanticCustomError:
        """For a validator of the whole object to raise, when one field is to blame."""
        return PydanticCustomError("conflict", advice, {"field": field})


@cache
def _names_of(body: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


@dataclass(frozen=True)
class ByType:
    """Annotates a union of bodies that their `type` tells apart. It may have `Literal` words too.

    pydantic's own tagged unions write the tag into an error's path, which then names no field.
    """

    default: str | None = None  # for an object with no `type`

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        kinds: dict[str, type[Body]] = {}
        words: list[str] = []
        for member in get_args(union) or [union]:
            if isinstance(member, type) and issubclass(member, Body):
                kinds |= dict.fromkeys(get_args(member.model_fields["type"].annotation), member)
            else:
                words += get_args(member)

        def choose(value: Any) -> Any:
            if value in words:
                return value
            if not isinstance(value, dict):
                raise ValueError(f"input should be {' or '.join([*words, 'a JSON object'])}")
            tag = value.get("type") or self.default
            if not isinstance(tag, str) or tag not in kinds:
                advice = f"{tag!r:.40} is not supported here; use {', '.join(kinds)}"
                raise PydanticCustomError("unsupported_parameter", advice, {"field": "type"})
            return kinds[tag].model_validate(value)

        return core_schema.no_info_before_validator_function(choose, handler(union))


def explain(finding: Mapping[str, Any]) -> InvalidRequestError:
    """Turn one of pydantic's findings into a sentence that starts with the field's path."""
    path, code = list(finding["loc"]), None
    if finding["type"] in ("unknown_parameter", "unsupported_parameter", "conflict"):
        path.append(finding["ctx"]["field"])
    if finding["type"] in ("unknown_parameter", "unsupported_parameter"):
        code = finding["type"]
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p:.80}" for p in path).lstrip(".")

    problem = finding["msg"].removeprefix("Value error, ")
    if isinstance(finding["input"], str | int | float):
        problem += f", got {finding['input']!r:.80}"
    message = f"{param or 'body'}: {problem[0].lower()}{problem[1:]}."
    return InvalidRequestError(message, param=param or None, code=code)
