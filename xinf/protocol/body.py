"""What all request bodies share: nulls mean "unset", and nothing is silently ignored."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from xinf.errors import InvalidRequestError


class Body(BaseModel):
    """A JSON object from a client. An unknown field is refused by name."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, protected_namespaces=()
    )

    # Fields of other servers that xinf cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate parsed JSON. Raises an `InvalidRequestError` that names the first bad field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise explain(error.errors()[0], known=list(cls.model_fields)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in given and given.pop(name) not in neutral:
                raise InvalidRequestError(
                    f"{name}: this value is not supported. Leave the field out.",
                    param=name,
                    code="unsupported_parameter",
                )
        return given


def explain(error: ErrorDetails, known: list[str]) -> InvalidRequestError:
    """Turn one of pydantic's findings into a sentence that starts with the field's path."""
    path = error["loc"]
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p:.80}" for p in path).lstrip(".")
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        near = get_close_matches(param, known, n=1) if len(path) == 1 else []
        advice = f"Did you mean {near[0]}?" if near else "Leave it out."
        message = f"{param}: unknown field. {advice}"
        return InvalidRequestError(message, param=param, code="unknown_parameter")

    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        problem = "Input should be a JSON object"
    if isinstance(error["input"], str | int | float):
        problem += f", got {error['input']!r:.80}"
    message = f"{param or 'body'}: {problem[0].lower()}{problem[1:]}."
    return InvalidRequestError(message, param=param or None)
