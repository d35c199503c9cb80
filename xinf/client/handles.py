"""What can be asked of one running model, for both clients."""

from collections.abc import Mapping, Sequence
from typing import Any

from xinf.client.calls import Call, Json, given
from xinf.client.operation import operation
from xinf.errors import InvalidRequestError


class GenerateOperations:
    def __init__(self, model_uid: str, transport: Any) -> None:
        self.model_uid = model_uid
        self._transport = transport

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
            variables = body.get("chat_template_kwargs") or {}
            if not isinstance(variables, Mapping):
                problem = "With enable_thinking, chat_template_kwargs must be a dict."
                raise InvalidRequestError(problem, param="chat_template_kwargs")
            body["chat_template_kwargs"] = {**variables, "enable_thinking": enable_thinking}
        return _generation("/v1/chat/completions", body)


def _generation(route: str, body: Json) -> Call[Any]:
    return Call("POST", route, dict, body, timeout_s=None, is_streamed=bool(body.get("stream")))
