"""A constraint decides its own request's tokens, and never holds up another's."""

from dataclasses import replace
from threading import Event

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.engine.driving import (
    GREEDY,
    TIGHT,
    generate,
    load,
    random_requests,
    stock_greedy,
    tokens_of,
)
from tests.engine.tiny_models import VOCAB_SIZE
from xinf.engine.request import Request


def in_rhythm(count):
    """The tokens that may follow `count` others."""
    return range(3 + count % 5, VOCAB_SIZE - 9, 5)


class Rhythm:
    def __init__(self, before_mask=lambda count: None):
        self.accepted = []
        self.before_mask = before_mask

    def allowed(self):
        self.before_mask(len(self.accepted))
        bits = sum(1 << token for token in in_rhythm(len(self.accepted)))
        return bits.to_bytes(-(-bits.bit_length() // 8), "little")  # short of the vocabulary

    def accept(self, token_id):
        self.accepted.append(token_id)


def stock_in_rhythm(folder, request):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config = GenerationConfig()
    prompt, length = torch.tensor([request.prompt]), len(request.prompt)
    whole = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=request.max_tokens,
        prefix_allowed_tokens_fn=lambda _, so_far: list(in_rhythm(len(so_far) - length)),
    )
    return whole[0, length:].tolist()


@pytest.mark.parametrize("runner", ["packed", "padded"])
def test_masks_give_the_tokens_that_transformers_would_through_preemption(tiny_llama, runner):
    plain = random_requests(VOCAB_SIZE)
    free, held = plain[:1], [replace(request, constraint=Rhythm()) for request in plain[1:]]
    # The first outgrows its pages before the second can end, however soon the masks come.
    engine = load(tiny_llama, runner=runner, **TIGHT | {"kv_cache_tokens": 128})
    replies = tokens_of(generate(engine, free + held))
    assert engine.stats().preemptions > 0
    expected = {request.id: stock_in_rhythm(tiny_llama, request) for request in held}
    assert replies == stock_greedy(tiny_llama, free) | expected
    assert all(request.constraint.accepted == replies[request.id][:-1] for request in held)


@pytest.mark.parametrize("runner", ["packed", "padded"])
@pytest.mark.parametrize("stuck_after", [0, 2])
def test_a_stuck_grammar_stalls_only_its_own_request(tiny_llama, runner, stuck_after):
    is_stuck, may_go_on, finished = Event(), Event(), []

    def stick(count):
        if count == stuck_after:
            is_stuck.set()
            may_go_on.wait()

    def note(output):
        if output.finish_reason:
            finished.append(output.request_id)
        if len(finished) == 2:
            may_go_on.set()

    requests = [
        Request("stuck", (5, 6, 7), GREEDY, 6, constraint=Rhythm(stick)),
        Request("brisk", (8, 9), GREEDY, 20, constraint=Rhythm(lambda _: is_stuck.wait())),
        Request("free", (10,), GREEDY, 20),
    ]
    replies = tokens_of(generate(load(tiny_llama, runner=runner), requests, note))
    assert finished[-1] == "stuck"
    expected = {request.id: stock_in_rhythm(tiny_llama, request) for request in requests[:2]}
    assert replies == expected | stock_greedy(tiny_llama, requests[2:])


def test_a_grammar_that_fails_ends_only_its_own_request(tiny_llama):
    requests = random_requests(VOCAB_SIZE)
    bad = Request("bad", (5,), GREEDY, 9, constraint=Rhythm(lambda count: 1 / (2 - count)))
    engine = load(tiny_llama, **TIGHT)
    outputs = generate(engine, [bad, *requests])
    *tokens, last = outputs.pop("bad")
    assert (len(tokens), last.error) == (2, "The grammar failed: division by zero")
    assert tokens_of(outputs) == stock_greedy(tiny_llama, requests)
    assert engine.stats().used_pages == 0
