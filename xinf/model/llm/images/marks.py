"""Keeps each image's place in a message's text, while messages are joined and rewritten."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from xinf.model.llm.chat import Message

MARK = f"\ufffc{secrets.token_hex(16)}\ufffc"  # random, so that no client's text holds it

_MEDIA = re.compile("image|img|vision|video|audio", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"


def marked(message: Message) -> Message:
    content = "".join(part if isinstance(part, str) else MARK for part in message.parts)
    return replace(message, content=content, images=())


def as_parts(content: str) -> list[dict[str, str]]:
    """The list that a vision model's template takes."""
    parts = []
    for at, text in enumerate(content.split(MARK)):
        parts += [{"type": "image"}] if at else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return parts


def shown_by_user(messages: Iterable[Message]) -> list[Message]:
    """Move tools' images to the user's next turn, for a template that takes only their text."""
    moved: list[Message] = []
    held = ""
    for message in messages:
        if message.role == "tool":
            held += MARK * message.content.count(MARK)
            message = replace(message, content=message.content.replace(MARK, "[image]"))
        elif held and message.role == "user":
            message, held = replace(message, content=held + message.content), ""
        elif held:
            moved.append(Message("user", held))
            held = ""
        moved.append(message)
    return [*moved, Message("user", held)] if held else moved


class Escaper:
    """Breaks up text that a processor would take for an image's place, or for a part of one."""

    def __init__(self, placeholder: str, special_tokens: Iterable[str]) -> None:
        words = {placeholder, *filter(_MEDIA.search, special_tokens)}
        starts = (f"{re.escape(word[0])}(?={re.escape(word[1:])})" for word in sorted(words))
        self._start = re.compile("|".join(starts))

    def escape(self, value: Any) -> Any:
        """A copy of any JSON value."""
        if isinstance(value, str):
            return self._start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list) else value
