"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastapi import APIRouter, Response

from xinf.api.access import Access, allow
from xinf.api.dialects import chats
from xinf.api.dialects.anthropic_reply import MessageReply, thinking_of
from xinf.api.ledger import Entry
from xinf.api.replies import REPLIES, GenerationResponse
from xinf.api.routing import Calling, Cluster, GuardedRoute, body_limit
from xinf.engine.request import SamplingParams
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Image, Message, Tool, ToolCall
from xinf.model.llm.generation import GenerationRequest, JsonSchema, OutputFormat
from xinf.protocol import anthropic as wire

router = APIRouter(prefix="/v1/messages", route_class=GuardedRoute)

# Claude Code opens its system prompt with this, and changes it so often that no prefix would hit.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CHOICES: dict[str, chats.ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


@router.post("", responses=REPLIES)
@allow(Access.INFERENCE)
@body_limit(chats.MAX_BODY_BYTES)
async def create_message(body: wire.MessageRequest, caller: Calling) -> Response:
    reply = MessageReply(body)
    request = GenerationRequest(
        reply.id,
        (_chat(body),),
        SamplingParams(body.temperature, body.top_p, max(body.top_k, 0)),
        max_tokens=body.max_tokens,
        stop=tuple(body.stop_sequences),
        stream=body.stream,
        format=_format(body),
        counts_first=body.stream,
        reasoning_budget=body.thinking.budget_tokens,
    )
    return GenerationResponse(request, Entry(reply.id, None, body.model, caller), reply)


@router.post("/count_tokens")
@allow(Access.INFERENCE)
@body_limit(chats.MAX_BODY_BYTES)
async def count_tokens(body: wire.CountRequest, cluster: Cluster) -> wire.TokenCount:
    return wire.TokenCount(input_tokens=len(await cluster.tokenize(body.model, _chat(body))))


def _format(body: wire.MessageRequest) -> OutputFormat | None:
    if body.output_config.format:
        return OutputFormat(JsonSchema(body.output_config.format.schema_), "output_config.format")
    if body.output_format:
        return OutputFormat(JsonSchema(body.output_format.schema_), "output_format")
    return None


def _chat(body: wire.CountRequest) -> Chat:
    messages = [Message("system", _unbilled(block.text)) for block in body.system]
    messages = [message for message in messages if message.content]
    for index, turn in enumerate(body.messages):
        messages += _messages(turn, f"messages[{index}]")
    conversation = chats.with_named_results(chats.with_turns_joined(messages))
    if conversation[-1].tool_calls:
        raise InvalidRequestError(
            "messages: the last has a tool_use block. Add a user message with its tool_result.",
            param="messages",
        )
    for edit in body.context_management.edits:
        if isinstance(edit.keep, wire.ThinkingTurns):
            conversation = _with_latest_thinking(conversation, edit.keep.value)

    tools, choice = tuple(map(_tool, _loaded_tools(body))), body.tool_choice
    chat = Chat(
        conversation,
        tools,
        chats.tool_named(choice.name, tools) if choice.type == "tool" else _CHOICES[choice.type],
        not choice.disable_parallel_tool_use,
        chats.thinking_variables(body.thinking.type != "disabled", body.output_config.effort),
        continue_final_message=conversation[-1].role == "assistant",
    )
    format = body.output_config.format or body.output_format
    return chats.showing_schema(chat, format.schema_) if format else chat


def _unbilled(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


def _loaded_tools(body: wire.CountRequest) -> list[wire.ClientTool]:
    blocks = (block for turn in body.messages for block in turn.content)
    parts = (
        p for block in blocks if isinstance(block, wire.ToolResultBlock) for p in block.content
    )
    wanted = {part.tool_name for part in parts if isinstance(part, wire.ToolReference)}
    if isinstance(body.tool_choice, wire.NamedChoice):
        wanted.add(body.tool_choice.name)
    return [tool for tool in body.tools if not tool.defer_loading or tool.name in wanted]


def _tool(tool: wire.ClientTool) -> Tool:
    examples = {"examples": tool.input_examples} if tool.input_examples else {}
    return Tool(tool.name, tool.description, tool.input_schema | examples, tool.strict)


def _messages(turn: wire.Turn, path: str) -> Iterator[Message]:
    """One for each block, but one for each run of text and images."""
    if not turn.content:
        yield Message(turn.role, "")
    parts: list[str | Image] = []
    for at, block in enumerate(turn.content):
        if isinstance(block, wire.TextBlock | wire.ImageBlock):
            parts.append(_part(block, f"{path}.content[{at}]"))
            continue
        if turn.role != ("user" if block.type == "tool_result" else "assistant"):
            raise InvalidRequestError(
                f"{path}.content: a {block.type} block cannot be in a message of role {turn.role}.",
                param=f"{path}.content",
            )
        if parts:
            yield chats.saying(Message(turn.role, ""), parts)
            parts = []
        yield _message(block, f"{path}.content[{at}]")
    if parts:
        yield chats.saying(Message(turn.role, ""), parts)


def _message(block: wire.Block, path: str) -> Message:
    match block:
        case wire.ThinkingBlock():
            return Message("assistant", "", reasoning=thinking_of(block))
        case wire.ToolUseBlock():
            call = ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            return Message("assistant", "", tool_calls=(call,))
        case wire.ToolResultBlock():
            parts = (_part(part, f"{path}.content[{at}]") for at, part in enumerate(block.content))
            # Templates have no flag for a failure, so the model is told in words.
            opening = "Error: " if block.is_error else ""
            return Message("tool", "", tool_call_id=block.tool_use_id).with_parts([opening, *parts])
    return Message("assistant", "")


def _part(part: wire.ResultPart, path: str) -> str | Image:
    if isinstance(part, wire.TextBlock):
        return part.text
    if isinstance(part, wire.ToolReference):
        return f"The tool {part.tool_name} is loaded.\n"
    source = part.source
    url = source.url if source.type == "url" else f"data:;base64,{source.data}"
    return chats.image(url, f"{path}.source")


def _with_latest_thinking(messages: Sequence[Message], keep: int) -> tuple[Message, ...]:
    cleared = set([i for i, message in enumerate(messages) if message.reasoning][:-keep])
    return tuple(replace(m, reasoning="") if i in cleared else m for i, m in enumerate(messages))
