"""A model family in Xinference's JSON, in any of its shapes, and the models that it lists.

A spec has one `quantization` or several `quantizations`. Its source is given in its own fields,
or under `model_src` for each hub. An audio family is its own one spec.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from xinf.model.files import AUTO, is_gguf
from xinf.model.spec import GGUF, Hub, ModelSpec
from xinf.protocol.body import Body
from xinf.protocol.management import ModelType

HUB_ID = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,199}"
_SIZE = r"^[0-9]{1,6}([._][0-9]{1,6})?$"


def _size(value: object) -> int | str:
    if not re.fullmatch(_SIZE, text := str(value)):
        raise ValueError('a size looks like 7, 0.5 or "0_5"')
    return int(text) if text.isdigit() else text.replace(".", "_")


Size = Annotated[
    int | str,
    PlainValidator(_size),
    WithJsonSchema({"type": ["number", "string"], "minimum": 0, "pattern": _SIZE}),
]
Word = Annotated[str, Field(pattern=f"^{_WORD}$")]
Line = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]*$")]
FileName = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00-\x1f]*\.(gguf|GGUF)$")]
Marker = Annotated[str, Field(min_length=1, max_length=1024)]
Lines = Annotated[tuple[Line, ...], Field(max_length=256, fail_fast=True)]
Format = Literal["pytorch", "ggufv2", "gptq", "awq", "fp8", "fp4", "bnb", "mlx"]
Length = Annotated[int, Field(ge=2, lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
# An ability that xinf lacks is kept, but not offered.
Ability = Literal[
    "generate", "chat", "tools", "reasoning", "hybrid", "vision", "audio", "omni", "embed"
]
ListedHub = Hub | Literal["csghub"]

# Xinference's files have both kinds. Registering says which of the second were given.
Remark = Annotated[Any, Field(exclude=True, description="Describes the model, and is not kept.")]
_UNUSED = "Asks for what xinf does not do."
Unused = Annotated[Any, Field(exclude=True, description=_UNUSED)]


class _Entry(Body):
    model_config = ConfigDict(strict=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Any) -> Any:
        """Xinference's form saves the fields that were left empty."""
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value != ""}
        return data

    def unused(self) -> set[str]:
        fields = type(self).model_fields
        given = (name for name in self.model_fields_set if getattr(self, name))
        return {name for name in given if fields[name].description == _UNUSED}


class Source(_Entry):
    """Where a model's files are. `{quantization}` in an id or a file's name stands for each one."""

    model_id: Line | None = None
    model_revision: Annotated[str, Field(pattern=f"^{_WORD}(/{_WORD})*$")] | None = None
    model_uri: Annotated[str, Field(pattern=r"^(file://)?/[^\x00-\x1f]*$")] | None = None
    quantizations: Lines = ()
    model_file_name_template: FileName | None = None
    model_file_name_split_template: Line | None = None
    quantization_parts: dict[str, Lines] = Field(default_factory=dict)

    model_metadata: Remark = None
    model_metadata_by_quantization: Remark = None
    multimodal_projector: Unused = None
    multimodal_projectors: Remark = None  # a projector is found by its name
    draft_model_id: Unused = None
    draft_model_revision: Unused = None
    draft_model_file_name_template: Unused = None
    draft_quantizations: Unused = None

    def gguf(self, quantization: str) -> str:
        """As in `HubRepo`. Without a template, the names of the files show which one it is."""
        template, parts = self.model_file_name_template, self.quantization_parts.get(quantization)
        if parts and self.model_file_name_split_template:
            template = self.model_file_name_split_template.replace("{part}", parts[0])
        if template:
            return template.replace("{quantization}", quantization)
        return AUTO if quantization == "none" else quantization


