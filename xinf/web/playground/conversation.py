"""A conversation with one model, and the request that carries it on."""

import base64
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel

from xinf.client.async_restful import AsyncRESTfulChatModelHandle
from xinf.client.async_transport import AsyncTransport
from xinf.client.calls import Json, given
from xinf.errors import InvalidRequestError, NotFoundError, XinfError
from xinf.web.playground.connection import list_models
from xinf.web.playground.uploads import uploads


class Settings(BaseModel, frozen=True):
    """Numbers go to the API as they were typed, and it names the one that is wrong."""

    system_prompt: str | None
    temperature: Any
    top_p: Any
    max_tokens: Any
    repetition_penalty: Any
    seed: str | None  # Gradio would show an empty number as 0
    reasoning: Literal["auto", "on", "off"]
    image_detail: Literal["auto", "low", "high"]

    def sampling(self) -> Json:
        fields = self.model_dump(exclude={"system_prompt", "reasoning", "image_detail"})
        try:
            return given(fields | {"seed": int(self.seed) if self.seed else None})
        except ValueError:
            raise InvalidRequestError("seed: give a whole number, or none.") from None


class Exchange(BaseModel):
    """A message and the reply so far. The browser keeps these, so the server needs no session."""

    model: str
    question: str
    images: list[str] = []  # uploads
    is_chat: bool = True
    reasoning: str = ""
    answer: str = ""
    ending: str | None = None  # a finish reason, "abort" for the stop button, or "error"
    error: str = ""
    completion_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float | None = None

    @property
    def tokens_per_second(self) -> float | None:
        """From the first token to the last, so that reading the prompt does not count."""
        if self.completion_tokens is None or not (self.seconds and self.first_token_seconds):
            return None
        writing = self.seconds - self.first_token_seconds
        # Text comes in chunks about 50 ms apart, so a shorter reply has no speed to tell.
        return (self.completion_tokens - 1) / writing if writing >= 0.05 else None


async def answer(api: AsyncTransport, history: Sequence[Exchange], settings: Settings) -> None:
    """Fill in the last exchange as its reply arrives. Cancelling this ends the request."""
    exchange = history[-1]
    try:
        # The list is what the picker offers. For a model that has left it, the API words the error.
        listed = [each for each in await list_models(api) if each["id"] == exchange.model]
        exchange.is_chat = all("chat" in each["model_ability"] for each in listed)
        model = AsyncRESTfulChatModelHandle(exchange.model, api)
        fields = settings.sampling() | {"stream": True, "stream_options": {"include_usage": True}}
        if exchange.is_chat:
            thinking = {"auto": None, "on": True, "off": False}[settings.reasoning]
            sending = model.chat(await _messages(history, settings), None, thinking, fields)
        else:
            sending = model.generate(_prompt(exchange, settings), fields)
        started = time.perf_counter()
        await _read(await sending, exchange, started)
    except XinfError as error:
        exchange.ending, exchange.error = "error", error.message


async def _read(chunks: AsyncGenerator[Json], exchange: Exchange, started: float) -> None:
    async with aclosing(chunks):
        async for chunk in chunks:
            elapsed = time.perf_counter() - started
            for choice in chunk["choices"]:
                delta = choice.get("delta", {})
                exchange.reasoning += delta.get("reasoning_content") or ""
                exchange.answer += delta.get("content") or choice.get("text") or ""
                if exchange.first_token_seconds is None and (exchange.reasoning or exchange.answer):
                    exchange.first_token_seconds = elapsed
                if choice["finish_reason"]:
                    exchange.ending, exchange.seconds = choice["finish_reason"], elapsed
            if usage := chunk.get("usage"):
                exchange.completion_tokens = usage["completion_tokens"]


def _prompt(exchange: Exchange, settings: Settings) -> str:
    if exchange.images:
        raise InvalidRequestError(f"{exchange.model} only continues text, and takes no images.")
    return "\n\n".join(filter(None, [settings.system_prompt, exchange.question]))


async def _messages(history: Sequence[Exchange], settings: Settings) -> list[Json]:
    """An exchange with no answer is left out, or one refusal would spoil every later request."""
    system = settings.system_prompt
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for exchange in history[:-1]:
        if exchange.answer:
            try:
                messages.append(await _question(exchange, settings))
            except NotFoundError:
                raise NotFoundError(
                    "An earlier image has expired. Start a new conversation, and add it again."
                ) from None
            messages.append({"role": "assistant", "content": exchange.answer})
    return [*messages, await _question(history[-1], settings)]


async def _question(exchange: Exchange, settings: Settings) -> Json:
    if not exchange.images:
        return {"role": "user", "content": exchange.question}
    parts: list[Json] = []
    for upload in exchange.images:
        # The API tells the format from the content.
        url = "data:image/png;base64," + base64.b64encode(await uploads.read(upload)).decode()
        link = {"url": url, "detail": settings.image_detail}
        parts.append({"type": "image_url", "image_url": link})
    return {"role": "user", "content": [*parts, {"type": "text", "text": exchange.question}]}
