"""The bodies of `/v1/embeddings` and `/v1/rerank`, as OpenAI, Cohere, Jina and Xinference send."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from xinf.protocol.body import Body
from xinf.protocol.fields import Inert, Label, listed
from xinf.protocol.kwargs import unpack_kwargs

MAX_INPUTS = 2048  # OpenAI's limit
MAX_DOCUMENTS = 10_000  # Cohere's, which also bounds the chunks

Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]


def _as_texts(value: Any) -> Any:
    first = value[0] if isinstance(value, list) and value else None
    if type(first[0] if isinstance(first, list) and first else first) is int:
        raise ValueError(
            "token ids are not taken, since they would be read as this model's own; send text, "
            "which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
        )
    return listed(value)


def _as_bool(value: Any) -> Any:
    """Xinference takes these as strings too, and RAGFlow sends them so."""
    return value == "true" if value in ("true", "false") else value


Flag = Annotated[
    bool, BeforeValidator(_as_bool, json_schema_input_type=bool | Literal["true", "false"])
]


class _EncoderRequest(Body):
    model: Label
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1: the most
    request_id: Label | None = None  # a name to abort it by
    user: Inert = None

    @model_validator(mode="after")
    def _check_truncation(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise self.fault("truncate_prompt_tokens", "should be 1 or more, or -1 for the most")
        if self.truncate is False and self.truncate_prompt_tokens:
            raise self.fault("truncate", "false contradicts truncate_prompt_tokens")
        return self


class EmbeddingRequest(_EncoderRequest):
    input: Annotated[
        list[Text],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_texts, json_schema_input_type=Text | list[Text]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt_name: Label | None = None
    input_type: (
        Literal["query", "search_query", "document", "search_document", "passage"] | None
    ) = None
    normalize_embeddings: bool = True

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"return_sparse": (False,)}

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.prompt_name and self.input_type:
            raise self.fault("input_type", "give this or prompt_name, not both")
        return self


class RerankRequest(_EncoderRequest):
    query: Text
    documents: list[Any] = Field(min_length=1, max_length=MAX_DOCUMENTS)  # texts, or objects
    rank_fields: list[Label] = Field(default=["text"], min_length=1, max_length=32)
    top_n: Positive | None = None
    return_documents: Flag = False
    max_tokens_per_doc: Positive | None = None
    max_chunks_per_doc: Positive = 1
    return_len: Inert = None  # the counts are always returned

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"priority": (0,)}

    @property
    def texts(self) -> tuple[str, ...]:
        """What is scored of each document."""
        return tuple(each if isinstance(each, str) else self._text(each) for each in self.documents)

    def _text(self, document: dict[str, str]) -> str:
        if len(self.rank_fields) == 1:
            return document[self.rank_fields[0]]
        return "\n".join(f"{name}: {document[name]}" for name in self.rank_fields)

    @model_validator(mode="before")
    @classmethod
    def _unpack_kwargs(cls, data: Any) -> Any:
        return unpack_kwargs(data)

    @field_validator("rank_fields")
    @classmethod
    def _drop_repeats(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _check_documents(self) -> Self:
        for index, document in enumerate(self.documents):
            if isinstance(document, str):
                continue
            fields = document if isinstance(document, dict) else {}
            for name in self.rank_fields:
                if not isinstance(fields.get(name), str):
                    advice = f"should be a string, or an object with a string as its {name!r:.80}"
                    raise self.fault(f"documents[{index}]", advice)
        if len(self.documents) * self.max_chunks_per_doc > MAX_DOCUMENTS:
            advice = f"this times the number of documents may be {MAX_DOCUMENTS} at most"
            raise self.fault("max_chunks_per_doc", advice)
        return self
