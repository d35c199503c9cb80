"""What goes into the engine and what comes out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

from xinf.engine.history import History
from xinf.engine.vision import ImageSpan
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

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Constraint(Protocol):
    """One request's place in a grammar. An outside engine reads `lark` and enforces it itself."""

    @property
    def lark(self) -> str:
        """The whole grammar, in llguidance's dialect of Lark."""

    @property
    def param(self) -> str:
        """The request's field that asked for it, for an engine that must refuse."""

    def allowed(self) -> bytes:
        """One bit for each token id, the lowest first: set if that token may come next."""

    def accept(self, token_id: int) -> None: ...


@dataclass(frozen=True, slots=True)
class TokenScore:
    """The model's own log probabilities, before temperature, penalties, bias and grammar."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), the likeliest first


@dataclass(frozen=True, slots=True)
class Reading:
    """What to report of the model's output at some positions of a prompt."""

    positions: tuple[int, ...]  # at least one, in order, none twice
    top_k: int = 0
    token_ids: tuple[int, ...] = ()
    hidden_state: bool = False


@dataclass(frozen=True, slots=True)
class Prediction:
    """At one position: the log probabilities of the token after it, as in `TokenScore`."""

    top: tuple[tuple[int, float], ...]
    logprobs: tuple[float, ...]  # of the reading's `token_ids`
    hidden_state: tuple[float, ...] = ()  # the decoder's output


@dataclass(frozen=True, slots=True)
class Request:
    """One continuation of one prompt. It ends at `max_tokens` or when the context is full."""

    id: str
    prompt: tuple[int, ...]
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = None
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # score each new token, and this many of the likeliest
    prompt_logprobs: int | None = None  # the same for the prompt
    constraint: Constraint | None = None
    adapter: str | None = None  # the name of a LoRA adapter
    call_id: str | None = None  # the same for all the choices of one API call
    shares_prompt: bool = False  # a hint: it is one of several in a row with this prompt
    images: tuple[ImageSpan, ...] = ()  # in the order of the prompt

    # A context's request starts from the KV that its last one left, and leaves its own. With
    # `max_tokens` 0 it only computes the prompt.
    context_id: str | None = None
    history: History = History()  # the prompt's masks and embeddings  # noqa: RUF009
    reading: Reading | None = None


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
    scores: tuple[TokenScore, ...] = ()  # of `token_ids`, if asked for
    prompt_scores: tuple[TokenScore, ...] = ()  # of all but its first token, in the first output
    predictions: tuple[Prediction, ...] = ()  # for its `reading`
    num_run_tokens: int = 0  # that went through the model for it so far, repeats included


def check_request(request: Request, context_length: int, vocab_size: int) -> None:
    """Refuse a request that this model cannot run, before it can reach a batch."""
    if not request.prompt:
        raise InvalidRequestError("The prompt is empty. Send at least one token.", param="prompt")
    only_computes = request.max_tokens == 0 and request.context_id is not None
    if len(request.prompt) >= context_length + only_computes:
        raise InvalidRequestError(
            f"The prompt has {len(request.prompt)} tokens, but the model's context holds "
            f"{context_length}, the reply included. Shorten the prompt, or launch the model with "
            "a larger --context-length.",
            param="prompt",
            code="context_length_exceeded",
        )
    if request.max_tokens is not None and request.max_tokens < 1 and not only_computes:
        raise InvalidRequestError("max_tokens must be at least 1.", param="max_tokens")
    check_token_ids(request.prompt, vocab_size, "prompt")
    check_token_ids((token for token, _ in request.sampling.logit_bias), vocab_size, "logit_bias")


def check_token_ids(token_ids: Iterable[int], vocab_size: int, param: str) -> None:
    unknown = next((token for token in token_ids if not 0 <= token < vocab_size), None)
    if unknown is not None:
        raise InvalidRequestError(
            f"{param} has the token id {unknown}, but this model's ids run from 0 to "
            f"{vocab_size - 1}.",
            param=param,
        )
