"""The same answers on every engine: a real server, the real engine and OpenAI's SDK."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import jsonschema
import openai
import psutil
import pytest

from tests.contract import stock
from tests.contract.engines import chosen_engines
from tests.contract.launched import COUNTING, QUESTION, Launched
from tests.servers import is_gone, wait_until

CONTEXT, RUNNING, QUEUED = 512, 4, 1
EMOJI = "😀" * 7  # three tokens each, and the model goes on with more
ENDLESS = {"ignore_eos": True, "max_tokens": None}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "東京"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}

# What some engine cannot do: the fields that ask for it, and those that a refusal may name.
OPTIONAL = {
    "seed": ({"seed": 1, "temperature": 1}, ("seed",)),
    "prompt logprobs": ({"echo": True, "logprobs": 1}, ("echo", "logprobs")),
    "two penalties": ({"frequency_penalty": 1, "repetition_penalty": 1.2}, ("frequency_penalty",)),
    "large penalty": ({"repetition_penalty": 3}, ("repetition_penalty",)),
    "biased logprobs": ({"logprobs": 1, "logit_bias": {"500": 100}}, ("logprobs",)),
}


@pytest.fixture(scope="module", params=chosen_engines(), ids=lambda engine: engine.name)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def model(server, engine):
    uid = server.launch(
        engine.model(),
        model_uid="contract",
        model_engine=engine.name,
        context_length=CONTEXT,
        max_num_seqs=RUNNING,
        max_queued_requests=QUEUED,
        **engine.options,
    )
    with server.openai() as client:
        yield Launched(server, client, uid)
    server.delete(f"/v1/models/{uid}")


def needs(engine, feature):
    if feature in engine.refuses:
        pytest.skip(f"{engine.name} refuses it, which another test checks")


def needs_child(engine):
    if not engine.has_child:
        pytest.skip("the built-in engine runs in the model's own process")


def test_a_chat_equals_stock_transformers_streamed_or_not(model):
    prompt = stock.encode_chat(QUESTION)
    expected = stock.greedy(prompt, 32)
    assert expected[-1] == stock.tokenizer().eos_token_id

    reply = model.chat(max_tokens=None)
    assert reply.choices[0].message.content == stock.decode(expected)
    assert reply.choices[0].finish_reason == "stop"
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert counts == (len(prompt), len(expected))

    *chunks, last = model.chat(stream=True, max_tokens=32, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == stock.decode(expected)
    assert [r for c in chunks if (r := c.choices[0].finish_reason)] == ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], sum(counts))


def test_requests_in_one_batch_each_equal_stock_transformers(model):
    prompts = [COUNTING, "Monday, Tuesday, Wednesday,", "1, 2, 3, 4, 5,", EMOJI]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: model.text(prompt, max_tokens=6), prompts))
    assert texts == [stock.decode(stock.greedy(stock.encode(prompt), 6)) for prompt in prompts]


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_tokens_inside_a_character_are_counted_and_scored(model, engine, max_tokens):
    prompt = stock.encode(EMOJI)
    expected = stock.greedy(prompt, 6)[:max_tokens]
    reply = model.complete(EMOJI, max_tokens=max_tokens, logprobs=1)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason) == (stock.decode(expected), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), max_tokens)
    scores = stock.scores(prompt, expected)
    assert choice.logprobs.token_logprobs == pytest.approx(scores, abs=engine.tolerance)


def test_a_stop_string_across_tokens_never_leaks(model):
    chunks = list(model.complete(stream=True, stop=["x, sev"], **ENDLESS))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, si"
    assert chunks[-1].choices[0].finish_reason == "stop"
    model.wait_for(running=0)


def test_a_stop_token_ends_the_reply_and_is_counted_but_not_shown(model):
    reply = model.complete(stop_token_ids=stock.encode(" six"))
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" five,", "stop")
    assert reply.usage.completion_tokens == 3


def test_ignore_eos_goes_on_past_the_end_token(model):
    prompt = stock.encode_chat(QUESTION)
    length = len(stock.greedy(prompt, 32)) + 4
    reply = model.chat(ignore_eos=True, max_tokens=length)
    expected = stock.greedy(prompt, length, eos_token_id=None)
    assert reply.choices[0].message.content == stock.decode(expected)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", length)


def test_a_reply_fills_the_context_and_a_repeated_prompt_is_cached(model):
    prompt = list(stock.encode(" la")) * (CONTEXT - 12)
    for max_tokens in (None, 10**6):
        reply = model.complete(prompt, ignore_eos=True, max_tokens=max_tokens)
        assert reply.choices[0].finish_reason == "length"
        assert reply.usage.total_tokens == model.describe()["context_length"]
    assert len(prompt) // 2 < reply.usage.prompt_tokens_details.cached_tokens < len(prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_with_both_counts(model, stream):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.* 5\d\d") as refusal:
        model.complete(" la" * 600, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("prompt", [10**6]),
        ("logit_bias", {"1000000": 1}),
        ("top_p", 5),
        ("guided_regex", "(unclosed"),
    ],
)
def test_a_bad_value_is_refused_by_name(model, param, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        model.complete(**{param: value})
    assert refusal.value.param == param


@pytest.mark.parametrize("feature", OPTIONAL)
def test_what_an_engine_cannot_do_is_refused_by_name(model, engine, feature):
    fields, params = OPTIONAL[feature]
    if feature in engine.refuses:
        with pytest.raises(openai.BadRequestError, match=engine.name) as refusal:
            model.complete(stream=True, **fields)
        assert refusal.value.param in params
    else:
        assert model.complete(max_tokens=1, **fields).usage.completion_tokens == 1


def test_a_seed_repeats_a_sample_and_choices_differ(model, engine):
    needs(engine, "seed")

    def sample(seed):
        reply = model.complete("Once", temperature=1.5, seed=seed, n=2, max_tokens=5)
        return [choice.text for choice in reply.choices]

    first = sample(-(2**40))
    assert sample(-(2**40)) == first
    assert len({*first, *sample(8)}) == 4


def test_a_seed_repeats_a_sample_once_the_prompt_is_cached(model, engine):
    needs(engine, "seed")
    for seed in range(3):
        prompt = f"{seed} is a number. Tell a long story about the sea and a ship. Once"
        first, again = (model.text(prompt, temperature=1.5, seed=seed) for _ in range(2))
        assert first == again


def test_n_gives_each_choice_and_counts_the_prompt_once(model):
    reply = model.complete(n=3, max_tokens=2)
    assert [(c.index, c.text) for c in reply.choices] == [(index, " five,") for index in range(3)]
    assert reply.usage.prompt_tokens == len(stock.encode(COUNTING))
    assert reply.usage.completion_tokens == 6


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_each_cut_of_the_tail_can_leave_only_the_likeliest(model, cut):
    assert model.text(temperature=2, max_tokens=4, **cut) == " five, six,"


def test_the_engines_own_defaults_do_not_cut_the_tail(model):
    """Nearly all the mass is outside the 100 likeliest at this temperature, so some sample is."""
    likeliest = stock.logprobs(stock.encode("Once"))[-1].topk(100).indices
    replies = [model.complete("Once", temperature=2, max_tokens=1, n=4) for _ in range(4)]
    sampled = {choice.text for reply in replies for choice in reply.choices}
    assert sampled - {stock.decode([token]) for token in likeliest}


def test_logit_bias_forces_a_token(model):
    [token] = stock.encode(" banana")
    assert model.text(logit_bias={token: 100}, max_tokens=2) == " banana banana"


def test_repetition_penalty_equals_stock_transformers(model, engine):
    from transformers import RepetitionPenaltyLogitsProcessor

    prompt = stock.encode(COUNTING)
    skipped = 0 if engine.penalizes_prompt else len(prompt)
    penalty = RepetitionPenaltyLogitsProcessor(1.9, prompt_ignore_length=skipped)
    expected = stock.decode(stock.greedy(prompt, 4, penalty))
    assert model.text(repetition_penalty=1.9, max_tokens=4) == expected != " five, six,"


def test_frequency_penalty_counts_the_reply_and_not_the_prompt(model):
    prompt, expected = stock.encode("a, b, " * 12 + "a"), ()
    for _ in range(8):
        row = stock.logprobs(prompt + expected)[-1].clone()
        for token in expected:
            row[token] -= 2
        expected += (int(row.argmax()),)
    assert expected[:4] == stock.encode(", b, a")
    assert expected != stock.encode(", b, a" * 2)
    assert model.text(prompt, frequency_penalty=2, max_tokens=8) == stock.decode(expected)


def test_logprobs_are_the_models_own(model, engine):
    prompt = stock.encode_chat(QUESTION)
    expected = stock.greedy(prompt, 32)[:3]
    reply = model.chat(logprobs=True, top_logprobs=3, max_tokens=3, temperature=0.5, top_k=1)
    entries = reply.choices[0].logprobs.content
    assert [entry.token for entry in entries] == [stock.decode([token]) for token in expected]
    rows = stock.logprobs(prompt + expected)[len(prompt) - 1 :]
    for entry, row in zip(entries, rows, strict=False):
        best = row.topk(3).values.tolist()
        assert entry.logprob == pytest.approx(best[0], abs=engine.tolerance)
        top = [each.logprob for each in entry.top_logprobs]
        assert top == pytest.approx(best, abs=engine.tolerance)


def test_echo_repeats_the_prompt(model):
    assert model.text(echo=True, max_tokens=2) == COUNTING + " five,"


def test_echo_scores_the_prompt(model, engine):
    needs(engine, "prompt logprobs")
    first, *rest = stock.encode(COUNTING)
    reply = model.complete(echo=True, logprobs=1, max_tokens=0)
    unscored, *scores = reply.choices[0].logprobs.token_logprobs
    assert unscored is None
    assert scores == pytest.approx(stock.scores((first,), tuple(rest)), abs=engine.tolerance)


def test_a_json_schema_is_enforced(model):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    [choice] = model.chat(response_format=shape, max_tokens=100).choices
    jsonschema.validate(json.loads(choice.message.content), CITY)
    assert choice.finish_reason == "stop"


def test_a_regex_is_enforced_on_a_sample(model):
    [choice] = model.complete(guided_regex=r"\d{2}-[ä-ü]😀", temperature=1, max_tokens=20).choices
    assert re.fullmatch(r"\d{2}-[ä-ü]😀", choice.text)
    assert choice.finish_reason == "stop"


def test_a_required_tool_is_called(model):
    tools = [{"type": "function", "function": {"name": "visit", "parameters": CITY}}]
    reply = model.chat(
        tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=100
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("visit", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), CITY)


def test_an_abort_ends_the_stream_cleanly(model):
    stream = model.complete(stream=True, request_id="job", **ENDLESS)
    next(stream)
    assert model.server.post(f"/v1/models/{model.uid}/requests/job/abort").json() == {"msg": "DONE"}
    assert list(stream)[-1].choices[0].finish_reason == "abort"


def test_a_full_queue_is_a_429_and_disconnects_empty_it(model):
    before = model.stats()["generated_tokens"]
    with ExitStack() as clients:
        for index in range(RUNNING + QUEUED):
            clients.enter_context(model.hold_open(stream=bool(index % 2)))
        model.wait_for(running=RUNNING, waiting=QUEUED)
        with pytest.raises(openai.RateLimitError):
            model.complete()
    model.wait_for(running=0, waiting=0)
    assert model.stats()["generated_tokens"] - before < RUNNING * (CONTEXT - 12)
    assert model.text(max_tokens=2) == " five,"


def test_the_child_listens_in_private_and_refuses_a_call_without_the_key(model, engine):
    needs_child(engine)
    _, child, *_ = processes = model.processes()
    sockets = [each for p in processes[1:] for each in p.net_connections("all")]
    ports = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    paths = {each.laddr for each in sockets if each.family == socket.AF_UNIX}
    [path] = [each for each in paths if each.endswith("engine.sock")] or [None]
    url = "http://127.0.0.1"
    if path is None:
        url += ":" + re.search(r"--port[= ](\d+)", " ".join(child.cmdline()))[1]
    with httpx2.Client(transport=httpx2.HTTPTransport(uds=path), trust_env=False) as stranger:
        assert stranger.post(url + engine.route, json={"prompt": "Hi"}).status_code == 401
    assert {each.ip for each in ports} <= {"127.0.0.1", "::1"}
    assert not re.search(r"\b[0-9a-f]{64}\b(?<!/[0-9a-f]{64})", " ".join(child.cmdline()))


def test_an_option_that_would_unlock_the_child_is_refused(server, engine):
    for option in (engine.unlocking_option, "port"):
        body = {"model_name": str(engine.model()), "model_engine": engine.name, option: "1"}
        reply = server.post("/v1/models", body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, option)


# The last two are the end of the launch that the others share.


def test_a_dead_engine_shows_its_log_and_is_restarted(model, engine):
    needs_child(engine)
    _, child, *_ = old = model.processes()
    stream = model.complete(stream=True, **ENDLESS)
    next(stream)
    child.kill()
    with pytest.raises(openai.APIError, match=f"{engine.name} was killed") as failure:
        list(stream)
    last_line = failure.value.message.partition("Its log ends:\n")[2].splitlines()[-1]
    [log] = model.server.get(f"/v1/models/{model.uid}/logs").json().values()
    assert last_line in log

    wait_until(lambda: all(map(is_gone, old)), "all its processes have ended")
    wait_until(lambda: model.describe()["restarts"] == 1, "it restarts")
    wait_until(lambda: model.describe()["state"] == "ready", "it is ready again", timeout=500)
    assert model.text(max_tokens=2) == " five,"


def test_terminating_leaves_no_process(model, engine):
    processes = model.processes()
    assert (len(processes) > 1) == engine.has_child
    assert model.server.delete(f"/v1/models/{model.uid}").ok
    wait_until(lambda: all(map(is_gone, processes)), "all its processes have ended")
