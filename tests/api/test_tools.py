"""Tools, schemas and reasoning on the chat route, through OpenAI's SDK and LangChain."""

import json
import re
from functools import partial

import openai
import pytest

from tests.api.scripted import ANSWER, CALLS, PREFACE, THOUGHT, TOOLS, function, prompt_of
from tests.api.shapes import ASK, PAINT, Paint


def chat(client, model, messages=ASK, stream=False, **options):
    """Its first choice, as the SDK puts it together."""
    options = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 96} | options
    if not stream:
        return client.chat.completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


@pytest.mark.parametrize("stream", [False, True])
def test_text_and_parallel_calls_come_apart_with_no_markup(client, scripted, stream):
    choice = chat(client, scripted, tools=TOOLS, stream=stream)
    assert (choice.message.content, calls_of(choice.message)) == (PREFACE, CALLS)
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_calls_can_be_limited_to_one_or_none(client, scripted):
    one = chat(client, scripted, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(one.message) == CALLS[:1]
    assert chat(client, scripted, tools=TOOLS, tool_choice="none").message.tool_calls is None


@pytest.mark.parametrize("content", [{}, {"content": None}])
@pytest.mark.parametrize("model", ["smol", "scripted"])
def test_a_call_and_its_result_reach_the_prompt(smol, client, scripted, model, content):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "tool_call_id": "c1", "content": "Sleet"},
    ]
    assert re.search("Oslo.*Sleet", prompt_of(smol, model, messages=messages, tools=TOOLS), re.S)
    assert chat(client, model, messages, tools=TOOLS, max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_with_calls_can_be_sent_back_as_the_sdk_dumps_it(client, scripted, stream):
    message = chat(client, scripted, tools=TOOLS, stream=stream).message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    again = chat(client, scripted, [*ASK, message.model_dump(), *results], tools=TOOLS)
    assert again.message.content == ANSWER


NAMED = {"type": "function", "function": {"name": "paint"}}


@pytest.mark.parametrize(
    ("others", "tool_choice"),
    [
        ([], "required"),
        (TOOLS, NAMED),
        (TOOLS, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_call_is_enforced_on_a_model_with_no_tool_template(client, others, tool_choice):
    tools = [*others, function("paint", PAINT)]
    choice = chat(client, "smol", tools=tools, tool_choice=tool_choice, parallel_tool_calls=False)
    [(name, arguments)] = calls_of(choice.message)
    assert (name, choice.message.content, choice.finish_reason) == ("paint", None, "tool_calls")
    Paint.model_validate(arguments, strict=True)


def test_a_model_that_repeats_a_required_call_ends_with_each_call_once(client):
    tools = [function("paint", PAINT)]
    choice = chat(client, "smol", tools=tools, tool_choice="required", max_tokens=256)
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    paints = [Paint.model_validate(arguments) for _, arguments in calls_of(choice.message)]
    assert len(paints) == len(set(map(repr, paints)))


def test_the_sdk_parses_a_schemas_reply_and_can_send_it_back(client):
    reply = client.chat.completions.parse(model="smol", messages=ASK, response_format=Paint, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Paint)
    sent_back = reply.choices[0].message.model_dump(warnings=False)
    assert chat(client, "smol", [*ASK, sent_back, *ASK], max_tokens=1).finish_reason == "length"


def test_a_reply_to_an_open_schema_ends_with_the_keys_that_it_lists(client):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    format = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    ask = [{"role": "user", "content": "Invent a person."}]
    choice = chat(client, "smol", ask, response_format=format)
    assert (choice.finish_reason, [*json.loads(choice.message.content)]) == ("stop", [*fields])


def test_both_openai_routes_show_the_model_a_schema_and_its_description(client, scripted):
    named = {"name": "n", "description": "A sum.", "schema": {"const": 4}}
    brief = {"role": "system", "content": "Be brief."}
    shown = 'Be brief.\n\nA sum.\n\nAnswer with JSON that fits this schema:\n{"const": 4}'
    create = partial(client.chat.completions.create, model=scripted)
    expected = create(messages=[brief | {"content": shown}, *ASK]).usage.prompt_tokens
    format = {"type": "json_schema", "json_schema": named}
    assert create(messages=[brief, *ASK], response_format=format).usage.prompt_tokens == expected
    text = {"format": {"type": "json_schema", **named}}
    reply = client.responses.create(model=scripted, input=[brief, *ASK], text=text)
    assert (reply.usage.input_tokens, reply.output_text) == (expected, "4")


def test_json_object_is_an_object(client):
    messages = [{"role": "user", "content": 'Repeat this JSON: {"a": 1}'}]
    choice = chat(client, "smol", messages, response_format={"type": "json_object"})
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("kind", "shape", "pattern"),
    [
        ("regex", r"[a-c]{2}-\d", r"[a-c]{2}-\d"),
        ("choice", ['a "b"', "ç.*"], r'a "b"|ç\.\*'),
        ("json", {"enum": [41, 42]}, r"\s*4[12]"),
        ("json", '{"const": 7}', r"\s*7"),
    ],
)
def test_vllms_spellings_constrain_both_routes(client, kind, shape, pattern):
    choice = chat(client, "smol", extra_body={"structured_outputs": {kind: shape}})
    assert re.fullmatch(pattern, choice.message.content)
    guided = {f"guided_{kind}": shape}
    reply = client.completions.create(model="smol", prompt="A:", temperature=0, extra_body=guided)
    assert re.fullmatch(pattern, reply.choices[0].text)


@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_schema_is_a_400_before_any_event(client, stream):
    bad = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, "smol", response_format=bad, stream=stream)
    assert raised.value.param == "response_format"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": True},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
        {"chat_template_kwargs": '{"enable_thinking": true}'},
    ],
    ids=str,
)
def test_reasoning_that_the_template_opens_has_its_own_field(client, scripted, switch, stream):
    message = chat(client, scripted, extra_body=switch, stream=stream).message
    assert (message.reasoning_content, message.content) == (THOUGHT, ANSWER)


