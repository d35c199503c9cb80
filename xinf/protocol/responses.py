"""The request body of OpenAI's Responses API."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from xinf.protocol.body import Body, ByType
from xinf.protocol.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Detail,
    Effort,
    Inert,
    Label,
    Probability,
    Schema,
    Temperature,
    ToolName,
    text_as_part,
)
from xinf.protocol.openai import Function, NamedSchema, PlainFormat


class TextPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Inert = None
    logprobs: Inert = None
    parsed: Inert = None
    prompt_cache_breakpoint: Inert = None


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"
    prompt_cache_breakpoint: Inert = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"file_id": ()}


_FEW = Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)
_text_as_part = partial(text_as_part, kind="input_text")
Texts = Annotated[
    list[Annotated[TextPart, ByType()]],
    _FEW,
    BeforeValidator(_text_as_part, json_schema_input_type=str | list[TextPart]),
]
Content = Annotated[
    list[Annotated[TextPart | ImagePart, ByType()]],
    _FEW,
    BeforeValidator(_text_as_part, json_schema_input_type=str | list[TextPart | ImagePart]),
]


class _Item(Body):
    id: Inert = None
    status: Inert = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Inert = None


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Texts = Field(default=[])
    summary: Texts = Field(default=[])  # read if there is no content
    encrypted_content: Inert = None  # another server's: xinf sends its reasoning in the clear


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Inert = None


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class OutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content
    name: Inert = None
    namespace: Inert = None


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | OutputItem


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: Inert = None  # every tool is shown to the model


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Body):
    """It takes free text, not JSON."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat(type="text")
    defer_loading: Inert = None


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, ByType()]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class HostedTool(Body):
    """One that OpenAI's servers would run. Agents offer these unasked, so they are skipped."""

    model_config = ConfigDict(extra="ignore")

    type: Literal[
        "code_interpreter",
        "file_search",
        "image_generation",
        "mcp",
        "tool_search",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: ToolName


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, ByType()] = PlainFormat(type="text")

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Inert = None  # the reply has all of the reasoning

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "context": ("auto",),
        "mode": ("standard",),
    }


# Each is about something that a reply from xinf never has.
Includable = Literal[
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]


def _text_as_item(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseRequest(Body):
    model: Label
    input: Annotated[
        list[Annotated[Item, ByType("message")]],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_text_as_item, json_schema_input_type=str | list[Item]),
    ] = Field(default=[])
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool = True
    stream: bool = False

    max_output_tokens: Count | None = None
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Annotated[FunctionTool | CustomTool | Namespace | HostedTool, ByType()]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedChoice | AllowedChoice, ByType()
    ] = "auto"
    parallel_tool_calls: bool = True

    metadata: dict[Label, Annotated[str, Field(max_length=512)]] = Field(default={}, max_length=16)
    include: list[Includable] = Field(default=[], max_length=16)
    client_metadata: Inert = None
    max_tool_calls: Inert = None  # it counts hosted tools only
    prompt_cache_key: Inert = None
    prompt_cache_retention: Inert = None
    safety_identifier: Inert = None
    user: Inert = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "service_tier": ("auto", "default"),
        "stream_options": ({}, {"include_obfuscation": False}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
