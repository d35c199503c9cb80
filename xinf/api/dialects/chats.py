"""The steps in making a `Chat` that are the same in every dialect."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Image, Message, Tool
from xinf.protocol.fields import Detail

MAX_BODY_BYTES = 32 * 2**20  # with room for images

ToolChoice = Literal["auto", "none", "required"] | Tool


def tool_named(name: str, tools: Sequence[Tool]) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise InvalidRequestError(f"tool_choice: tools has none named {name!r}.", param="tool_choice")


def only(names: Iterable[str], tools: Sequence[Tool]) -> tuple[Tool, ...]:
    return tuple(tool_named(name, tools) for name in dict.fromkeys(names))


def thinking_variables(enabled: bool | None, effort: str | None) -> dict[str, Any]:
    """A template has a switch or a dial, so an effort sets both. Unsaid, each keeps its default."""
    if enabled is None and effort is not None:
        enabled = effort != "none"
    variables = {"enable_thinking": enabled, "reasoning_effort": effort}
    return {name: value for name, value in variables.items() if value is not None}


def showing_schema(chat: Chat, schema: Mapping[str, Any], purpose: str | None = None) -> Chat:
    """A grammar gives an answer its form. Only the prompt can say what the fields are for."""
    written = json.dumps(schema, ensure_ascii=False)
    text = paragraphs([purpose or "", f"Answer with JSON that fits this schema:\n{written}"])
    first, *rest = chat.messages
    if first.role != "system":
        return replace(chat, messages=(Message("system", text), *chat.messages))
    joined = replace(first, content=paragraphs([first.content, text]))
    return replace(chat, messages=(joined, *rest))


def image(url: str, param: str, detail: Detail = "auto") -> Image:
    return Image(url, param, "high" if detail == "original" else detail)


def saying(message: Message, parts: Iterable[str | Image]) -> Message:
    message = message.with_parts(parts)
    if message.images and message.role not in ("user", "tool"):
        param = message.images[0].param
        raise InvalidRequestError(
            f"{param}: an image can be in a user's message or a tool's result, and this message "
            f"has the role {message.role}.",
            param=param,
        )
    return message


def with_turns_joined(messages: Iterable[Message]) -> Iterator[Message]:
    """Agents send a turn in many pieces, and most templates expect the roles to alternate."""
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "tool":
            yield from run
        else:
            yield Message(
                role,
                "",
                reasoning=paragraphs(message.reasoning for message in run),
                tool_calls=tuple(call for message in run for call in message.tool_calls),
            ).with_parts(_as_paragraphs(run))


def _as_paragraphs(messages: Iterable[Message]) -> Iterator[str | Image]:
    for index, message in enumerate(m for m in messages if m.content or m.images):
        yield "\n\n" if index else ""
        yield from message.parts


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def with_named_results(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The APIs tie a result to its call by id, and some templates by the tool's name."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        is_nameless = message.role == "tool" and message.name is None
        named.append(
            replace(message, name=names.get(message.tool_call_id)) if is_nameless else message
        )
    return tuple(named)