@dataclass(frozen=True, slots=True)
class Variant:
    """One size, format and quantization of a family, from one place."""

    format: str
    size: int | str | None  # in billions; "0_5" is 0.5
    quantization: str
    hub: str
    id: str | None
    revision: str | None
    path: str | None  # on the server, in place of a download
    gguf: str | None  # as in `HubRepo`

    def describe(self) -> dict[str, Any]:
        """As a spec of its own."""
        size = {} if self.size is None else {"model_size_in_billions": self.size}
        return {
            "model_format": self.format,
            **size,
            "quantization": self.quantization,
            "model_hub": self.hub,
            "model_id": self.id,
            "model_revision": self.revision,
            "model_uri": self.path,
            "model_file_name_template": self.gguf if is_gguf(self.gguf or "") else None,
        }


class Spec(Source):
    """One size and format of a family."""

    model_format: Format = "pytorch"
    model_size_in_billions: Size | None = None
    quantization: Line | None = None
    model_hub: ListedHub = "huggingface"
    model_src: dict[ListedHub, Source] = Field(default_factory=dict)

    implied_quantizations: ClassVar[tuple[str, ...]] = ("none",)

    def each_variant(self) -> Iterator[Variant]:
        for hub, source in self._sources():
            for quantization in self._quantizations(source):
                yield Variant(
                    self.model_format,
                    self.model_size_in_billions,
                    quantization,
                    hub,
                    source.model_id and source.model_id.replace("{quantization}", quantization),
                    source.model_revision,
                    source.model_uri and source.model_uri.removeprefix("file://"),
                    source.gguf(quantization) if self.model_format == GGUF else None,
                )

    def _sources(self) -> list[tuple[str, Source]]:
        return [*self.model_src.items()] or [(self.model_hub, self)]

    def _quantizations(self, source: Source) -> tuple[str, ...]:
        own = (self.quantization,) if self.quantization else self.implied_quantizations
        return source.quantizations or self.quantizations or own

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.quantization and self.quantizations:
            raise self.fault("quantization", "give this or quantizations, not both")
        if self.model_src and (self.model_id or self.model_uri):
            raise self.fault("model_src", "give this, or a model_id or model_uri beside it")
        for hub, source in self._sources():
            at = f"model_src.{hub}." if self.model_src else ""
            if not (source.model_id or source.model_uri):
                raise self.fault(f"{at}model_id", "give an id on the hub, or a path as model_uri")
            if not (quantizations := self._quantizations(source)):
                raise self.fault(f"{at}quantizations", 'give at least one, such as "none"')
            if source.model_uri is None and source.model_id is not None:
                ids = {source.model_id.replace("{quantization}", each) for each in quantizations}
                if wrong := next((each for each in ids if not re.fullmatch(HUB_ID, each)), None):
                    raise self.fault(f"{at}model_id", f"{wrong!r:.80} is not like 'owner/name'")
        return self


class LLMSpec(Spec):
    """One size and format of a family."""

    model_format: Format
    model_size_in_billions: Size
    activated_size_in_billions: Size | None = None

    implied_quantizations = ()


class Family(_Entry):
    """Models of one kind that share a name, and differ in size, format or quantization."""

    kind: ClassVar[ModelType]
    served_abilities: ClassVar[frozenset[str]]

    version: Literal[1, 2] = 2
    model_name: Word
    model_description: Annotated[str, Field(max_length=10_000)] = ""
    model_ability: Lines = ()
    model_family: Line | None = None  # the family that it derives from

    architectures: Remark = None
    model_type: Remark = None
    featured: Remark = None
    updated_at: Remark = None
    is_builtin: Remark = None
    is_built_in: Remark = None
    cache_config: Unused = None
    virtualenv: Unused = None

    @property
    @abstractmethod
    def specs(self) -> tuple[Spec, ...]: ...

    @abstractmethod
    def completing(self, spec: ModelSpec) -> ModelSpec:
        """With what the family knows of all its models."""

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """The first is the default."""
        return tuple(variant for spec in self.specs for variant in spec.each_variant())

    def describe(self) -> dict[str, Any]:
        """With a spec for each variant, as Xinference gives it. It can be registered again."""
        specs = [variant.describe() for variant in self.variants]
        return self.model_dump(mode="json", exclude={"model_specs"}) | {"model_specs": specs}

    def left_out(self) -> set[str]:
        """What the file asks for that xinf does not do."""
        sources = (source for spec in self.specs for source in spec.model_src.values())
        fields = {name for each in (self, *self.specs, *sources) for name in each.unused()}
        abilities = set(self.model_ability) - self.served_abilities
        return fields | {f"the {ability} ability" for ability in abilities}


