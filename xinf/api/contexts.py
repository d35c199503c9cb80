"""KV contexts: sequences that stay in the engine, for programs that do their own decoding."""

import asyncio
from array import array
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from xinf.api.access import Access, allow
from xinf.api.answers import answer
from xinf.api.context_directory import Record
from xinf.api.dialects.context_reply import ContextReply
from xinf.api.dialects.openai import chat_from, request_from
from xinf.api.ledger import Entry
from xinf.api.replies import REPLIES, GenerationResponse
from xinf.api.routing import Calling, GuardedRoute, Server, state_of
from xinf.engine.history import joined
from xinf.engine.request import Prediction, Reading
from xinf.errors import InvalidRequestError, XinfError
from xinf.model.llm.chat import Chat
from xinf.model.llm.choice import finite
from xinf.model.llm.contexts import operations
from xinf.model.llm.contexts.operations import Embeddings, Operation, Outcome
from xinf.model.llm.generation import Ending, GenerationRequest
from xinf.protocol import contexts as wire
from xinf.protocol.openai import ChatFields

router = APIRouter(prefix="/v1/contexts", route_class=GuardedRoute)


@router.post("")
@allow(Access.INFERENCE)
async def create_context(
    body: wire.CreateContext, server: Server, caller: Calling
) -> wire.ContextDescription:
    gateway, directory = server.gateway, server.contexts
    uid, adapter = gateway.supervisor.adapters.resolve(body.model, body.adapter, "adapter")
    replica_id = await gateway.choose_replica(uid)
    record = Record(
        directory.new_id(), caller, uid, replica_id, adapter, body.name, body.idle_timeout
    )
    path = gateway.supervisor.adapters.path_of(uid, adapter)
    with directory.adding(record):
        replica = gateway.replica(uid, replica_id)
        await replica.create_context(record.id, adapter, path, record.idle_timeout)
    return record.describe()


@router.get("")
@allow(Access.INFERENCE)
async def list_contexts(server: Server, caller: Calling) -> wire.ContextList:
    return wire.ContextList(data=[record.describe() for record in server.contexts.live(caller)])


@router.get("/{id}")
@allow(Access.INFERENCE)
async def describe_context(id: str, server: Server, caller: Calling) -> wire.ContextWithTokens:
    record = server.contexts.find(caller, id)
    with server.contexts.using(record):
        replica = server.gateway.replica(record.uid, record.replica_id)
        return _with_tokens(record, await replica.describe_context(record.id))


@router.delete("/{id}")
@allow(Access.INFERENCE)
async def delete_context(id: str, server: Server, caller: Calling) -> wire.ContextDeleted:
    """It ends an operation under way. A context that is gone can still be deleted."""
    record = server.contexts.find(caller, id)
    server.contexts.remove(record)
    with suppress(XinfError):  # if the replica is there at all, the idle timeout frees it
        await server.gateway.replica(record.uid, record.replica_id).delete_context(record.id)
    return wire.ContextDeleted(id=record.id)


@router.post("/{id}/append")
@allow(Access.INFERENCE)
async def append_to_context(
    id: str, body: wire.AppendToContext, request: Request
) -> wire.ContextWithTokens:
    record = _find(request, id)
    content = _chat(body) if body.messages else body.text or tuple(body.tokens or ())
    try:
        outcome = await _run(request, record, operations.Append(record.id, content))
    except InvalidRequestError as error:
        if error.param == "prompt":  # as the tokenizer calls any text
            error.param = "messages" if body.messages else "text"
        raise
    return _with_tokens(record, outcome)


@router.post("/{id}/generate", responses=REPLIES)
@allow(Access.INFERENCE)
async def generate_in_context(id: str, body: wire.GenerateInContext, request: Request) -> Response:
    record = _find(request, id)
    asked = replace(
        request_from(uuid4().hex, body, ((),)),
        context_id=record.id,
        logprobs=0 if body.logprobs else None,
    )
    return _Continuation(record, asked, body.request_id)


