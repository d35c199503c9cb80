"""The request bodies of Anthropic's Messages API."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from xinf.protocol.body import Body, ByType
from xinf.protocol.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Effort,
    Inert,
    JsonObject,
    Label,
    Probability,
    Schema,
    Stops,
    ToolName,
    TopK,
    text_as_part,
)

_FEW = Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)


class _Cacheable(Body):
    cache_control: Inert = None


class TextBlock(_Cacheable):
    type: Literal["text"]
    text: str
    citations: Inert = None
    parsed_output: Inert = None


Texts = Annotated[
    list[Annotated[TextBlock, ByType()]],
    _FEW,
    BeforeValidator(text_as_part, json_schema_input_type=str | list[TextBlock]),
]


class Base64Source(Body):
    type: Literal["base64"]
    media_type: Label
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(_Cacheable):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType()]

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "transformations": ({}, {"oversized_image": "downsize"})
    }


class ThinkingBlock(_Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(_Cacheable):
    type: Literal["redacted_thinking"]
    data: Inert = None  # only Anthropic can read it


class ToolUseBlock(_Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject
    caller: Inert = None


class ToolReference(_Cacheable):
    """What a client's own tool search returns. It loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: ToolName


ResultPart = TextBlock | ImageBlock | ToolReference


class ToolResultBlock(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[ResultPart, ByType()]],
        _FEW,
        BeforeValidator(text_as_part, json_schema_input_type=str | list[ResultPart]),
    ] = Field(default=[])
    is_error: bool = False


Block = (
    TextBlock | ImageBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
)


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[Annotated[Block, ByType()]],
        _FEW,
        BeforeValidator(text_as_part, json_schema_input_type=str | list[Block]),
    ]


class ClientTool(_Cacheable):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Schema
    input_examples: list[JsonObject] = Field(default=[], max_length=32)
    strict: bool = False
    defer_loading: bool = False  # hidden from the model until a result refers to it
    eager_input_streaming: Inert = None  # input always is

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"allowed_callers": (["direct"],)}


class OpenChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Body):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    budget_tokens: Count | None = None


class SchemaFormat(Body):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class ThinkingTurns(Body):
    type: Literal["thinking_turns"]
    value: Count


class AllTurns(Body):
    type: Literal["all"]


class ClearThinking(Body):
    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Literal["all"] | AllTurns | ThinkingTurns, ByType()] = ThinkingTurns(
        type="thinking_turns", value=1
    )


class ContextManagement(Body):
    edits: list[Annotated[ClearThinking, ByType()]] = Field(default=[], max_length=1)


class CountRequest(_Cacheable):
    """All that goes into the prompt."""

    model: Label
    system: Texts = Field(default=[])
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[ClientTool, ByType("custom")]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[OpenChoice | NamedChoice, ByType()] = OpenChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    metadata: Inert = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "container": (),
        "inference_geo": (),
        "mcp_servers": ([],),
        "safeguards": ([],),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
    }


class MessageRequest(CountRequest):
    max_tokens: Count
    stream: bool = False
    stop_sequences: Stops = Field(default=[])
    temperature: Probability = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0


class TokenCount(Body):
    input_tokens: int
