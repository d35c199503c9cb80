"""The form that asks for a transcription or a translation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic_core import from_json

from xinf.protocol.body import Body
from xinf.protocol.fields import Inert, Label, Probability, listed

MAX_UPLOAD_BYTES = 100 * 2**20
MAX_PROMPT_CHARS = 2**16

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]


class TranscriptionForm(Body):
    model_config = ConfigDict(strict=False)  # a form's numbers are text

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "stream": ("false", "False", "0", False),
        "chunking_strategy": ("auto",),
        "include": (),
        "keywords": (),
        "known_speaker_names": (),
        "known_speaker_references": (),
        "languages": (),
    }

    file: Annotated[bytes, WithJsonSchema({"type": "string", "format": "binary"})]
    model: Label
    language: Label | None = Field(None, description="What is spoken. Detected if left out.")
    prompt: str = Field("", max_length=MAX_PROMPT_CHARS)
    response_format: ResponseFormat = "json"
    temperature: Probability = 0.0
    timestamp_granularities: Annotated[
        list[Literal["segment", "word"]], BeforeValidator(listed)
    ] = Field(["segment"], description="Also as `timestamp_granularities[]`.")
    request_id: Label | None = None
    user: Inert = None

    @model_validator(mode="wrap")
    @classmethod
    def _unpack_kwargs(cls, data: Any, validate: Any) -> Any:
        """Xinference's client sends its further arguments as one field of JSON."""
        if not isinstance(data, dict) or "kwargs" not in data:
            return validate(data)
        try:
            further = from_json(data["kwargs"]) or {}
        except (TypeError, ValueError):
            further = None
        if not isinstance(further, dict):
            raise cls.fault("kwargs", "should be a JSON object")
        return validate({name: data[name] for name in data if name != "kwargs"} | further)

    @model_validator(mode="after")
    def _check_words_have_a_place(self) -> Self:
        if "word" in self.timestamp_granularities and self.response_format != "verbose_json":
            raise self.fault("timestamp_granularities", "word needs response_format=verbose_json")
        return self
