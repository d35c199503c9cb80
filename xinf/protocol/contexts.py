"""KV contexts: the bodies of their operations, and the replies."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from xinf.protocol.body import Body, ByType
from xinf.protocol.fields import MAX_MESSAGES, MAX_TOOLS, Count, JsonObject, Label
from xinf.protocol.management import Reply
from xinf.protocol.openai import ChatMessage, FunctionTool, SamplingFields, TokenIds

ID_PREFIX = "ctx_"
MAX_RANGES = 1024
MAX_POSITIONS = 2**16
_FLOAT32_MAX = 3.4e38


def _check_name(name: str) -> str:
    if name.startswith(ID_PREFIX):
        raise ValueError(f"only an id starts with {ID_PREFIX}")
    return name


def _check_range(bounds: list[int]) -> list[int]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range is [start, end], and this one ends before it starts: {bounds}")
    return bounds


ContextName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,127}$"), AfterValidator(_check_name)
]
IdleTimeout = Annotated[float, Field(gt=0, le=86_400)]
Position = Annotated[int, Field(gt=-(2**31), lt=2**31)]
Range = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]],
    Field(min_length=2, max_length=2),
    AfterValidator(_check_range),
]
Embedding = Annotated[
    list[Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]], Field(fail_fast=True)
]


class CreateContext(Body):
    model: Label
    adapter: Label | None = None
    name: ContextName | None = None
    idle_timeout: IdleTimeout = 600


class ForkContext(Body):
    name: ContextName | None = None
    idle_timeout: IdleTimeout | None = None  # without it, the parent's


class AppendToContext(Body):
    text: str | None = None
    tokens: TokenIds | None = None
    messages: list[ChatMessage] = Field(
        default=[], min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: list[Annotated[FunctionTool, ByType("function")]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    chat_template_kwargs: JsonObject = Field(default={})
    add_generation_prompt: bool | None = None  # without it: after a user's or a tool's message

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        given = self.model_fields_set
        if len(given & {"text", "tokens", "messages"}) != 1:
            raise self.fault("text", "send exactly one of text, tokens and messages")
        if not self.messages:
            for name in sorted(given - {"text", "tokens"}):
                raise self.fault(name, "it goes with messages")
        return self


class GenerateInContext(SamplingFields):
    max_tokens: Count | None = None
    logprobs: bool = False


class ForwardContext(Body):
    tokens: TokenIds = Field(default=[])
    embeddings: list[Embedding] = Field(default=[], fail_fast=True)
    positions: list[Position] = Field(
        default=[-1], min_length=1, max_length=MAX_POSITIONS, fail_fast=True
    )
    top_k: int = Field(default=0, ge=0, lt=2**31)
    token_ids: TokenIds = Field(default=[])
    hidden_state: bool = False

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.tokens and self.embeddings:
            raise self.fault("embeddings", "send these or tokens, not both")
        return self


class TruncateContext(Body):
    length: Position


class MaskContext(Body):
    hide: list[Range] = Field(default=[], max_length=MAX_RANGES, fail_fast=True)
    show: list[Range] = Field(default=[], max_length=MAX_RANGES, fail_fast=True)
    drop: bool = False  # what `hide` names

    @model_validator(mode="after")
    def _check_drop(self) -> Self:
        if self.drop and "hide" not in self.model_fields_set:
            raise self.fault("drop", "it applies to the ranges in hide, so give those")
        return self


class ContextDescription(Reply):
    id: str
    object: Literal["context"] = "context"
    model: str
    adapter: str | None
    name: str | None
    idle_timeout: float
    length: int
    computed_tokens: int  # that went through the model for this context alone
    hidden: list[tuple[int, int]]
    dropped: list[tuple[int, int]]


class ContextList(Reply):
    object: Literal["list"] = "list"
    data: list[ContextDescription]


class ContextWithTokens(ContextDescription):
    tokens: list[int]  # its last: those that an append added, or all of them


class TokenLogprob(Reply):
    token: int
    logprob: float


class PositionOutput(Reply):
    """The log probabilities are of the token after this position."""

    position: int
    top: list[TokenLogprob]
    logprobs: list[float]  # of `token_ids`
    hidden_state: list[float]


class Forwarded(ContextDescription):
    outputs: list[PositionOutput]


class ContextDeleted(Reply):
    id: str
    deleted: Literal[True] = True
