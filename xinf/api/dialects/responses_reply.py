"""Words a generation as OpenAI's Responses API does."""

import time
from collections.abc import Callable, Sequence
from itertools import count
from uuid import uuid4

from xinf.api.dialects.blocks import Block, BlockReply
from xinf.api.dialects.responses_tools import FREE_TEXT, Offer
from xinf.api.replies import Json, named_event
from xinf.errors import XinfError
from xinf.model.llm.deltas import Finish
from xinf.model.llm.generation import Ending
from xinf.protocol import responses as wire

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "model",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "top_p",
}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


class ResponseReply(BlockReply):
    """`keep` is given the finished response before the client is, who may build on it at once."""

    def __init__(
        self, body: wire.ResponseRequest, offers: Sequence[Offer], keep: Callable[[Json], None]
    ) -> None:
        super().__init__()
        self.id = f"resp_{uuid4().hex}"
        self._offers = {offer.name: offer for offer in offers}
        self._keep = keep
        self._sequence = count()
        offered = (tool for tool in body.tools if not isinstance(tool, wire.HostedTool))
        self._begun: Json = body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "tools": [tool.model_dump(exclude_unset=True) for tool in offered],
            "truncation": "disabled",
        }

    def opening(self) -> str:
        return "".join(self._event(s, response=self._begun) for s in ("created", "in_progress"))

    def failure(self, error: XinfError) -> str:
        self.finish = Finish("abort")
        failed = {
            "status": "failed",
            "output": [self._item(block) for block in self.blocks],
            "error": {"code": "server_error", "message": error.message},
        }
        return self._event("failed", response=self._begun | failed)

    def _begin(self, block: Block) -> str:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        added = self._event(
            "output_item.added", output_index=block.index, item=item | {"content": []}
        )
        return added + self._about(block, "content_part.added", part=_part(block))

    def _extend(self, block: Block, text: str) -> str:
        if block.kind != "call":
            return self._about_text(block, "delta", delta=text)
        if self._is_custom(block):  # its text is known once the JSON around it has ended
            return ""
        return self._about(block, "function_call_arguments.delta", delta=text)

    def _end(self, block: Block) -> str:
        item = self._item(block)
        if block.kind != "call":
            events = self._about_text(block, "done", text=block.text)
            events += self._about(block, "content_part.done", part=_part(block))
        elif self._is_custom(block):
            events = self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            events += self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            events = self._about(block, "function_call_arguments.done", **call)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _conclude(self, ending: Ending) -> str:
        response = self._result(ending)
        return self._event(response["status"], response=response)

    def _result(self, ending: Ending) -> Json:
        is_at_limit = self.finish is not None and self.finish.reason == "length"
        response = self._begun | {
            "status": "incomplete" if self.is_cut_short else "completed",
            "completed_at": None if self.is_cut_short else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_at_limit else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": _usage(ending),
        }
        self._keep(response)
        return response

    def _item(self, block: Block) -> Json:
        status = "incomplete" if self.is_cut_short and block is self.blocks[-1] else "completed"
        item = {"id": _item_id(block), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        offer = self._offers.get(block.name)  # a model can make a name up
        item |= {
            "call_id": f"call_{block.key}",
            "name": offer.declared.name if offer else block.name,
        }
        if offer and offer.namespace:
            item["namespace"] = offer.namespace.name
        if self._is_custom(block):
            text = block.arguments.get(FREE_TEXT)
            return item | {
                "type": "custom_tool_call",
                "input": text if isinstance(text, str) else block.text,
            }
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        offer = self._offers.get(block.name)
        return offer is not None and isinstance(offer.declared, wire.CustomTool)

    def _about_text(self, block: Block, stage: str, **fields: object) -> str:
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._about(block, f"{_TEXT_TYPES[block.kind]}.{stage}", **fields, **scores)

    def _about(self, block: Block, kind: str, /, **fields: object) -> str:
        place = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block) -> Json:
    part = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _usage(ending: Ending) -> Json:
    return {
        "input_tokens": ending.prompt_tokens,
        "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": ending.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
    }
