"""The form that asks for a transcription or a translation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from xinf.protocol.body import Body
from xinf.protocol.fields import Inert, Label, Probability, listed
from xinf.protocol.kwargs import unpack_kwargs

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

    @model_validator(mode="before")
    @classmethod
    def _unpack_kwargs(cls, data: Any) -> Any:
        return unpack_kwargs(data)

    @model_validator(mode="after")
    def _check_words_have_a_place(self) -> Self:
        if "word" in self.timestamp_granularities and self.response_format != "verbose_json":
            raise self.fault("timestamp_granularities", "word needs response_format=verbose_json")
        return self
