"""The kinds of field that the generation dialects share, and their limits."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 256
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOOLS = 512
MAX_SCHEMA_CHARS = 2**18
MAX_SCHEMA_DEPTH = 64


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def text_as_part(content: Any, kind: str = "text") -> Any:
    return [{"type": kind, "text": content}] if isinstance(content, str) else content


def _dumped(value: dict[str, Any]) -> str:
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    except ValueError:
        raise ValueError("numbers should be finite") from None


def _check_numbers(value: dict[str, Any]) -> dict[str, Any]:
    _dumped(value)
    return value


def _check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(_dumped(schema))) > MAX_SCHEMA_CHARS:
        raise ValueError(f"a schema may have {MAX_SCHEMA_CHARS} characters, and this has {size}")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
        if not level:
            return schema
    raise ValueError(f"a schema may be nested {MAX_SCHEMA_DEPTH} levels deep, and this is deeper")


Label = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Probability = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]  # 0 and -1 both turn it off
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(listed, json_schema_input_type=str | list[str]),
]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Detail = Literal["auto", "low", "high", "original"]
ToolName = Annotated[str, Field(max_length=128, pattern=r"^[\w.-]+$")]
JsonObject = Annotated[dict[str, Any], AfterValidator(_check_numbers)]
Schema = Annotated[dict[str, Any], AfterValidator(_check_schema)]

# A label for the caller's records, a hint that a cache keyed by content has no use for, or a part
# of an earlier reply that clients send back with the rest.
Inert = Annotated[Any, Field(description="Accepted, and has no effect.", exclude=True)]
