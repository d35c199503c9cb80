"""Words a generation, or an error, as Anthropic's Messages API does."""

from base64 import b64decode, b64encode
from uuid import uuid4

from xinf.api.dialects.blocks import Block, BlockReply
from xinf.api.replies import Json, named_event
from xinf.errors import XinfError
from xinf.model.llm.deltas import Delta, PromptCounts
from xinf.model.llm.generation import Ending
from xinf.protocol.anthropic import MessageRequest, ThinkingBlock

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {  # the type of a block's deltas, and the field of their text
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# A signature proves nothing here. It carries the thinking that a caller asked not to be shown.
_SIGNED = "xinf1:"
_UNCOUNTED = PromptCounts(0, 0)  # for a reply that ends before its first token


def thinking_of(block: ThinkingBlock) -> str:
    if block.thinking or not block.signature.startswith(_SIGNED):
        return block.thinking
    try:
        return b64decode(block.signature.removeprefix(_SIGNED)).decode()
    except ValueError:
        return ""


def error_body(error: XinfError) -> Json:
    message = error.message
    if error.code == "context_length_exceeded":  # Claude Code compacts when it reads these words
        message = f"prompt is too long. {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageReply(BlockReply):
    def __init__(self, body: MessageRequest) -> None:
        super().__init__()
        self.id = f"msg_{uuid4().hex}"
        self._model = body.model
        self._max_tokens = body.max_tokens
        self._shows_thinking = body.thinking.display != "omitted"
        self._has_started = False

    def opening(self) -> str:
        """`message_start` has to wait for the prompt's counts."""
        return ""

    def events(self, deltas: list[Delta]) -> str:
        counts = (part for _, part in deltas if isinstance(part, PromptCounts))
        return self._start(next(counts, _UNCOUNTED)) + super().events(deltas)

    def closing(self, ending: Ending) -> str:
        return self._start(_UNCOUNTED) + super().closing(ending)

    def failure(self, error: XinfError) -> str:
        return self._start(_UNCOUNTED) + named_event("error", error=error_body(error)["error"])

    def _start(self, counts: PromptCounts) -> str:
        if self._has_started:
            return ""
        self._has_started = True
        usage = _usage(Ending("stop", counts.tokens, counts.cached_tokens))
        fields = {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event("message_start", message=self._message([]) | fields)

    def _begin(self, block: Block) -> str:
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_event("content_block_start", index=block.index, content_block=empty)

    def _extend(self, block: Block, text: str) -> str:
        if block.kind == "reasoning" and not self._shows_thinking:
            return named_event("ping")
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _end(self, block: Block) -> str:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        return (
            _delta(block, {"type": "signature_delta", "signature": self._signature(block)}) + stop
        )

    def _conclude(self, ending: Ending) -> str:
        last = named_event("message_delta", delta=self._stop(ending), usage=_usage(ending))
        return last + named_event("message_stop")

    def _result(self, ending: Ending) -> Json:
        content = [self._content(block) for block in self.blocks]
        return self._message(content) | self._stop(ending) | {"usage": _usage(ending)}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = block.text if self._shows_thinking else ""
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        call = {"id": f"toolu_{block.key}", "name": block.name, "input": block.arguments}
        return {"type": "tool_use", **call}

    def _signature(self, block: Block) -> str:
        return _SIGNED + ("" if self._shows_thinking else b64encode(block.text.encode()).decode())

    def _stop(self, ending: Ending) -> Json:
        assert self.finish is not None
        is_at_limit = ending.completion_tokens >= self._max_tokens
        reason = {
            "stop": "end_turn" if self.finish.stop_string is None else "stop_sequence",
            "length": "max_tokens" if is_at_limit else "model_context_window_exceeded",
            "tool_calls": "tool_use",
            "abort": "pause_turn",
        }[self.finish.reason]
        sequence = self.finish.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta(block: Block, delta: Json) -> str:
    return named_event("content_block_delta", index=block.index, delta=delta)


def _usage(ending: Ending) -> Json:
    """Anthropic's three input counts add up to the prompt."""
    return {
        "input_tokens": ending.prompt_tokens - ending.cached_tokens,
        "cache_read_input_tokens": ending.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": ending.completion_tokens,
        "output_tokens_details": {"thinking_tokens": ending.reasoning_tokens},
    }
