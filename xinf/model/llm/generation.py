"""The one request that every API dialect becomes, and how it ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xinf.engine.request import FinishReason, SamplingParams
from xinf.model.llm.chat import Chat
from xinf.model.llm.latency import Latency

MAX_CHOICES = 128  # of one request, over all its prompts
MAX_SCORES = 2**20  # log probabilities held for one request, the alternatives' included

Prompt = str | tuple[int, ...] | Chat


@dataclass(frozen=True, slots=True)
class JsonSchema:
    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class OneOf:
    texts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class OutputFormat:
    shape: JsonSchema | Regex | OneOf
    param: str  # the field that an error should name


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """Choice `p * n + i` is the `i`th continuation of prompt `p`."""

    id: str  # made by the server, so never used twice
    prompts: tuple[Prompt, ...]
    sampling: SamplingParams
    max_tokens: int | None = None  # for each choice. 0 with `echo` only scores the prompt
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # on top of the model's own
    ignore_eos: bool = False  # leave the model's own stop tokens out
    stream: bool = True  # if not, everything is delivered at the end
    n: int = 1
    format: OutputFormat | None = None
    logprobs: int | None = None  # score each token, and this many of the likeliest
    echo: bool = False  # each choice begins with its prompt, scored too if `logprobs` is set
    adapter: str | None = None  # the name of a LoRA adapter
    adapter_path: str | None = None  # for a replica that started before it was loaded
    context_id: str | None = None  # continue this context, in place of the prompt
    counts_first: bool = False  # each choice begins with its `PromptCounts`
    reasoning_budget: int | None = None  # the tokens after which a choice's reasoning is closed


@dataclass(frozen=True, slots=True)
class Ending:
    """Of a whole request. Each prompt counts once, however many choices it has."""

    reason: FinishReason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    error: str | None = None
    latency: Latency | None = None  # unless it ended before its first token
    reasoning_tokens: int = 0  # of the completion's
