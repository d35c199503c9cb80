"""What goes into the engine and what comes out."""

from dataclasses import dataclass
from typing import Literal

from xinf.errors import InvalidRequestError

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to pick each token. A temperature of 0 is greedy; the other defaults change nothing."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias)


@dataclass(frozen=True, slots=True)
class Request:
    """One continuation of one prompt. It ends at `max_tokens` or when the context is full."""

    id: str
    prompt: tuple[int, ...]
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = None
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Output:
    """A request's news. Exactly one output of each request, its last, has a finish reason.

    When that reason is "stop", the last of `token_ids` is the stop token.
    """

    request_id: str
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0  # of the prompt, found in the prefix cache
    error: str | None = None


def check_request(request: Request, context_length: int, vocab_size: int) -> None:
    """Refuse a request that this model cannot run, before it can reach a batch."""
    if not request.prompt:
        raise InvalidRequestError("The prompt is empty. Send at least one token.", param="prompt")
    if len(request.prompt) >= context_length:
        raise InvalidRequestError(
            f"The prompt has {len(request.prompt)} tokens, but the model's context holds "
            f"{context_length}, the reply included. Shorten the prompt, or launch the model with "
            "a larger --context-length.",
            param="prompt",
            code="context_length_exceeded",
        )
    if request.max_tokens is not None and request.max_tokens < 1:
        raise InvalidRequestError("max_tokens must be at least 1.", param="max_tokens")
    biased = tuple(token for token, _ in request.sampling.logit_bias)
    for param, tokens in (("prompt", request.prompt), ("logit_bias", biased)):
        unknown = next((token for token in tokens if not 0 <= token < vocab_size), None)
        if unknown is not None:
            raise InvalidRequestError(
                f"{param} has the token id {unknown}, but this model's ids run from 0 to "
                f"{vocab_size - 1}.",
                param=param,
            )
