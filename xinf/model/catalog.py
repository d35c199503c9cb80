"""The built-in model families: one JSON file each, in Xinference's format."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Variant(_Entry):
    """One size, format and quantization of a family."""

    model_format: str
    model_size_in_billions: int | str  # "0_5" is 0.5
    quantization: str
    model_hub: Literal["huggingface"] = "huggingface"
    model_id: str
    model_revision: str | None = None


class Family(_Entry):
    version: Literal[2]
    model_name: str
    model_description: str
    model_lang: tuple[str, ...]
    model_ability: tuple[str, ...]
    model_specs: tuple[Variant, ...] = Field(min_length=1)  # the first is the default
    chat_template: str | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()


@cache
def builtin_families() -> Mapping[str, Family]:
    """Every family in a `families` folder under this package, by lower-case name."""
    paths = sorted(Path(__file__).parent.glob("*/families/*.json"))
    families = [Family.model_validate_json(path.read_bytes()) for path in paths]
    return {family.model_name.lower(): family for family in families}
