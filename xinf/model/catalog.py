"""Model families in Xinference's JSON format. The built-in ones have one file each."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from xinf.protocol.body import explain

HUB_ID = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}"


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Variant(_Entry):
    """One size, format and quantization of a family."""

    model_format: str
    model_size_in_billions: int | str  # "0_5" is 0.5
    quantization: str
    model_hub: Literal["huggingface"] = "huggingface"
    model_id: Annotated[str, Field(pattern=f"^{HUB_ID}$")] | None = None
    model_revision: Annotated[str, Field(pattern=f"^{_WORD}(/{_WORD})*$")] | None = None
    model_uri: Annotated[str, Field(pattern=r"^(file://)?/[^\x00-\x1f]*$")] | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.model_id is None and self.model_uri is None:
            raise ValueError("give a model_id on the hub, or a folder as model_uri")
        return self


class Family(_Entry):
    version: Literal[2]
    model_name: Annotated[str, Field(pattern=f"^{_WORD}$")]
    model_description: str = ""
    model_lang: tuple[str, ...]
    model_ability: tuple[str, ...]
    model_specs: tuple[Variant, ...] = Field(min_length=1)  # the first is the default
    chat_template: str | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()


def parse_family(document: str) -> Family:
    """A family from a user. The error names the field at fault."""
    try:
        return Family.model_validate_json(document)
    except ValidationError as error:
        finding = error.errors()[0]
        raise explain({**finding, "loc": ("model", *finding["loc"])}) from None


@cache
def builtin_families() -> Mapping[str, Family]:
    """Every family in a `families` folder under this package, by lower-case name."""
    paths = sorted(Path(__file__).parent.glob("*/families/*.json"))
    families = [Family.model_validate_json(path.read_bytes()) for path in paths]
    return {family.model_name.lower(): family for family in families}
