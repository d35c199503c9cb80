"""What can be asked of one running model, for both clients."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from xinf.client.calls import Call, Form, Json, given
from xinf.client.operation import operation
from xinf.errors import InvalidRequestError


class Handle:
    def __init__(self, model_uid: str, transport: Any) -> None:
        self.model_uid = model_uid
        self._transport = transport


class GenerateOperations(Handle):
    @operation
    def generate(self, prompt: str, generate_config: Mapping[str, Any] | None = None) -> Call[Any]:
        """Continue a text. `generate_config` holds the request's other fields.

        The reply is OpenAI's JSON as a dict, or with `"stream": True` a generator of its chunks.
        Closing that generator stops the request.
        """
        body = {**(generate_config or {}), "model": self.model_uid, "prompt": prompt}
        return _generation("/v1/completions", body)


class ChatOperations(GenerateOperations):
    @operation
    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        generate_config: Mapping[str, Any] | None = None,
    ) -> Call[Any]:
        """Answer a conversation. `generate_config` and the reply are as for `generate`."""
        named = {"model": self.model_uid, "messages": messages, "tools": tools}
        body = {**(generate_config or {}), **given(named)}
        if enable_thinking is not None:
            variables = _template_variables(body.get("chat_template_kwargs") or {})
            body["chat_template_kwargs"] = {**variables, "enable_thinking": enable_thinking}
        return _generation("/v1/chat/completions", body)


class EmbeddingOperations(Handle):
    @operation
    def create_embedding(self, /, input: str | Sequence[str], **kwargs: Any) -> Call[Json]:
        """A vector for each text, in OpenAI's JSON. `kwargs` are the request's other fields."""
        body = {**kwargs, "model": self.model_uid, "input": input}
        return Call("POST", "/v1/embeddings", dict, body, timeout_s=None)


class RerankOperations(Handle):
    @operation
    def rerank(
        self,
        /,
        documents: Sequence[str | Mapping[str, Any]],
        query: str,
        top_n: int | None = None,
        max_chunks_per_doc: int | None = None,
        return_documents: bool | None = None,
        return_len: bool | None = None,
        **kwargs: Any,
    ) -> Call[Json]:
        """The `results`, best first, each with its document's `index` and a `relevance_score`."""
        named = {
            "model": self.model_uid,
            "documents": documents,
            "query": query,
            "top_n": top_n,
            "max_chunks_per_doc": max_chunks_per_doc,
            "return_documents": return_documents,
            "return_len": return_len,
        }
        return Call("POST", "/v1/rerank", dict, kwargs | given(named), timeout_s=None)


class AudioOperations(Handle):
    @operation
    def transcriptions(
        self,
        /,
        audio: bytes,
        language: str | None = None,
        prompt: str | None = None,
        response_format: str | None = "json",
        temperature: float | None = 0,
        timestamp_granularities: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Call[Any]:
        """Write down the speech in a file's bytes: a dict, or a string for text, srt and vtt."""
        settings = language, prompt, response_format, temperature, timestamp_granularities
        return self._speech("/v1/audio/transcriptions", audio, *settings, further=kwargs)

    @operation
    def translations(
        self,
        audio: bytes,
        language: str | None = None,
        prompt: str | None = None,
        response_format: str | None = "json",
        temperature: float | None = 0,
        timestamp_granularities: Sequence[str] | None = None,
    ) -> Call[Any]:
        """As `transcriptions`, but in English."""
        settings = language, prompt, response_format, temperature, timestamp_granularities
        return self._speech("/v1/audio/translations", audio, *settings, further={})

    def _speech(
        self,
        route: str,
        audio: bytes,
        language: str | None,
        prompt: str | None,
        response_format: str | None,
        temperature: float | None,
        timestamp_granularities: Sequence[str] | None,
        further: Json,
    ) -> Call[Any]:
        named = {
            "model": self.model_uid,
            "language": language,
            "prompt": prompt,
            "response_format": response_format,
            "temperature": temperature,
            "timestamp_granularities[]": timestamp_granularities,
        }
        form = Form(given(further | named), audio)
        is_text = response_format in ("text", "srt", "vtt")
        return Call("POST", route, str if is_text else dict, form, timeout_s=None, is_text=is_text)


def _template_variables(value: object) -> Mapping[str, Any]:
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        problem = "chat_template_kwargs must be a dict, or the JSON text of one."
        raise InvalidRequestError(problem, param="chat_template_kwargs")
    return value


def _generation(route: str, body: Json) -> Call[Any]:
    return Call("POST", route, dict, body, timeout_s=None, is_streamed=bool(body.get("stream")))
