"""Whatever is sent, the answer is a 4xx that says what to change."""

import json
import pickle

import openai
import pytest

from xinf import errors

CHAT = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
COMPLETION = {"model": "smol", "prompt": "Hi", "max_tokens": 1}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "f"}}
JSON = {"Content-Type": "application/json"}


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    body = reply.json()
    assert body["detail"] == body["error"]["message"]
    assert len(body["detail"]) < 500
    return body["error"]


def user(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": CHAT["messages"] * 5000}, "messages"),
        (user(None), "messages[0].content"),
        (user("Hi", role="wizard"), "messages[0].role"),
        (user("Hi", tool_calls=[CALL]), "messages[0].tool_calls"),
        (user("Hi", tool_call_id="1"), "messages[0].tool_call_id"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content[0].image_url.url"),
        (user([{"type": "input_audio"}]), "messages[0].content[0].type"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 5}, "top_p"),
        ({"top_k": 10**30}, "top_k"),
        ({"min_p": float("inf")}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": ""}, "stop[0]"),
        ({"stop": ["x"] * 100_000}, "stop"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
        ({"n": 129}, "n"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [TOOL] * 513}, "tools"),
        ({"tools": [TOOL] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": ["text"]}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"guided_json": json.loads('{"items":' * 64 + "{}" + "}" * 64)}, "guided_json"),
        ({"guided_json": {"description": "x" * 2**18}}, "guided_json"),
        ({"guided_json": {"maximum": float("inf")}}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"type": "colour"}}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs"),
        ({"continue_final_message": True}, "continue_final_message"),
        (
            user("Hi", role="assistant", tool_calls=[CALL]) | {"continue_final_message": True},
            "continue_final_message",
        ),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"temprature": 0}, "temprature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_field_is_named(smol, change, param):
    error = refusal(smol.post("/v1/chat/completions", data=json.dumps(CHAT | change), headers=JSON))
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": []},
        {"prompt": ""},
        {"prompt": ["one"] * 129},
        {"prompt": [49152]},
        {"prompt": {"text": "one"}},
        {"max_tokens": 0},
        {"logprobs": 21},
        {"best_of": 2},
        {"suffix": "."},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_bad_completion_field_is_named(smol, change):
    assert [refusal(smol.post("/v1/completions", COMPLETION | change))["param"]] == list(change)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"prompt": ["one", 2]}, "prompt[1]"),
        ({"prompt": [1, "two"]}, "prompt[1]"),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": [[1, -1]]}, "prompt[0][1]"),
        ({"prompt": ["one"] * 65, "n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_list_of_prompts_is_blamed_exactly(smol, change, param):
    assert refusal(smol.post("/v1/completions", COMPLETION | change))["param"] == param


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"null", id="null"),
        pytest.param(b"[]", id="array"),
        pytest.param(b'{"model": "smol",', id="cut short"),
        pytest.param(b'{"model": "smol", "prompt": "\xff"}', id="not UTF-8"),
        pytest.param(rb'{"model": "smol", "prompt": "\ud800"}', id="lone surrogate"),
        pytest.param(b'{"seed": ' + b"9" * 100_000 + b"}", id="huge integer"),
        pytest.param(b"[" * 100_000 + b"]" * 100_000, id="deep"),
        pytest.param(json.dumps(dict.fromkeys(range(100_000), 1)).encode(), id="wide"),
    ],
)
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/models"])
def test_a_malformed_body_is_a_400(server, route, body):
    assert "body" in refusal(server.post(route, data=body, headers=JSON))["message"]


def test_a_body_that_is_not_declared_as_json_is_refused(server):
    reply = server.post("/v1/completions", data=json.dumps(COMPLETION))
    assert "Content-Type" in refusal(reply)["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_giant_body_is_a_413(server, chunked):
    blocks = [b" " * 2**20] * 9
    body = iter(blocks) if chunked else b"".join(blocks)
    reply = server.post("/v1/completions", data=body, headers=JSON)
    assert str(8 * 2**20) in refusal(reply, 413)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_refused_with_both_counts_before_any_event(client, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="smol", prompt=" word" * 3000, stream=stream)
    assert raised.value.code == "context_length_exceeded"
    assert "3000" in raised.value.message
    assert "2048" in raised.value.message


@pytest.mark.parametrize("words", [3000, 1_500_000])
def test_a_chat_over_the_context_blames_its_messages(smol, words):
    error = refusal(smol.post("/v1/chat/completions", CHAT | user(" word" * words)))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_bad_requests_leave_a_running_one_unharmed(smol, client):
    options = {"model": "smol", "prompt": "Once upon a time", "max_tokens": 48, "seed": 1}
    alone = client.completions.create(**options).choices[0].text
    with client.completions.create(**options, stream=True) as stream:
        for change in ({"top_p": 5}, {"logit_bias": {"999999": 1}}, {"prompt": " a" * 3000}):
            refusal(smol.post("/v1/completions", COMPLETION | change))
        assert "".join(chunk.choices[0].text for chunk in stream) == alone


def test_an_unknown_model_lists_the_near_matches(client):
    with pytest.raises(openai.NotFoundError, match="Did you mean 'smol'"):
        client.chat.completions.create(**CHAT | {"model": "smoll"})


def test_a_model_with_no_chat_template_points_to_completions(server, narrow):
    reply = server.post("/v1/chat/completions", CHAT | {"model": narrow})
    assert "/v1/completions" in refusal(reply)["message"]


def test_an_unknown_route_has_the_same_error_shape(server):
    refusal(server.get("/v1/nothing"), 404)
    refusal(server.get("/v1/completions"), 405)


@pytest.mark.parametrize("kind", errors._SENT_BY_SERVER)
def test_an_error_survives_json_and_pickle(kind):
    error = kind("Oh no.", param="p", code="c")
    sent = errors.error_from_response(error.status, error.to_body())
    for copy in (sent, pickle.loads(pickle.dumps(error))):
        assert (type(copy), str(copy), copy.param, copy.code) == (kind, "Oh no.", "p", "c")


def test_what_is_not_supported_is_not_called_a_mistake(smol):
    image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    assert "support" in refusal(smol.post("/v1/chat/completions", CHAT | image))["message"]
    labels = {"prompt_cache_key": "a", "safety_identifier": "b"}
    assert smol.post("/v1/chat/completions", CHAT | labels).ok
