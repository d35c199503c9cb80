"""Xinference's client sends a call's further arguments as JSON, in a field named `kwargs`."""

from typing import Any

from pydantic_core import from_json

from xinf.protocol.body import Body


def unpack_kwargs(data: Any) -> Any:
    """The same fields, side by side. One that is also set outside `kwargs` keeps that value."""
    if not isinstance(data, dict) or data.get("kwargs") is None:
        return data
    try:
        further = from_json(data["kwargs"])
    except (TypeError, ValueError):
        further = False
    if not isinstance(further, dict | None):
        raise Body.fault("kwargs", "should be a string that holds a JSON object")
    outer = {name: value for name, value in data.items() if name != "kwargs" and value is not None}
    return (further or {}) | outer