class LLMFamily(Family):
    """Language models."""

    kind = "LLM"
    served_abilities = frozenset({"generate", "chat", "tools", "reasoning", "hybrid", "vision"})

    version: Literal[1, 2]
    model_lang: Lines
    model_ability: tuple[Ability, ...] = Field(max_length=16)
    context_length: Length | None = None
    model_specs: tuple[LLMSpec, ...] = Field(min_length=1, max_length=1024, fail_fast=True)

    chat_template: str | None = None
    stop: tuple[Marker, ...] = Field((), max_length=64)
    stop_token_ids: tuple[TokenId, ...] = Field((), max_length=256)
    reasoning_start_tag: Marker | None = None
    reasoning_end_tag: Marker | None = None
    tool_parser: Line | None = None

    prompt_style: Unused = None

    @property
    def specs(self) -> tuple[Spec, ...]:
        return self.model_specs

    def completing(self, spec: ModelSpec) -> ModelSpec:
        start, end = self.reasoning_start_tag, self.reasoning_end_tag
        return replace(
            spec,
            context_length=self.context_length,
            languages=self.model_lang,
            # In place of a template, Xinference allows the name of the family whose own it is.
            chat_template=self.chat_template if "{" in (self.chat_template or "") else None,
            stop=self.stop,
            stop_token_ids=frozenset(self.stop_token_ids),
            reasoning_tags=(start, end) if start and end else None,
            tool_parser=self.tool_parser,
        )

    @model_validator(mode="after")
    def _check_tags(self) -> Self:
        if bool(self.reasoning_start_tag) != bool(self.reasoning_end_tag):
            missing = "reasoning_end_tag" if self.reasoning_start_tag else "reasoning_start_tag"
            raise self.fault(missing, "give both reasoning tags, or neither")
        return self


class _EncoderFamily(Family):
    language: Lines
    max_tokens: Length | None = None
    model_specs: tuple[Spec, ...] = Field(min_length=1, max_length=1024, fail_fast=True)

    @property
    def specs(self) -> tuple[Spec, ...]:
        return self.model_specs

    def completing(self, spec: ModelSpec) -> ModelSpec:
        return replace(spec, context_length=self.max_tokens, languages=self.language)


class EmbeddingFamily(_EncoderFamily):
    """Models that turn a text into a vector."""

    kind = "embedding"
    served_abilities = frozenset({"embed"})

    dimensions: Annotated[int, Field(ge=1, lt=2**31)]


class RerankFamily(_EncoderFamily):
    """Models that score a document for a query."""

    kind = "rerank"
    served_abilities = frozenset({"rerank"})

    type: Remark = None


class AudioFamily(Family, Spec):
    """One model that turns speech into text."""

    kind = "audio"
    served_abilities = frozenset({"audio2text"})

    multilingual: bool
    model_lang: Lines = ()

    engine: Remark = None
    cache_name: Remark = None
    language: Remark = None
    default_model_config: Unused = None
    default_transcription_config: Unused = None

    @property
    def specs(self) -> tuple[Spec, ...]:
        return (self,)

    def completing(self, spec: ModelSpec) -> ModelSpec:
        return replace(spec, languages=self.model_lang)

    def describe(self) -> dict[str, Any]:
        own = self.model_dump(mode="json", exclude=set(Spec.model_fields))
        return own | self.variants[0].describe()


FAMILIES: dict[ModelType, type[Family]] = {
    each.kind: each for each in (LLMFamily, EmbeddingFamily, RerankFamily, AudioFamily)
}


def kind_by_shape(entry: object) -> ModelType:
    """A family's JSON does not name its kind, but each kind has fields of its own."""
    fields = entry if isinstance(entry, dict) else {}
    if "multilingual" in fields:
        return "audio"
    if "dimensions" in fields:
        return "embedding"
    return "rerank" if "language" in fields and "model_lang" not in fields else "LLM"
