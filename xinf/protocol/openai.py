"""The request bodies of OpenAI's chat and completion routes, with the usual extensions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from xinf.protocol.body import Body, ByType
from xinf.protocol.fields import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    Detail,
    Effort,
    Inert,
    JsonObject,
    Label,
    Probability,
    Schema,
    Stops,
    Temperature,
    ToolName,
    TopK,
    listed,
    text_as_part,
)

MAX_TOKEN_IDS = 1024  # in `logit_bias` and in `stop_token_ids`
MAX_CHOICES = 128  # prompts times `n`
MAX_TOP_LOGPROBS = 20
MAX_PATTERN_LENGTH = 2**14
MAX_OPTIONS = 1024  # of a choice, and the characters of each


def _parsed(value: Any) -> Any:
    """Xinference and vLLM also take some objects as the text of their JSON."""
    return from_json(value) if isinstance(value, str) else value


Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Pattern = Annotated[str, Field(min_length=1, max_length=MAX_PATTERN_LENGTH)]
Options = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_OPTIONS)]],
    Field(min_length=1, max_length=MAX_OPTIONS),
]
_OR_ITS_TEXT = BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)


class StreamOptions(Body):
    include_usage: bool = False

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "include_obfuscation": (False,),
        "continuous_usage_stats": (False,),
    }


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class NamedSchema(Body):
    schema_: Schema = Field(default={}, alias="schema")
    name: Label | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuredOutputs(Body):
    """vLLM's spelling."""

    json_: Annotated[Schema, _OR_ITS_TEXT] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: Options | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }


class SamplingFields(Body):
    """How to generate, whatever is continued."""

    stream: bool = False
    request_id: Label | None = None  # a name to abort it by
    max_tokens: int | None = Field(default=None, ge=0, lt=2**63)  # 0 only to score a prompt
    stop: Stops = Field(default=[])
    stop_token_ids: Annotated[
        list[TokenId],
        Field(max_length=MAX_TOKEN_IDS),
        BeforeValidator(listed, json_schema_input_type=int | list[int]),
    ] = Field(default=[])
    ignore_eos: bool = False

    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default={})

    response_format: Annotated[PlainFormat | SchemaFormat, ByType()] = PlainFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Annotated[Schema, _OR_ITS_TEXT] | None = None
    guided_regex: Pattern | None = None
    guided_choice: Options | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "cache_salt": (),
        "guided_grammar": (),
    }

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_token_ids(cls, bias: Any) -> Any:
        if isinstance(bias, dict):
            if len(bias) > MAX_TOKEN_IDS:
                raise ValueError(f"at most {MAX_TOKEN_IDS} tokens may be biased, not {len(bias)}")
            for key in bias:
                if not (key.isascii() and key.isdigit() and len(key) < 10):
                    raise ValueError(f"keys should be token ids, and {key!r:.40} is not one")
        return bias


class GenerationBody(SamplingFields):
    """The fields that chat and completions share."""

    model: Label
    lora_name: Label | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_completion_tokens: Count | None = None  # the newer name of `max_tokens`, which wins
    stream_options: StreamOptions = StreamOptions()
    user: Inert = None
    safety_identifier: Inert = None
    prompt_cache_key: Inert = None
    stream_interval: Inert = None  # Xinference's. Chunks are cut by time here


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Inert = None
    prompt_cache_breakpoint: Inert = None


class ImageUrl(Body):
    url: str
    detail: Detail = "auto"


def _url_as_object(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl, BeforeValidator(_url_as_object, json_schema_input_type=str | ImageUrl)
    ]
    cache_control: Inert = None
    prompt_cache_breakpoint: Inert = None


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Inert = None


