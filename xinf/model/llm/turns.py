"""Rewrites a conversation into the messages that a chat template can take."""

import json
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from xinf.model.llm.chat import Message, Tool, ToolCall
from xinf.model.llm.parsing.format import ReplyFormat, Turn
from xinf.model.llm.parsing.json_calls import decode

_TOOL_PROMPT = """\
You can call these tools. Each line is one tool, with a JSON schema of its parameters.

{tools}

To call a tool, write this and end your turn:

{example}

You will then be given the result. If no tool helps, answer without one."""


def to_tool(tool: Tool) -> Turn:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": dict(parameters)}
    return {"type": "function", "function": function}


def to_turns(messages: Iterable[Message], arguments_as_text: bool) -> list[Turn]:
    """OpenAI's messages. What a message lacks is left out, since templates test for the key."""
    turns = []
    called: dict[str | None, str] = {}
    for message in messages:
        called |= {call.id: call.name for call in message.tool_calls}
        optional = {
            "name": message.name or called.get(message.tool_call_id),
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
            "tool_calls": [_to_call(call, arguments_as_text) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        present = {key: value for key, value in optional.items() if value}
        turns.append({"role": message.role, "content": message.content} | present)
    return turns


def _to_call(call: ToolCall, arguments_as_text: bool) -> Turn:
    arguments = (call.arguments or "{}") if arguments_as_text else _values(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _values(call: ToolCall) -> dict[str, Any]:
    # Clients send a model's own broken call back, and a refusal would end the conversation.
    values = decode(call.arguments.strip() or "{}")
    return values if isinstance(values, dict) else {"unparsed": call.arguments}


def link_results(messages: Iterable[Message]) -> list[Message]:
    """Make up the ids that a client left out. A result without one answers the oldest open call."""
    linked = []
    open_ids: OrderedDict[str | None, None] = OrderedDict()
    for at, message in enumerate(messages):
        if message.tool_calls:
            open_ids, calls = OrderedDict(), []
            for n, call in enumerate(message.tool_calls):
                is_usable = call.id and call.id not in open_ids
                calls.append(call if is_usable else replace(call, id=f"call_{at}_{n}"))
                open_ids[calls[-1].id] = None
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool":
            if not message.tool_call_id:
                message = replace(message, tool_call_id=next(iter(open_ids), f"call_{at}"))
            open_ids.pop(message.tool_call_id, None)
        linked.append(message)
    return linked


def describe_tools(
    messages: Sequence[Message], tools: Iterable[Tool], format: ReplyFormat
) -> list[Message]:
    """Add the tools to the system message, for a template that has no place for them."""
    prompt = _TOOL_PROMPT.format(
        tools="\n".join(json.dumps(to_tool(t)["function"], ensure_ascii=False) for t in tools),
        example=format.write([("tool_name", {"parameter_name": "value"})]),
    )
    if messages and messages[0].role == "system":
        return [_joined(messages[0], prompt), *messages[1:]]
    return [Message("system", prompt), *messages]


def spell_out_calls(messages: Iterable[Message], format: ReplyFormat) -> list[Message]:
    """Make calls the assistant's text and results the user's, for a template that has neither."""
    spelled = []
    for message in messages:
        if message.tool_calls:
            calls = format.write([(call.name, _values(call)) for call in message.tool_calls])
            message = replace(_joined(message, calls), tool_calls=())
        elif message.role == "tool":
            message = Message("tool", f"<tool_response>\n{message.content}\n</tool_response>")
        spelled.append(message)
    return _said_by_user(spelled, "tool")


def split_calls(messages: Sequence[Message]) -> list[Message]:
    """Give each call a message of its own, with its result right after it."""
    split: list[Message] = []
    waiting: dict[str | None, Message] = {}
    for message in messages:
        if message.role != "tool":
            split += waiting.values()
            waiting = {}
        elif message.tool_call_id in waiting:
            split.append(waiting.pop(message.tool_call_id))
        if len(message.tool_calls) > 1:
            first, *others = message.tool_calls
            waiting = {c.id: Message("assistant", "", tool_calls=(c,)) for c in others}
            waiting = {first.id: replace(message, tool_calls=(first,))} | waiting
        else:
            split.append(message)
    return split + list(waiting.values())


def keep_one_system(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start, and have the user say any later one."""
    count = next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
    first = [Message("system", "\n\n".join(m.content for m in messages[:count]))] if count else []
    return first + without_system(messages[count:])


def without_system(messages: Sequence[Message]) -> list[Message]:
    return _said_by_user(messages, "system")


def _said_by_user(messages: Sequence[Message], role: str) -> list[Message]:
    """Such a message joins the user's beside it, since many templates want roles to alternate."""
    runs: list[list[Message]] = []
    for message in messages:
        roles = {runs[-1][-1].role, message.role} if runs else set()
        if role in roles and roles <= {role, "user"}:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        Message("user", "\n\n".join(m.content for m in run))
        if len(run) > 1 or run[0].role == role
        else run[0]
        for run in runs
    ]


def _joined(message: Message, text: str) -> Message:
    return replace(message, content=f"{message.content}\n\n{text}" if message.content else text)
