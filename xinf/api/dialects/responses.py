"""OpenAI's Responses API."""

from collections.abc import Iterator
from dataclasses import replace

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
from xinf.api.routing import Calling, GuardedRoute, Server, body_limit
from xinf.engine.request import SamplingParams
from xinf.errors import InvalidRequestError, NotFoundError
from xinf.model.llm.chat import Chat, Image, Message, Tool
from xinf.model.llm.generation import GenerationRequest, JsonSchema, OutputFormat
from xinf.protocol import responses as wire

router = APIRouter(prefix="/v1/responses", route_class=GuardedRoute)

_ITEMS = TypeAdapter(list[wire.Item])


@router.post("", responses=REPLIES)
@allow(Access.INFERENCE)
@body_limit(chats.MAX_BODY_BYTES)
async def create_response(body: wire.ResponseRequest, server: Server, caller: Calling) -> Response:
    conversation = (*_history(body, server.responses, caller), *_messages(body.input))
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
    output = _messages(_ITEMS.validate_python(previous.body["output"]))
    return (*map(_as_history, previous.conversation), *output)


def _as_history(message: Message) -> Message:
    """The field that an image came in is not one of this request's."""
    images = (replace(image, param="previous_response_id") for image in message.images)
    return replace(message, images=tuple(images))


def _messages(items: list[wire.Item]) -> Iterator[Message]:
    return (_message(item, f"input[{index}]") for index, item in enumerate(items))


def _message(item: wire.Item, path: str) -> Message:
    match item:
        case wire.MessageItem():
            bare = Message("system" if item.role == "developer" else item.role, "")
            return chats.saying(bare, _parts(item.content, f"{path}.content"))
        case wire.ReasoningItem():
            thought = "".join(part.text for part in item.content or item.summary)
            return Message("assistant", "", reasoning=thought)
        case wire.OutputItem():
            bare = Message("tool", "", tool_call_id=item.call_id)
            return chats.saying(bare, _parts(item.output, f"{path}.output"))
    return Message("assistant", "", tool_calls=(past_call(item),))


def _parts(parts: list[wire.TextPart | wire.ImagePart], path: str) -> Iterator[str | Image]:
    for at, part in enumerate(parts):
        if isinstance(part, wire.TextPart):
            yield part.text
        else:
            yield chats.image(part.image_url, f"{path}[{at}].image_url", part.detail)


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
    chat = Chat(
        chats.with_named_results(chats.with_turns_joined([*instructions, *conversation])),
        tools,
        choice,
        body.parallel_tool_calls,
        chats.thinking_variables(None, body.reasoning.effort),
    )
    if isinstance(format := body.text.format, wire.SchemaFormat):
        return chats.showing_schema(chat, format.schema_, format.description)
    return chat


def _format(options: wire.TextOptions) -> OutputFormat | None:
    if isinstance(options.format, wire.SchemaFormat):
        return OutputFormat(JsonSchema(options.format.schema_), "text.format")
    if options.format.type == "json_object":
        return OutputFormat(JsonSchema({"type": "object"}), "text.format")
    return None
