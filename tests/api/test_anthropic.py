"""Anthropic's Messages API, through Anthropic's SDK."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.scripted import ANSWER, CALLS, PREFACE, THOUGHT, TOOLS
from tests.api.shapes import ASK, PAINT, Paint

CLIENT_TOOLS = [
    {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
    for tool in TOOLS
]
CACHED = {"cache_control": {"type": "ephemeral"}}
GREEDY = {"extra_body": {"temperature": 0}}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def sdk(smol):
    with anthropic.Anthropic(base_url=smol.url, api_key="unused", max_retries=0) as client:
        yield client


def send(sdk, model, messages=ASK, stream=False, **options):
    options = {"model": model, "messages": messages, "max_tokens": 96, **GREEDY} | options
    if not stream:
        return sdk.messages.create(**options)
    with sdk.messages.stream(**options) as events:
        return events.get_final_message()


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def count(sdk, model, messages, **options):
    return sdk.beta.messages.count_tokens(model=model, messages=messages, **options).input_tokens


@both_ways
def test_a_reply_is_the_chat_routes_and_stops_at_max_tokens(sdk, client, stream):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    chat = client.chat.completions.create(
        model="smol", messages=messages, temperature=0, max_tokens=4
    )
    marked = [{"type": "text", "text": "Be brief.", **CACHED}]
    for reply in (
        send(sdk, "smol", system=marked, max_tokens=4, stream=stream),
        send(sdk, "smol", messages, max_tokens=4, stream=stream),
    ):
        assert [block.text for block in reply.content] == [chat.choices[0].message.content]
        assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 4)
        assert prompt_tokens(reply) == chat.usage.prompt_tokens
    assert count(sdk, "smol", ASK, system="Be brief.") == chat.usage.prompt_tokens


def test_a_stream_starts_with_the_prompts_counts(sdk):
    start, *_, last, _ = sdk.messages.create(model="smol", messages=ASK, max_tokens=1, stream=True)
    assert prompt_tokens(start.message) == count(sdk, "smol", ASK)
    assert start.message.usage.input_tokens == last.usage.input_tokens > 0


@both_ways
def test_a_prefill_is_continued_up_to_a_stop_sequence(sdk, stream):
    messages = [*ASK, {"role": "assistant", "content": "one, two, three,"}]
    reply = send(sdk, "smol", messages, stop_sequences=["zzz", ", fi"], stream=stream)
    assert (reply.content[0].text, reply.stop_reason) == (" four", "stop_sequence")
    assert reply.stop_sequence == ", fi"


def test_a_full_context_is_not_called_max_tokens(sdk, scripted):
    room = 4096 - count(sdk, scripted, [{"role": "user", "content": ""}])
    reply = send(sdk, scripted, [{"role": "user", "content": "x" * (room - 1)}])
    assert reply.stop_reason == "model_context_window_exceeded"
    too_long = [{"role": "user", "content": "x" * (room + 10)}]
    assert count(sdk, scripted, too_long) == 4106
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*4106"):
        send(sdk, scripted, too_long, stream=True)


def test_a_changing_billing_header_does_not_spoil_the_prefix_cache(sdk, scripted):
    def usage(call):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={call};"}
        return send(sdk, scripted, system=[header, {"type": "text", "text": "Rules. " * 100}]).usage

    assert usage(1).cache_read_input_tokens < 32
    again = usage(2)
    assert again.input_tokens <= 32 < 700 < again.cache_read_input_tokens


@both_ways
def test_a_tool_loop_makes_the_chat_routes_prompt(sdk, client, scripted, stream):
    reply = send(sdk, scripted, tools=CLIENT_TOOLS, stream=stream)
    text, *uses = reply.content
    assert (text.text, [(use.name, use.input) for use in uses]) == (PREFACE, CALLS)
    assert reply.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": "Sun", **CACHED},
        {
            "type": "tool_result",
            "tool_use_id": uses[1].id,
            "content": [{"type": "text", "text": "Full"}],
            "is_error": True,
        },
    ]
    turns = [
        *ASK,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    last = send(sdk, scripted, turns, tools=CLIENT_TOOLS, stream=stream)
    assert (last.content[0].text, last.stop_reason) == (ANSWER, "end_turn")

    called = (
        client.chat.completions.create(model=scripted, messages=ASK, tools=TOOLS).choices[0].message
    )
    answers = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(called.tool_calls, ["Sun", "Error: Full"], strict=True)
    ]
    chat = client.chat.completions.create(
        model=scripted, messages=[*ASK, called, *answers], tools=TOOLS
    )
    assert chat.usage.prompt_tokens == prompt_tokens(last)


def test_a_deferred_tool_is_hidden_until_a_result_refers_to_it(sdk, scripted):
    search, note = CLIENT_TOOLS
    deferred = [search, note | {"defer_loading": True}]
    assert count(sdk, scripted, ASK, tools=deferred) == count(sdk, scripted, ASK, tools=[search])
    use = {"type": "tool_use", "id": "1", "name": search["name"], "input": {}}
    found = {"type": "tool_reference", "tool_name": note["name"]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [found]}
    turns = [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert count(sdk, scripted, turns, tools=deferred) == count(
        sdk, scripted, turns, tools=CLIENT_TOOLS
    )


def test_a_call_that_is_cut_short_keeps_what_there_is(sdk, scripted):
    reply = send(sdk, scripted, tools=CLIENT_TOOLS, max_tokens=4)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {"city": "Zür"})


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "paint"}], ids=str)
def test_tool_choice_is_enforced(sdk, choice):
    tools = [{"name": "paint", "input_schema": PAINT}]
    choice = choice | {"disable_parallel_tool_use": True}
    [use] = send(sdk, "smol", tools=tools, tool_choice=choice).content
    Paint.model_validate(use.input, strict=True)


def test_the_sdk_parses_a_schemas_reply(sdk):
    reply = sdk.messages.parse(
        model="smol", messages=ASK, max_tokens=96, output_format=Paint, **GREEDY
    )
    assert isinstance(reply.parsed_output, Paint)
    assert prompt_tokens(reply) > count(sdk, "smol", ASK) + 40  # the model is shown the schema


@both_ways
@pytest.mark.parametrize(("display", "shown"), [("summarized", THOUGHT), ("omitted", "")])
def test_thinking_comes_as_a_block_that_can_be_sent_back(sdk, scripted, stream, display, shown):
    reply = send(sdk, scripted, thinking={"type": "adaptive", "display": display}, stream=stream)
    thinking, text = reply.content
    assert (thinking.thinking, text.text) == (shown, ANSWER)

    def after(content, keep="all"):
        turn = [{"role": "assistant", "content": content}, *ASK]
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        return count(sdk, scripted, [*ASK, *turn, *turn], context_management=edits)

    size = len(f"<think>{THOUGHT}</think>".encode())
    assert after([thinking, text]) == after([text]) + 2 * size
    assert after([thinking, text], {"type": "thinking_turns", "value": 1}) == after([text]) + size


@both_ways
def test_thinking_is_closed_at_its_budget_and_an_answer_follows(sdk, scripted, stream):
    thinking = {"type": "enabled", "budget_tokens": 1}
    shaped = {"format": {"type": "json_schema", "schema": {"const": 4}}}
    reply = send(sdk, scripted, thinking=thinking, output_config=shaped, stream=stream)
    thought, text = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Two and two", "4", "end_turn")
    assert prompt_tokens(reply) == count(
        sdk, scripted, ASK, thinking=thinking, output_config=shaped
    )


def test_a_request_as_claude_code_sends_it_gets_well_formed_events(smol, scripted):
    body = {
        "model": scripted,
        "max_tokens": 32000,
        "system": [{"type": "text", "text": "You code.", **CACHED}],
        "messages": [*ASK, {"role": "system", "content": "A reminder."}, *ASK],
        "tools": CLIENT_TOOLS,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    Message.model_validate(smol.post("/v1/messages?beta=true", body, headers=headers).json())
    lines = smol.post("/v1/messages?beta=true", body | {"stream": True}).text.splitlines()
    read = TypeAdapter(RawMessageStreamEvent).validate_json
    kinds = [read(line.removeprefix("data: ")).type for line in lines[1::3]]
    assert lines[::3] == [f"event: {kind}" for kind in kinds]
    block = ["content_block_start", "content_block_stop"]
    frame = [kind for kind in kinds if kind != "content_block_delta"]
    assert frame == ["message_start", *block, *block, "message_delta", "message_stop"]


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
STORED = {"type": "image", "source": {"type": "file", "file_id": "1"}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        (user(STORED), "messages[0].content[0].source.type: 'file' is not supported"),
        (user({"type": "tool_result", "tool_use_id": "1", "content": [STORED]}), "'file' is not"),
        (user({"type": "thinking", "thinking": "?"}), "messages[0].content: a thinking block"),
        ({"messages": [*ASK, {"role": "assistant", "content": [USE]}]}, "its tool_result"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "tool", "name": "nothing"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_in_anthropics_error_shape(server, change, words):
    reply = server.post("/v1/messages", {"model": "m", "messages": ASK, "max_tokens": 1} | change)
    body = reply.json()
    assert (reply.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert words in body["error"]["message"]


def test_an_unknown_model_is_not_found(sdk):
    with pytest.raises(anthropic.NotFoundError, match="Did you mean 'smol'") as raised:
        send(sdk, "smoll")
    assert raised.value.body["error"]["type"] == "not_found_error"
