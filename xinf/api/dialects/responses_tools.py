"""The Responses API's kinds of tool, as the plain functions that models know."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xinf.api.dialects.chats import paragraphs
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Tool, ToolCall
from xinf.protocol import responses as wire
from xinf.protocol.fields import MAX_TOOLS

FREE_TEXT = "input"  # the one argument of the function that stands for a custom tool


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool as the caller knows it, and as the model does."""

    declared: wire.FunctionTool | wire.CustomTool
    namespace: wire.Namespace | None = None

    @property
    def name(self) -> str:
        return _flat(self.namespace.name if self.namespace else None, self.declared.name)

    @property
    def function(self) -> Tool:
        tool = self.declared
        about = [self.namespace.description if self.namespace else "", tool.description]
        if isinstance(tool, wire.FunctionTool):
            return Tool(self.name, paragraphs(about), tool.parameters, tool.strict)
        if grammar := tool.format.definition:
            about.append(f"The {FREE_TEXT} follows this {tool.format.syntax} grammar:\n{grammar}")
        text = {
            "type": "object",
            "properties": {FREE_TEXT: {"type": "string"}},
            "required": [FREE_TEXT],
            "additionalProperties": False,
        }
        return Tool(self.name, paragraphs(about), text, strict=True)


def offers_of(body: wire.ResponseRequest) -> Sequence[Offer]:
    offers = list(_offers(body))
    if len(offers) > MAX_TOOLS:
        raise InvalidRequestError(
            f"tools: there may be {MAX_TOOLS} in all namespaces, and there are {len(offers)}.",
            param="tools",
        )
    return offers


def past_call(item: wire.FunctionCallItem | wire.CustomCallItem) -> ToolCall:
    if isinstance(item, wire.FunctionCallItem):
        arguments = item.arguments
    else:
        arguments = json.dumps({FREE_TEXT: item.input}, ensure_ascii=False)
    return ToolCall(item.call_id, _flat(item.namespace, item.name), arguments)


def _offers(body: wire.ResponseRequest) -> Iterator[Offer]:
    for tool in body.tools:
        if isinstance(tool, wire.Namespace):
            yield from (Offer(member, tool) for member in tool.tools)
        elif not isinstance(tool, wire.HostedTool):
            yield Offer(tool)


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
