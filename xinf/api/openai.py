"""OpenAI's chat and completion routes."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar
from uuid import uuid4

from fastapi import APIRouter, Response

from xinf.api.access import Access, allow
from xinf.api.keyring import Caller
from xinf.api.ledger import Entry
from xinf.api.replies import GenerationResponse, event
from xinf.api.routing import Calling, GuardedRoute
from xinf.engine.request import SamplingParams
from xinf.errors import XinfError
from xinf.model.llm.chat import Chat, Message
from xinf.model.llm.generation import Ending, GenerationRequest, Prompt
from xinf.protocol.openai import ChatRequest, CompletionRequest, GenerationBody

router = APIRouter(prefix="/v1", route_class=GuardedRoute)

_HOLE = "\0"  # stands for the text in a chunk that is rendered ahead of time


@router.post("/chat/completions")
@allow(Access.INFERENCE)
async def create_chat_completion(body: ChatRequest, caller: Calling) -> Response:
    messages = tuple(
        Message(
            role="system" if message.role == "developer" else message.role,
            content="".join(part.text for part in message.content),
            name=message.name,
        )
        for message in body.messages
    )
    return _generate(caller, body, Chat(messages), _Chat(body))


@router.post("/completions")
@allow(Access.INFERENCE)
async def create_completion(body: CompletionRequest, caller: Calling) -> Response:
    return _generate(caller, body, body.prompt, _Completion(body))


def _generate(
    caller: Caller,
    body: GenerationBody,
    prompt: Prompt,
    dialect: "_OpenAI",
) -> Response:
    sampling = SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        logit_bias=tuple({int(key): bias for key, bias in body.logit_bias.items()}.items()),
    )
    request = GenerationRequest(
        dialect.id,
        (prompt,),
        sampling,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(body.stop),
        stop_token_ids=frozenset(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        stream=body.stream,
    )
    entry = Entry(request.id, body.request_id, body.model, caller)
    return GenerationResponse(request, entry, dialect)


class _OpenAI(ABC):
    """The `Dialect` of one reply. The two routes differ only in where a choice keeps its text."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody) -> None:
        self.id = f"{self.id_prefix}-{uuid4().hex}"
        self._envelope = {"id": self.id, "created": int(time.time()), "model": body.model}
        self._include_usage = body.stream_options.include_usage
        template = self._chunk(self._piece_fields(_HOLE))
        self._before_text, _, self._after_text = template.rpartition(json.dumps(_HOLE))

    @abstractmethod
    def _whole_fields(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _piece_fields(self, text: str) -> dict[str, Any]: ...

    def whole(self, text: str, ending: Ending) -> dict[str, Any]:
        choices = [_choice(self._whole_fields(text), ending.reason)]
        usage = _usage(ending)
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self) -> str:
        return ""

    def piece(self, text: str) -> str:
        return self._before_text + json.dumps(text) + self._after_text

    def closing(self, ending: Ending) -> str:
        events = self._chunk(self._piece_fields(""), ending.reason)
        if self._include_usage:
            events += self._event(choices=[], usage=_usage(ending))
        return events + "data: [DONE]\n\n"

    def failure(self, error: XinfError) -> str:
        return event(error.to_body())

    def _chunk(self, fields: dict[str, Any], finish_reason: str | None = None) -> str:
        no_usage_yet = {"usage": None} if self._include_usage else {}
        return self._event(choices=[_choice(fields, finish_reason)], **no_usage_yet)

    def _event(self, **fields: Any) -> str:
        return event({**self._envelope, "object": self.chunk_object, **fields})


class _Chat(_OpenAI):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_fields(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _piece_fields(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}

    def opening(self) -> str:
        return self._chunk({"delta": {"role": "assistant", "content": ""}})


class _Completion(_OpenAI):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_fields(self, text: str) -> dict[str, Any]:
        return {"text": text}

    _piece_fields = _whole_fields


def _choice(fields: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}


def _usage(ending: Ending) -> dict[str, Any]:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
    }