class PastCall(Body):
    type: Literal["function"] = "function"
    id: str = ""
    function: CalledFunction
    index: Inert = None


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, ByType()]],
        Field(max_length=MAX_CONTENT_PARTS, fail_fast=True),
        BeforeValidator(text_as_part, json_schema_input_type=str | list[TextPart | ImagePart]),
    ] = Field(default=[])  # only an assistant may leave it out
    name: Label | None = None
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name for it
    tool_calls: list[PastCall] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    parsed: Inert = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "annotations": ([],),
        "audio": (),
        "function_call": (),
        "refusal": (),
    }

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant":
            if "content" not in self.model_fields_set:
                raise self.fault("content", f"a {self.role} message needs it")
            for name in ("reasoning_content", "reasoning", "tool_calls"):
                if getattr(self, name):
                    raise self.fault(name, "only an assistant message may have it")
        if self.tool_call_id and self.role != "tool":
            raise self.fault("tool_call_id", "only a tool message may have it")
        return self


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: Schema = Field(default={})
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: ToolName


class NamedChoice(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(Body):
    """All that goes into a chat's prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[FunctionTool, ByType("function")]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedChoice | AllowedChoice, ByType()
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[JsonObject, _OR_ITS_TEXT] = Field(default={})
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _check_prompt_end(self) -> Self:
        if self.add_generation_prompt is self.continue_final_message:
            raise self.fault(
                "add_generation_prompt", "it should be the opposite of continue_final_message"
            )
        if self.continue_final_message and self.messages:
            last = self.messages[-1]
            if last.role != "assistant" or last.tool_calls:
                advice = "the last message should be an assistant's, with no tool calls"
                raise self.fault("continue_final_message", advice)
        return self


class ChatRequest(ChatFields, GenerationBody):
    logprobs: bool = False
    top_logprobs: TopCount = 0
    metadata: Inert = None
    prompt_cache_retention: Inert = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "prediction": (),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise self.fault("top_logprobs", "it needs `logprobs: true`")
        if self.max_tokens == 0:
            raise self.fault("max_tokens", "it should be at least 1")
        return self


_Text = Annotated[str, Field(min_length=1)]
_Ids = Annotated[TokenIds, Field(min_length=1)]
_FEW = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
_Texts = Annotated[list[_Text], _FEW]
_IdLists = Annotated[list[_Ids], _FEW]
_TEXT, _IDS, _TEXTS, _ID_LISTS = (
    TypeAdapter[Any](shape, config=ConfigDict(strict=True))
    for shape in (_Text, _Ids, _Texts, _IdLists)
)


def _read_prompts(prompt: Any) -> Any:
    """The shape is chosen first, so that an error is about the one that was meant."""
    match prompt:
        case [int(), *_]:
            return [_IDS.validate_python(prompt)]
        case [list(), *_]:
            return _ID_LISTS.validate_python(prompt)
        case list():
            return _TEXTS.validate_python(prompt)
    return [_TEXT.validate_python(prompt)]


class CompletionRequest(GenerationBody):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_read_prompts, json_schema_input_type=_Text | _Ids | _Texts | _IdLists),
    ]
    echo: bool = False
    logprobs: TopCount | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "suffix": ("",),
    }

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise self.fault("n", f"prompts times n may be {MAX_CHOICES}, and here it is {choices}")
        if self.max_tokens == 0 and not self.echo:
            raise self.fault("max_tokens", "it should be at least 1, unless `echo` is set")
        return self


class TokenizeRequest(ChatFields):
    model: Label
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise self.fault("prompt", "send either it or messages")
        if (
            self.messages
            and self.add_special_tokens
            and "add_special_tokens" in self.model_fields_set
        ):
            raise self.fault("add_special_tokens", "a chat template writes its own")
        if self.prompt is not None:
            for name in self.model_fields_set & ChatFields.model_fields.keys():
                raise self.fault(name, "it goes with messages, not with a prompt")
        return self


class Tokenized(Body):
    tokens: list[int]
    count: int


class DetokenizeRequest(Body):
    model: Label
    tokens: TokenIds = Field(max_length=2**20)


class Detokenized(Body):
    prompt: str
