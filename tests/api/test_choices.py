"""Several choices, several prompts, scores and tokens."""

from collections import defaultdict
from itertools import accumulate

import pytest

from tests.servers import SMOL

QUESTION = [{"role": "user", "content": "Name a colour."}]
PROMPTS = ["one, two, three,", "Monday, Tuesday,"]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def stock_logprobs():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


def complete(client, prompt, **options):
    options = {"temperature": 0, "max_tokens": 3} | options
    return client.completions.create(model="smol", prompt=prompt, **options)


def texts(reply):
    assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
    return [choice.text for choice in reply.choices]


def test_choices_differ_and_stream_as_they_come_whole(client):
    options = {"model": "smol", "messages": QUESTION, "n": 3, "seed": 4, "max_tokens": 6}
    whole = client.chat.completions.create(**options, temperature=2)
    assert len({choice.message.content for choice in whole.choices}) == 3
    streamed, reasons = defaultdict(str), []
    for chunk in client.chat.completions.create(**options, temperature=2, stream=True):
        [choice] = chunk.choices
        streamed[choice.index] += choice.delta.content or ""
        reasons += [(choice.index, choice.finish_reason)] if choice.finish_reason else []
    assert streamed == {choice.index: choice.message.content for choice in whole.choices}
    assert sorted(reasons) == [(choice.index, choice.finish_reason) for choice in whole.choices]


def test_prompts_as_lists_and_as_ids_equal_the_prompts_alone(client, tokenizer):
    first, second = (texts(complete(client, prompt))[0] for prompt in PROMPTS)
    ids = tokenizer(PROMPTS)["input_ids"]
    reply = complete(client, PROMPTS, n=2)
    assert texts(reply) == [first, first, second, second]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 12)
    assert texts(complete(client, ids)) == [first, second]
    assert texts(complete(client, ids[0], echo=True)) == [PROMPTS[0] + first]


def test_a_chats_logprobs_are_stock_transformers(client, tokenizer, stock_logprobs):
    options = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 3}
    [choice] = client.chat.completions.create(**options, logprobs=True, top_logprobs=2).choices
    scored = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in scored).decode() == choice.message.content
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = stock_logprobs(prompt)[-1].topk(2)
    assert [top.token for top in scored[0].top_logprobs] == [
        tokenizer.decode(token) for token in expected.indices
    ]
    tops = [top.logprob for top in scored[0].top_logprobs]
    assert tops == pytest.approx(expected.values.tolist(), abs=0.02)
    with client.chat.completions.stream(**options, logprobs=True) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
    streamed = [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.content]
    assert [(t.token, t.top_logprobs) for t in streamed] == [(t.token, []) for t in scored]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_new_tokens_scores_the_prompt(client, tokenizer, stock_logprobs, stream):
    text = "The café is in Paris."
    reply = complete(client, text, echo=True, logprobs=1, max_tokens=0, stream=stream)
    choice = next(iter(list(reply))).choices[0] if stream else reply.choices[0]
    scores, ids = choice.logprobs, tokenizer(text)["input_ids"]
    expected = [row[token].item() for row, token in zip(stock_logprobs(ids), ids[1:], strict=False)]
    assert choice.text == "".join(scores.tokens) == text
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(expected, abs=0.02)
    assert scores.text_offset == [0, *accumulate(map(len, scores.tokens[:-1]))]


def test_tokens_that_split_a_character_keep_their_bytes_and_offsets(client):
    scores = complete(client, "a🦩b", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    parts = [token.removeprefix("bytes:") for token in scores.tokens[1:-1]]
    assert "".join(parts) == r"\xf0\x9f\xa6\xa9"
    assert scores.text_offset == [0, *[1] * len(parts), 2]


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenize_and_detokenize_are_the_models_tokenizer(smol, tokenizer, prefix):
    text = " Grüße,\n世界 "
    ids = tokenizer(text)["input_ids"]
    reply = smol.post(f"{prefix}/tokenize", {"model": "smol", "prompt": text})
    assert reply.json() == {"tokens": ids, "count": len(ids)}
    reply = smol.post(f"{prefix}/detokenize", {"model": "smol", "tokens": ids})
    assert reply.json() == {"prompt": text}
    chat = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    reply = smol.post(f"{prefix}/tokenize", {"model": "smol", "messages": QUESTION})
    assert reply.json()["tokens"] == chat


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("tokenize", {}, "prompt"),
        ("tokenize", {"prompt": "a", "messages": QUESTION}, "prompt"),
        ("tokenize", {"prompt": "a", "enable_thinking": True}, "enable_thinking"),
        ("tokenize", {"messages": QUESTION, "add_special_tokens": True}, "add_special_tokens"),
        ("detokenize", {"tokens": [10**6]}, "tokens"),
        ("completions", {"prompt": "a", "lora_name": "missing"}, "lora_name"),
    ],
)
def test_what_cannot_be_done_is_named(smol, route, body, param):
    reply = smol.post(f"/v1/{route}", {"model": "smol", **body})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