@router.post("/{id}/forward", response_model=wire.Forwarded)
@allow(Access.INFERENCE)
async def forward_context(id: str, body: wire.ForwardContext, request: Request) -> Response:
    record = _find(request, id)
    rows = tuple(array("f", row).tobytes() for row in body.embeddings)
    reading = Reading(tuple(body.positions), body.top_k, tuple(body.token_ids), body.hidden_state)
    append = operations.Append(record.id, Embeddings(rows) if rows else (*body.tokens,), reading)
    outcome = await _run(request, record, append)
    reply = await asyncio.to_thread(_forwarded, record.describe(outcome), outcome)
    return Response(reply, media_type="application/json")


@router.post("/{id}/fork")
@allow(Access.INFERENCE)
async def fork_context(
    id: str, request: Request, server: Server, body: wire.ForkContext | None = None
) -> wire.ContextDescription:
    parent, body = _find(request, id), body or wire.ForkContext()
    timeout = body.idle_timeout or parent.idle_timeout
    home = parent.owner, parent.uid, parent.replica_id, parent.adapter
    fork = Record(server.contexts.new_id(), *home, body.name, timeout)
    with server.contexts.adding(fork):
        outcome = await _run(request, parent, operations.Fork(parent.id, fork.id, timeout))
    parent.describe(outcome)
    return fork.describe(replace(outcome, computed_tokens=0))


@router.post("/{id}/truncate")
@allow(Access.INFERENCE)
async def truncate_context(
    id: str, body: wire.TruncateContext, request: Request
) -> wire.ContextDescription:
    record = _find(request, id)
    return record.describe(await _run(request, record, operations.Truncate(record.id, body.length)))


@router.post("/{id}/mask")
@allow(Access.INFERENCE)
async def mask_context(
    id: str, body: wire.MaskContext, request: Request
) -> wire.ContextDescription:
    record = _find(request, id)
    hide, show = (joined((start, end) for start, end in each) for each in (body.hide, body.show))
    change = operations.SetMask(record.id, hide, show, body.drop)
    return record.describe(await _run(request, record, change))


class _Continuation(GenerationResponse):
    def __init__(self, record: Record, asked: GenerationRequest, name: str | None) -> None:
        entry = Entry(asked.id, name, record.uid, record.owner, record.replica_id)
        super().__init__(asked, entry, ContextReply(record))
        self._record = record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with state_of(scope).contexts.turn(self._record):
            # An abort that is sent now would overtake the request, and miss it.
            if not await Request(scope, receive).is_disconnected():
                await super().__call__(scope, receive, send)

    def _owed(self, ending: Ending) -> Ending:
        """The prompt was counted as it was appended."""
        return replace(ending, prompt_tokens=0, cached_tokens=0)


def _find(request: Request, id_or_name: str) -> Record:
    return state_of(request.scope).contexts.find(request.scope["user"], id_or_name)


async def _run(request: Request, record: Record, operation: Operation) -> Outcome:
    async with state_of(request.scope).contexts.turn(record):
        return await answer(request, record.uid, operation, replica_id=record.replica_id)


def _chat(body: wire.AppendToContext) -> Chat:
    fields = ChatFields.model_construct(
        messages=body.messages, tools=body.tools, chat_template_kwargs=body.chat_template_kwargs
    )
    chat = chat_from(fields)
    if chat.images:
        param = chat.images[0].param
        raise InvalidRequestError(
            f"{param}: a context takes no images. Use /v1/chat/completions.",
            param=param,
            code="unsupported_parameter",
        )
    opens_reply = body.add_generation_prompt
    if opens_reply is None:
        opens_reply = chat.messages[-1].role in ("user", "tool")
    return replace(chat, opens_reply=opens_reply)


def _with_tokens(record: Record, outcome: Outcome) -> wire.ContextWithTokens:
    return wire.ContextWithTokens(**dict(record.describe(outcome)), tokens=list(outcome.tokens))


def _forwarded(description: wire.ContextDescription, outcome: Outcome) -> str:
    """One output at a time: a million objects at once would keep the collector busy for seconds."""
    outputs = ",".join(_output(*each).model_dump_json() for each in outcome.predictions)
    return f'{description.model_dump_json().removesuffix("}")},"outputs":[{outputs}]}}'


def _output(position: int, found: Prediction) -> wire.PositionOutput:
    return wire.PositionOutput(
        position=position,
        top=[wire.TokenLogprob(token=token, logprob=finite(value)) for token, value in found.top],
        logprobs=list(map(finite, found.logprobs)),
        hidden_state=list(found.hidden_state),
    )