def test_reasoning_is_counted_and_can_be_switched_off(client, scripted):
    def usage(effort):
        options = {"model": scripted, "messages": ASK, "reasoning_effort": effort}
        return client.chat.completions.create(**options).usage

    thinking = usage("high")
    assert 2 <= thinking.completion_tokens_details.reasoning_tokens <= 4  # with its closing tag
    assert thinking.completion_tokens == 7
    assert usage("none").completion_tokens_details.reasoning_tokens == 0


def test_earlier_reasoning_reaches_the_template(server, scripted):
    earlier = {"role": "assistant", "content": "Red.", "reasoning_content": "Hmm."}
    prompt = prompt_of(server, scripted, messages=[*ASK, earlier, *ASK])
    assert "<think>Hmm.</think>Red." in prompt


def test_the_final_message_can_be_continued(client):
    messages = [*ASK, {"role": "assistant", "content": "one, two, three,"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(client, "smol", messages, max_tokens=1, extra_body=extra).message.content == " four"


@pytest.fixture
def langchain(smol, client):
    from langchain_openai import ChatOpenAI

    def model(uid, **options):
        where = {"base_url": f"{smol.url}/v1", "api_key": "unused", "http_client": client._client}
        return ChatOpenAI(model=uid, temperature=0, max_retries=0, **where, **options)

    return model


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_runs_a_tool_loop(langchain, scripted, use_responses_api):
    from langchain_core.messages import ToolMessage

    model = langchain(scripted, use_responses_api=use_responses_api).bind_tools(TOOLS)
    first, *rest = model.stream(ASK)
    reply = sum(rest, first)
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == CALLS
    results = [ToolMessage("ok", tool_call_id=call["id"]) for call in reply.tool_calls]
    assert model.invoke([*ASK, reply, *results]).text == ANSWER


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    model = langchain("smol").with_structured_output(Paint, method=method, strict=True)
    assert isinstance(model.invoke(ASK), Paint)
