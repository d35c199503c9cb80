"""Reading model families: the built-in ones, which have a file each, and those that users write.

`python -m xinf.model.catalog` prints the JSON Schema of a family.
"""

import json
from collections.abc import Mapping
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from xinf.errors import InvalidRequestError
from xinf.model.family import FAMILIES, Family, kind_by_shape
from xinf.protocol.body import explain
from xinf.protocol.management import ModelType

MAX_FAMILIES = 1000  # in one document


@cache
def builtin_families() -> Mapping[str, Family]:
    """Every family in a `families` folder under this package, by lower-case name."""
    paths = sorted(Path(__file__).parent.glob("*/families/*.json"))
    families = [_parse_family(from_json(path.read_bytes()), (path.name,)) for path in paths]
    return {family.model_name.lower(): family for family in families}


def parse_families(document: str, kind: ModelType | None = None) -> list[Family]:
    """One family or an array of them, from a user. The error names the line or field at fault."""
    try:
        found = from_json(document.removeprefix("\ufeff"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"model: not valid JSON: {error}.", param="model") from None
    if not isinstance(found, list):
        return [_parse_family(found, ("model",), kind)]
    if not 0 < len(found) <= MAX_FAMILIES:
        raise InvalidRequestError(
            f"model: an array holds from 1 to {MAX_FAMILIES} families, and this has {len(found)}.",
            param="model",
        )
    families: dict[str, Family] = {}
    for index, entry in enumerate(found):
        family = _parse_family(entry, ("model", index), kind)
        if families.setdefault(family.model_name.lower(), family) is not family:
            param = f"model[{index}].model_name"
            raise InvalidRequestError(f"{param}: {family.model_name} comes twice.", param=param)
    return list(families.values())


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | TypeAdapter(reduce(or_, FAMILIES.values())).json_schema(), indent=2)


def _parse_family(
    entry: Any, place: tuple[str | int, ...], kind: ModelType | None = None
) -> Family:
    """Without a `kind`, its shape decides."""
    shown = kind_by_shape(entry)
    # An embedder that lacks its dimensions looks like a reranker, and should hear what it lacks.
    if kind and shown not in (kind, "LLM") and (kind, shown) != ("embedding", "rerank"):
        raise InvalidRequestError(
            f"model_type: this family has the fields of the type {shown}, not {kind}. Register it "
            f"with --model-type {shown}.",
            param="model_type",
        )
    try:
        return FAMILIES[kind or shown].model_validate(entry)
    except ValidationError as error:
        finding = error.errors()[0]
        path = [part for part in finding["loc"] if part != "[key]"]
        raise explain({**finding, "loc": (*place, *path)}) from None


if __name__ == "__main__":
    print(json_schema())
