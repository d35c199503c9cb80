"""The one request that every API dialect becomes, and how it ends."""

from dataclasses import dataclass
from typing import Literal

from xinf.engine.request import FinishReason, SamplingParams
from xinf.model.llm.latency import Latency


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    id: str  # made by the server, so never used twice
    prompt: str | tuple[Message, ...]
    sampling: SamplingParams
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()  # on top of the model's own
    ignore_eos: bool = False  # leave the model's own stop tokens out
    stream: bool = True  # if not, all the text is delivered at the end


@dataclass(frozen=True, slots=True)
class Ending:
    reason: FinishReason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    error: str | None = None
    latency: Latency | None = None  # unless it ended before its first token
