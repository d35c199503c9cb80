"""Chat and completions on a real model, through OpenAI's SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import SMOL

QUESTION = [{"role": "user", "content": "Name three colours of the rainbow."}]
COUNTING = "one, two, three, four,"  # continues " five, six, seven, ..."


def chat(client, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    return client.chat.completions.create(model="smol", messages=messages, **options)


def complete(client, prompt=COUNTING, **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return client.completions.create(model="smol", prompt=prompt, **options)


def said(reply):
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def test_replies_equal_stock_transformers(client):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=64)[0, length:]
    text = tokenizer.decode(expected, skip_special_tokens=True)
    assert expected[-1] == tokenizer.eos_token_id

    reply = chat(client, messages, max_tokens=64)
    assert said(reply) == (text, length)
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == len(expected)
    with client.chat.completions.stream(model="smol", messages=messages, temperature=0) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (streamed.role, streamed.content) == ("assistant", text)


def test_text_parts_in_any_role_equal_the_plain_string(client):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Why?")]
    plain = [{"role": role, "content": text} for role, text in turns]
    parts = [
        {"role": role, "content": [{"type": "text", "text": t} for t in (text[:1], text[1:])]}
        for role, text in turns
    ]
    assert said(chat(client, parts)) == said(chat(client, plain))


def test_developer_is_system(client):
    def with_role(role):
        return said(chat(client, [{"role": role, "content": "Answer in French."}, *QUESTION]))

    assert with_role("developer") == with_role("system")


def test_a_reply_can_be_sent_back_as_the_sdk_dumps_it(client):
    assert chat(client, [*QUESTION, chat(client).choices[0].message.model_dump(), *QUESTION])


def test_max_completion_tokens_is_max_tokens(client):
    reply = chat(client, max_tokens=None, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize("limit", [None, 10**9])
def test_with_no_limit_or_one_too_high_the_context_is_filled(client, scripted, limit):
    reply = client.completions.create(
        model=scripted, prompt="x" * 4068, max_tokens=limit, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


def test_completions_work_on_a_chat_model(client):
    assert complete(client).choices[0].text.startswith(" five, six, seven")
    assert complete(client, [COUNTING]).choices[0].text.startswith(" five, six, seven")


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_across_tokens_leaks(client, stream):
    reply = complete(client, stop="ix, sev", stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == " five, s"
    assert choices[-1].finish_reason == "stop"


def test_a_held_back_tail_that_never_matches_is_flushed(client):
    chunks = list(complete(client, stop=[" six, eleven"], max_tokens=4, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, six,"
    assert chunks[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("route", "prompt"),
    [("chat/completions", {"messages": QUESTION}), ("completions", {"prompt": COUNTING})],
)
def test_a_stream_has_one_finish_reason_then_usage_then_done(smol, route, prompt):
    body = {"model": "smol", "max_tokens": 4, "temperature": 0, "stream": True, **prompt}
    reply = smol.post(f"/v1/{route}", body | {"stream_options": {"include_usage": True}})
    *events, done = [event.removeprefix("data: ") for event in reply.text.strip().split("\n\n")]
    *chunks, last = map(json.loads, events)
    assert done == "[DONE]"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]
    assert '"usage"' not in smol.post(f"/v1/{route}", body).text


def test_a_stream_tells_proxies_not_to_buffer(smol):
    body = {"model": "smol", "prompt": "Hi", "max_tokens": 1, "stream": True}
    headers = smol.post("/v1/completions", body).headers
    assert (headers["X-Accel-Buffering"], headers["Cache-Control"]) == ("no", "no-cache")
    assert headers["Content-Type"].startswith("text/event-stream")


def test_a_seed_gives_the_same_text_whatever_else_is_in_the_batch(client):
    def story(seed):
        return complete(client, "Once upon a time", seed=seed, temperature=1).choices[0].text

    alone = story(7)
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(story, [1, 2, 7, 3, 7, -4]))
    assert together[2] == together[4] == alone
    assert len(set(together)) > 1


def test_a_request_that_ends_in_prefill_leaves_the_batch_running(client):
    alone = complete(client, max_tokens=40).choices[0].text
    with complete(client, max_tokens=40, stream=True) as neighbour:
        first = next(neighbour)
        reply = complete(client, max_tokens=1)
        assert "".join(chunk.choices[0].text for chunk in [first, *neighbour]) == alone
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" five", "length")


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_sampling_narrowed_to_one_token_is_greedy(client, narrowing):
    reply = chat(client, temperature=2, extra_body=narrowing)
    assert said(reply) == said(chat(client))


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_each_penalty_changes_a_repetitive_text(client, penalty):
    def text(**extra):
        return complete(client, "The cat", max_tokens=48, extra_body=extra).choices[0].text

    assert text(**penalty) != text()


def test_logit_bias_and_stop_token_ids_reach_the_engine(client):
    comma = 28
    assert complete(client, logit_bias={comma: 100}, max_tokens=3).choices[0].text == ",,,"
    assert complete(client, extra_body={"stop_token_ids": [comma]}).choices[0].text == " five"


def test_usage_counts_the_tokens_found_in_the_prefix_cache(client):
    prompt = "A sentence that no other test uses. " * 20
    assert complete(client, prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
    assert complete(client, prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 100


def test_nulls_and_neutral_values_ask_for_nothing(client):
    neutral = {"n": 1, "logprobs": False, "tools": [], "response_format": {"type": "text"}}
    reply = chat(client, stop=None, seed=None, extra_body={"made_up": None}, **neutral)
    assert said(reply) == said(chat(client))
