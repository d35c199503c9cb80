"""OpenAI's Responses API."""

from fastapi import APIRouter, Response
from pydantic import TypeAdapter

from xinf.api.access import Access, allow
from xinf.api.dialects import chats
from xinf.api.dialects.responses_reply import ResponseReply
from xinf.api.dialects.responses_tools import offers_of, past_call
from xinf.api.keyring import Caller
from xinf.api.ledger import Entry
from xinf.api.replies import REPLIES, GenerationResponse, Json
from xinf.api.response_store import ResponseStore, StoredResponse
from xinf.api.routing import Calling, GuardedRoute, Server
from xinf.engine.request import SamplingParams
from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.llm.chat import Chat, Message, Tool
from xinf.model.llm.generation import GenerationRequest, JsonSchema, OutputFormat
from xinf.protocol import responses as wire

router = APIRouter(prefix="/v1/responses", route_class=GuardedRoute)

_ITEMS = TypeAdapter(list[wire.Item])


@router.post("", responses=REPLIES)
@allow(Access.INFERENCE)
async def create_response(body: wire.ResponseRequest, server: Server, caller: Calling) -> Response:
    conversation = (*_history(body, server.responses, caller), *map(_message, body.input))
    if not conversation:
        raise InvalidRequestError("input: send a string, or at least one item.", param="input")

    def keep(response: Json) -> None:
        if body.store:
            server.responses.put(caller, response["id"], StoredResponse(response, conversation))

    offers = offers_of(body)
    reply = ResponseReply(body, offers, keep)
    request = GenerationRequest(
        reply.id,
        (_chat(body, conversation, tuple(offer.function for offer in offers)),),
        SamplingParams(body.temperature, body.top_p),
        max_tokens=body.max_output_tokens,
        stream=body.stream,
        format=_format(body.text),
    )
    entry = Entry(reply.id, None, body.model, caller)
    return GenerationResponse(request, entry, reply, field_names={"messages": "input"})


@router.get("/{response_id}")
@allow(Access.INFERENCE)
async def get_response(
    response_id: str, server: Server, caller: Calling, stream: bool = False
) -> Json:
    if stream:
        raise InvalidRequestError(
            "stream: a stored response is sent whole; leave the parameter out.",
            param="stream",
            code="unsupported_parameter",
        )
    return server.responses.get(caller, response_id).body


@router.delete("/{response_id}")
@allow(Access.INFERENCE)
async def delete_response(response_id: str, server: Server, caller: Calling) -> Json:
    server.responses.delete(caller, response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def _history(
    body: wire.ResponseRequest, store: ResponseStore, caller: Caller
) -> tuple[Message, ...]:
    """As if the caller had sent it all back. As with OpenAI, instructions do not carry over."""
    if body.previous_response_id is None:
        return ()
    try:
        previous = store.get(caller, body.previous_response_id)
    except NotFoundError as error:
        raise NotFoundError(
            error.message, param="previous_response_id", code="previous_response_not_found"
        ) from None
    return (*previous.conversation, *map(_message, _ITEMS.validate_python(previous.body["output"])))


def _message(item: wire.Item) -> Message:
    match item:
        case wire.MessageItem():
            return Message("system" if item.role == "developer" else item.role, _text(item.content))
        case wire.ReasoningItem():
            return Message("assistant", "", reasoning=_text(item.content or item.summary))
        case wire.OutputItem():
            return Message("tool", _text(item.output), tool_call_id=item.call_id)
    return Message("assistant", "", tool_calls=(past_call(item),))


def _text(parts: list[wire.TextPart]) -> str:
    return "".join(part.text for part in parts)


def _chat(
    body: wire.ResponseRequest, conversation: tuple[Message, ...], tools: tuple[Tool, ...]
) -> Chat:
    choice: chats.ToolChoice
    match body.tool_choice:
        case wire.NamedChoice(name=name):
            choice = chats.tool_named(name, tools)
        case wire.AllowedChoice(mode=mode, tools=allowed):
            choice, tools = mode, chats.only((each.name for each in allowed), tools)
        case word:
            choice = word
    instructions = [Message("system", body.instructions)] if body.instructions else []
    return Chat(
        chats.with_named_results(chats.with_turns_joined([*instructions, *conversation])),
        tools,
        choice,
        body.parallel_tool_calls,
        chats.thinking_variables(None, body.reasoning.effort),
    )


def _format(options: wire.TextOptions) -> OutputFormat | None:
    if isinstance(options.format, wire.SchemaFormat):
        return OutputFormat(JsonSchema(options.format.schema_), "text.format")
    if options.format.type == "json_object":
        return OutputFormat(JsonSchema({"type": "object"}), "text.format")
    return None
