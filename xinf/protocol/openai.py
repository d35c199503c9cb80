"""The request bodies of OpenAI's chat and completion routes, with the usual extensions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from xinf.protocol.body import Body

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 256
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOKEN_IDS = 1024  # in `logit_bias` and in `stop_token_ids`


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Label = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


class StreamOptions(Body):
    include_usage: bool = False

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "include_obfuscation": (False,),
        "continuous_usage_stats": (False,),
    }


class GenerationBody(Body):
    """The fields that chat and completions share."""

    model: Label
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: Label | None = None  # a name to abort it by

    # Labels for the caller's own records, and a hint that a cache keyed by content has no use for.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None  # the newer name, which wins
    stop: Stops = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_TOKEN_IDS)
    ignore_eos: bool = False

    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)  # 0 and -1 both turn it off
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default={})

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


class TextPart(Body):
    type: Literal["text"]
    text: str

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "file": (),
        "image_url": (),
        "input_audio": (),
    }

    @classmethod
    def from_string(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart],
        Field(max_length=MAX_CONTENT_PARTS, fail_fast=True),
        BeforeValidator(TextPart.from_string, json_schema_input_type=str | list[TextPart]),
    ]
    name: Label | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "annotations": ([],),
        "audio": (),
        "function_call": (),
        "reasoning_content": ("",),
        "refusal": (),
        "tool_call_id": (),
        "tool_calls": ([],),
    }


class ChatRequest(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "audio": (),
        "chat_template_kwargs": ({},),
        "enable_thinking": (),
        "function_call": ("none",),
        "functions": ([],),
        "logprobs": (False,),
        "lora_name": (),
        "metadata": ({},),
        "modalities": (["text"],),
        "n": (1,),
        "parallel_tool_calls": (True, False),  # with no tools, neither asks for anything
        "prediction": (),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }


class CompletionRequest(GenerationBody):
    prompt: Annotated[str, Field(min_length=1)]

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (),
        "lora_name": (),
        "n": (1,),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
    }

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _unwrap(cls, prompt: Any) -> Any:
        if not isinstance(prompt, list):
            return prompt
        if prompt and not isinstance(prompt[0], str):
            raise ValueError("token ids are not supported; send text")
        if len(prompt) != 1:
            raise ValueError(f"a list should hold exactly one string, not {len(prompt)} items")
        return prompt[0]
