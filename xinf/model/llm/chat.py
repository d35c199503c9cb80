"""A conversation, in the terms that every API dialect shares."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from xinf.engine.vision import Detail


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema
    strict: bool = False  # hold its arguments to the schema, even where the call is not forced


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless a model wrote it wrongly


@dataclass(frozen=True, slots=True)
class Image:
    source: str | bytes = field(repr=False)  # a URL of any kind, or the file fetched from one
    param: str  # the field that an error should name
    detail: Detail = "auto"
    at: int = 0  # how many characters of its message's content come before it


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a tool's message answers
    images: tuple[Image, ...] = ()

    @property
    def parts(self) -> Iterator[str | Image]:
        """Its text and its images, in order."""
        start = 0
        for image in self.images:
            yield from (self.content[start : image.at], image)
            start = image.at
        yield self.content[start:]

    def with_parts(self, parts: Iterable[str | Image]) -> Self:
        texts, images, length = [], [], 0
        for part in parts:
            if isinstance(part, Image):
                images.append(replace(part, at=length))
            else:
                texts.append(part)
                length += len(part)
        return replace(self, content="".join(texts), images=tuple(images))


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # like enable_thinking
    continue_final_message: bool = False  # the last message is the start of the reply
    opens_reply: bool = True  # if not, the prompt ends with the last message

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for message in self.messages for image in message.images)
