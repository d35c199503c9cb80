"""The Responses API, through OpenAI's SDK."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.scripted import ANSWER, CALLS, PREFACE, THOUGHT, TOOLS, WEATHER, prompt_of
from tests.api.shapes import ASK, PAINT, Paint
from xinf.api.keyring import Caller
from xinf.api.response_store import ResponseStore, StoredResponse
from xinf.errors import NotFoundError
from xinf.model.llm.chat import Image, Message

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
AGENT_TOOLS = [
    {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False},
    {"type": "web_search", "external_web_access": False},
    {
        "type": "namespace",
        "name": "notes",
        "description": "A notebook.",
        "tools": [{"type": "custom", "name": "write", "description": "Add.", "format": GRAMMAR}],
    },
]


@pytest.fixture(scope="module")
def event_type():
    return TypeAdapter(ResponseStreamEvent)


def events_of(server, event_type, **body):
    """Checked against the SDK's types, which the SDK itself does not do."""
    reply = server.post("/v1/responses", {"stream": True, **body})
    assert reply.ok, reply.text
    events = []
    for lines in reply.text.strip().split("\n\n"):
        name, data = lines.split("\n")
        events.append(event_type.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def kinds(events):
    """With each run of deltas as one."""
    names = [event.type.removeprefix("response.") for event in events]
    return [name for before, name in zip([None, *names], names, strict=False) if name != before]


def test_a_string_and_items_give_what_the_chat_route_gives(client):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    chat = client.chat.completions.create(
        model="smol", messages=messages, temperature=0, max_tokens=4
    )
    parts = [{"type": "input_text", "text": text} for text in ("Which", " paint?")]
    for fields in (
        {"instructions": "Be brief.", "input": "Which paint?"},
        {
            "input": [
                {"role": "developer", "content": "Be brief."},
                {"type": "message", "role": "user", "content": parts},
            ]
        },
    ):
        reply = client.responses.create(model="smol", temperature=0, max_output_tokens=4, **fields)
        assert reply.output_text == chat.choices[0].message.content
        assert reply.usage.input_tokens == chat.usage.prompt_tokens
        assert (reply.status, reply.incomplete_details.reason) == (
            "incomplete",
            "max_output_tokens",
        )
        assert reply.output[0].status == "incomplete"


def test_reasoning_and_text_stream_as_whole_items(server, event_type, scripted):
    events = events_of(server, event_type, model=scripted, input="?", reasoning={"effort": "low"})

    def item(text):
        added, done = (
            ["output_item.added", "content_part.added"],
            ["content_part.done", "output_item.done"],
        )
        return [*added, f"{text}.delta", f"{text}.done", *done]

    expected = [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *item("output_text"),
        "completed",
    ]
    assert kinds(events) == expected
    response = events[-1].response
    assert [each.content[0].text for each in response.output] == [THOUGHT, ANSWER]
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_a_stream_that_is_cut_short_ends_as_incomplete(server, event_type, scripted):
    events = events_of(
        server, event_type, model=scripted, input="?", tools=FUNCTIONS, max_output_tokens=4
    )
    assert events[-1].type == "response.incomplete"
    assert [item.status for item in events[-1].response.output] == ["completed", "incomplete"]


def test_the_sdk_streams_function_calls(client, scripted):
    with client.responses.stream(model=scripted, input="?", tools=FUNCTIONS) as stream:
        deltas = [e for e in stream if e.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    calls = response.output[1:]
    assert response.output_text == PREFACE
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert {e.item_id: e.snapshot for e in deltas} == {call.id: call.arguments for call in calls}


def test_an_agents_turns_work_as_codex_sends_them(server, event_type, scripted):
    body = {
        "model": scripted,
        "instructions": "You code.",
        "input": [{"type": "message", "role": "developer", "content": "Take care."}, *ASK, *ASK],
        "tools": AGENT_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    first = events_of(server, event_type, **body)[-1].response
    assert [tool.type for tool in first.tools] == ["function", "namespace"]
    _, weather, note = first.output
    assert (note.type, note.namespace, note.name) == ("custom_tool_call", "notes", "write")
    assert note.input == CALLS[1][1]["input"]

    body["input"] += [item.model_dump(exclude_unset=True) for item in first.output]
    body["input"] += [
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Sun"},
        {"type": "custom_tool_call_output", "call_id": note.call_id, "output": "Done"},
    ]
    assert events_of(server, event_type, **body)[-1].response.output_text == ANSWER


def test_the_sdk_parses_a_schemas_reply(client):
    reply = client.responses.parse(model="smol", input=ASK, text_format=Paint, temperature=0)
    assert isinstance(reply.output_parsed, Paint)


def test_a_named_tool_is_enforced(client):
    [call] = client.responses.create(
        model="smol",
        input=ASK,
        temperature=0,
        tools=[*FUNCTIONS, {"type": "function", "name": "paint", "parameters": PAINT}],
        tool_choice={"type": "function", "name": "paint"},
    ).output
    assert call.name == "paint"
    Paint.model_validate_json(call.arguments)


def test_a_previous_response_brings_its_turns_but_not_its_instructions(server, client, scripted):
    def ask(**fields):
        return client.responses.create(model=scripted, tools=FUNCTIONS, **fields)

    first = ask(input=ASK, instructions="Forgotten.")
    calls = first.output[1:]
    outputs = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    second = ask(input=outputs, previous_response_id=first.id)
    client.responses.delete(first.id)
    third = ask(input="More", previous_response_id=second.id)

    called = [
        {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    messages = [
        *ASK,
        {"role": "assistant", "content": PREFACE, "tool_calls": called},
        *({"role": "tool", "tool_call_id": call.call_id, "content": "ok"} for call in calls),
        {"role": "assistant", "content": ANSWER},
        {"role": "user", "content": "More"},
    ]
    chat = client.chat.completions.create(model=scripted, messages=messages, tools=TOOLS)
    assert "Zürich" in prompt_of(server, scripted, messages=messages)
    assert chat.usage.prompt_tokens == third.usage.input_tokens
    assert chat.usage.prompt_tokens_details.cached_tokens >= chat.usage.prompt_tokens - 32


def test_a_response_can_be_read_until_it_is_deleted(server, client, scripted):
    made = client.responses.create(model=scripted, input="?", metadata={"job": "7"})
    assert client.responses.retrieve(made.id) == made
    assert Response.model_validate(server.get(f"/v1/responses/{made.id}").json()).metadata == {
        "job": "7"
    }
    client.responses.delete(made.id)
    for gone in (made, client.responses.create(model=scripted, input="?", store=False)):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError) as raised:
            client.responses.create(model=scripted, input="?", previous_response_id=gone.id)
        assert raised.value.param == "previous_response_id"


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": []}, "input"),
        ({"input": "word " * 1000}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]},
            "input[0].content[0].file_id",
        ),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [AGENT_TOOLS[2] | {"tools": FUNCTIONS * 200}] * 2}, "tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, scripted, change, param):
    reply = server.post("/v1/responses", {"model": scripted, "input": "?", **change})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


ANN, BOB = Caller("ann", "inference"), Caller("bob", "admin")


def held(store, owner, ids):
    found = []
    for response_id in ids:
        try:
            found.append(store.get(owner, response_id).body["id"])
        except NotFoundError:
            continue
    return "".join(found)


@pytest.mark.parametrize("limit", [{"max_entries": 4}, {"max_bytes": 45_000}], ids=str)
def test_a_full_store_drops_the_least_used_of_the_key_that_holds_most(limit):
    store = ResponseStore(**limit)
    for owner, response_id in [(BOB, "z"), *((ANN, letter) for letter in "abcde")]:
        store.put(owner, response_id, StoredResponse({"id": response_id, "text": "x" * 10_000}, ()))
        held(store, ANN, "a")
    assert (held(store, ANN, "abcdez"), held(store, BOB, "abcdez")) == ("ade", "z")


def test_images_count_towards_the_stores_bytes_and_too_many_push_nothing_out():
    store = ResponseStore(max_bytes=25_000)
    for response_id, size in zip("abcd", (10_000, 10_000, 10_000, 30_000), strict=True):
        message = Message("user", "", images=(Image("x" * size, "input"),))
        store.put(ANN, response_id, StoredResponse({"id": response_id}, (message,)))
    assert held(store, ANN, "abcd") == "bc"
