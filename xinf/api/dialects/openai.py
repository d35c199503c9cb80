"""OpenAI's chat and completion routes, and vLLM's for tokens."""

from collections.abc import Iterator
from dataclasses import replace

from fastapi import APIRouter, Response

from xinf.api.access import Access, allow
from xinf.api.dialects import chats
from xinf.api.dialects.openai_reply import ChatReply, CompletionReply
from xinf.api.ledger import Entry
from xinf.api.replies import REPLIES, GenerationResponse
from xinf.api.routing import Calling, Cluster, GuardedRoute, body_limit
from xinf.engine.request import SamplingParams
from xinf.errors import InvalidRequestError
from xinf.model.llm.chat import Chat, Image, Message, Tool, ToolCall
from xinf.model.llm.generation import (
    GenerationRequest,
    JsonSchema,
    OneOf,
    OutputFormat,
    Prompt,
    Regex,
)
from xinf.protocol import openai as wire

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/chat/completions", responses=REPLIES)
@allow(Access.INFERENCE)
@body_limit(chats.MAX_BODY_BYTES)
async def create_chat_completion(body: wire.ChatRequest, caller: Calling) -> Response:
    reply = ChatReply(body, body.n)
    chat = chat_from(body)
    if isinstance(body.response_format, wire.SchemaFormat):
        named = body.response_format.json_schema
        chat = chats.showing_schema(chat, named.schema_, named.description)
    request = replace(
        _request(reply.id, body, (chat,)),
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    return GenerationResponse(request, Entry(reply.id, body.request_id, body.model, caller), reply)


@router.post("/v1/completions", responses=REPLIES)
@allow(Access.INFERENCE)
async def create_completion(body: wire.CompletionRequest, caller: Calling) -> Response:
    prompts = tuple(each if isinstance(each, str) else tuple(each) for each in body.prompt)
    reply = CompletionReply(body, body.n * len(prompts))
    request = replace(_request(reply.id, body, prompts), logprobs=body.logprobs, echo=body.echo)
    return GenerationResponse(request, Entry(reply.id, body.request_id, body.model, caller), reply)


@router.post("/tokenize", include_in_schema=False)  # where vLLM has it
@router.post("/v1/tokenize")
@allow(Access.INFERENCE)
@body_limit(chats.MAX_BODY_BYTES)
async def tokenize(body: wire.TokenizeRequest, cluster: Cluster) -> wire.Tokenized:
    prompt = chat_from(body) if body.prompt is None else body.prompt
    tokens = await cluster.tokenize(body.model, prompt, body.add_special_tokens)
    return wire.Tokenized(tokens=list(tokens), count=len(tokens))


@router.post("/detokenize", include_in_schema=False)
@router.post("/v1/detokenize")
@allow(Access.INFERENCE)
async def detokenize(body: wire.DetokenizeRequest, cluster: Cluster) -> wire.Detokenized:
    return wire.Detokenized(prompt=await cluster.detokenize(body.model, tuple(body.tokens)))


def _request(id_: str, body: wire.GenerationBody, prompts: tuple[Prompt, ...]) -> GenerationRequest:
    return replace(
        request_from(id_, body, prompts),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        n=body.n,
        adapter=body.lora_name,
    )


def request_from(
    id_: str, body: wire.SamplingFields, prompts: tuple[Prompt, ...]
) -> GenerationRequest:
    sampling = SamplingParams(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        seed=body.seed,
        logit_bias=tuple({int(key): bias for key, bias in body.logit_bias.items()}.items()),
    )
    formats = list(_formats(body))
    if len(formats) > 1:
        raise InvalidRequestError(
            f"{formats[1].param}: a reply can have one format, and {formats[0].param} sets it too.",
            param=formats[1].param,
        )
    return GenerationRequest(
        id_,
        prompts,
        sampling,
        max_tokens=body.max_tokens,
        stop=tuple(body.stop),
        stop_token_ids=frozenset(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        stream=body.stream,
        format=formats[0] if formats else None,
    )


def _formats(body: wire.SamplingFields) -> Iterator[OutputFormat]:
    asked, structured = body.response_format, body.structured_outputs
    if isinstance(asked, wire.SchemaFormat):
        yield OutputFormat(JsonSchema(asked.json_schema.schema_), "response_format")
    if asked.type == "json_object":
        yield OutputFormat(JsonSchema({"type": "object"}), "response_format")
    if structured.json_object:
        yield OutputFormat(JsonSchema({"type": "object"}), "structured_outputs.json_object")
    for prefix, schema, pattern, options in (
        ("structured_outputs.", structured.json_, structured.regex, structured.choice),
        ("guided_", body.guided_json, body.guided_regex, body.guided_choice),
    ):
        if schema is not None:
            yield OutputFormat(JsonSchema(schema), f"{prefix}json")
        if pattern is not None:
            yield OutputFormat(Regex(pattern), f"{prefix}regex")
        if options is not None:
            yield OutputFormat(OneOf(tuple(options)), f"{prefix}choice")


def chat_from(body: wire.ChatFields) -> Chat:
    functions = (tool.function for tool in body.tools)
    tools = tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in functions)
    choice: chats.ToolChoice
    match body.tool_choice:
        case wire.NamedChoice(function=function):
            choice = chats.tool_named(function.name, tools)
        case wire.AllowedChoice(allowed_tools=allowed):
            choice = allowed.mode
            tools = chats.only((each.function.name for each in allowed.tools), tools)
        case word:
            choice = word
    thinking = chats.thinking_variables(body.enable_thinking, body.reasoning_effort)
    messages = (_message(each, f"messages[{index}]") for index, each in enumerate(body.messages))
    return Chat(
        chats.with_named_results(messages),
        tools,
        choice,
        body.parallel_tool_calls,
        thinking | body.chat_template_kwargs,
        body.continue_final_message,
    )


def _message(message: wire.ChatMessage, path: str) -> Message:
    bare = Message(
        role="system" if message.role == "developer" else message.role,
        content="",
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        tool_calls=tuple(
            ToolCall(call.id, call.function.name, call.function.arguments)
            for call in message.tool_calls
        ),
        tool_call_id=message.tool_call_id,
    )
    parts = (_part(part, f"{path}.content[{at}]") for at, part in enumerate(message.content))
    return chats.saying(bare, parts)


def _part(part: wire.TextPart | wire.ImagePart, path: str) -> str | Image:
    if isinstance(part, wire.TextPart):
        return part.text
    return chats.image(part.image_url.url, f"{path}.image_url", part.image_url.detail)
