"""What can be asked of one KV context, for both clients."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Self

from xinf.client.calls import Call, Json, given, nothing, path
from xinf.client.operation import operation

Span = tuple[int, int] | range


class ContextOperations:
    """`length` and `computed_tokens` are as the server last gave them to this object."""

    def __init__(self, description: Json, transport: Any) -> None:
        self.id: str = description["id"]
        self.model: str = description["model"]
        self.adapter: str | None = description["adapter"]
        self.name: str | None = description["name"]
        self.length: int = description["length"]
        self.computed_tokens: int = description["computed_tokens"]
        self._transport = transport

    def __repr__(self) -> str:
        return f"<Context {self.name or self.id} of {self.model}, {self.length} tokens>"

    @operation
    def append(
        self, /, content: str | Sequence[int] | Sequence[Mapping[str, Any]], **fields: Any
    ) -> Call[list[int]]:
        """Add text, token ids or chat messages, and compute their KV. Returns the new ids.

        Messages can have `tools`, `chat_template_kwargs` and `add_generation_prompt`.
        """
        body: Json = {"text": content}
        if not isinstance(content, str):
            is_chat = len(content) > 0 and isinstance(content[0], Mapping)
            body = {"messages" if is_chat else "tokens": _plain(content)}
        return self._post("append", body | fields, "tokens")

    @operation
    def generate(self, /, **fields: Any) -> Call[Any]:
        """Continue it, with the sampling fields of a completion. It keeps the new tokens.

        The reply has `text`, `tokens`, `finish_reason` and `usage`. With `stream=True` it is a
        generator of chunks that have `text`, and the last of those has the rest.
        """
        return self._post("generate", fields)

    @operation
    def forward(
        self,
        tokens: Sequence[int] | None = None,
        *,
        embeddings: Sequence[Sequence[float]] | None = None,
        positions: Iterable[int] = (-1,),
        top_k: int = 0,
        token_ids: Sequence[int] = (),
        hidden_state: bool = False,
    ) -> Call[list[Json]]:
        """Add tokens, embeddings or nothing, and read the model's output at each of `positions`.

        An output has the `top` tokens to come next, the `logprobs` of `token_ids`, and the
        `hidden_state` if asked for. A negative position counts from the new end.
        """
        inputs = {"tokens": tokens, "embeddings": embeddings}
        lists = given(inputs) | {"positions": positions, "token_ids": token_ids}
        body = {name: _plain(values) for name, values in lists.items()}
        return self._post(
            "forward", body | {"top_k": top_k, "hidden_state": hidden_state}, "outputs"
        )

    @operation
    def fork(self, name: str | None = None, idle_timeout: float | None = None) -> Call[Any]:
        """A new context with the same tokens and mask, which shares this one's KV."""
        body = given({"name": name, "idle_timeout": idle_timeout})
        return Call("POST", self._path("/fork"), self._sibling, body, timeout_s=None)

    @operation
    def truncate(self, length: int) -> Call[Json]:
        """Keep this many tokens, or with a negative number take that many off."""
        return self._post("truncate", {"length": length})

    @operation
    def mask(
        self, hide: Iterable[Span] = (), show: Iterable[Span] = (), drop: bool = False
    ) -> Call[Json]:
        """Change what later tokens see. With `drop`, what `hide` names is gone for good."""
        return self._post("mask", {"hide": _bounds(hide), "show": _bounds(show), "drop": drop})

    @operation
    def describe(self) -> Call[Json]:
        """With all its `tokens`, and the `hidden` and `dropped` ranges."""
        return Call("GET", self._path(), self._note)

    @operation
    def delete(self) -> Call[None]:
        return Call("DELETE", self._path(), nothing)

    @operation
    def tokenize(self, text: str) -> Call[list[int]]:
        """With its model's tokenizer, which adds no special token. The context does not change."""
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return Call("POST", "/v1/tokenize", itemgetter("tokens"), body)

    @operation
    def detokenize(self, tokens: Sequence[int]) -> Call[str]:
        body = {"model": self.model, "tokens": _plain(tokens)}
        return Call("POST", "/v1/detokenize", itemgetter("prompt"), body)

    def _path(self, suffix: str = "") -> str:
        return path("/v1/contexts/{}", self.id) + suffix

    def _post(self, verb: str, body: Json, field: str | None = None) -> Call[Any]:
        def read(reply: Json) -> Any:
            return self._note(reply)[field] if field else self._note(reply)

        is_streamed = bool(body.get("stream"))
        return Call("POST", self._path(f"/{verb}"), read, body, None, is_streamed)

    def _note(self, reply: Json) -> Json:
        self.length = reply.get("length", self.length)
        self.computed_tokens = reply.get("computed_tokens", self.computed_tokens)
        return reply

    def _sibling(self, description: Json) -> Self:
        return type(self)(description, self._transport)


def _plain(values: Any) -> Any:
    """A list, also from an array or a tensor."""
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _bounds(spans: Iterable[Span]) -> list[Any]:
    """Anything but a pair or a plain range goes as it is, for the server to refuse."""
    return [(s.start, s.stop) if isinstance(s, range) and s.step == 1 else s for s in spans]
