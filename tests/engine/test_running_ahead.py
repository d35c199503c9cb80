"""Steps that compute tokens before they are sampled, and steps that run out of memory."""

import random
from collections import defaultdict, deque
from dataclasses import replace

import pytest
import torch

from tests.engine.driving import GREEDY, TIGHT, generate, load, random_requests, tokens_of
from tests.engine.tiny_models import VOCAB_SIZE, save_tiny_model
from xinf.engine.page_pool import PagePool
from xinf.engine.request import Request, SamplingParams
from xinf.engine.scheduler import Limits, Scheduler
from xinf.engine.step import PENDING, StepResult
from xinf.errors import LaunchError
from xinf.model.llm.transformers.packed import PackedRunner
from xinf.model.llm.transformers.padded import PaddedRunner

PAGE_SIZE, CONTEXT, STOP = 4, 40, 9


def next_token(tokens):
    """It mostly goes round in circles, so that some guesses are right."""
    return hash(tuple(tokens)) % 10 if hash(tuple(tokens)) % 7 == 0 else sum(tokens[-2:]) % 2


def run_alone(request):
    tokens, end = list(request.prompt), min(len(request.prompt) + request.max_tokens, CONTEXT)
    while len(tokens) < end and (len(tokens) == len(request.prompt) or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]


class IntegerModel:
    """A slot's KV is the whole prefix it was computed from, so any wrong page shows."""

    def __init__(self):
        self.slots, self.latest = {}, {}
        self.num_ahead = 0

    def __call__(self, step):
        result = StepResult()
        for chunk in step.chunks:
            id_, is_pending = chunk.sequence_id, chunk.tokens == (PENDING,)
            slots = [(chunk.pages[i // PAGE_SIZE], i % PAGE_SIZE) for i in range(chunk.end)]
            prefix = self.slots[slots[chunk.start - 1]] if chunk.start else ()
            tokens = [self.latest[id_]] if is_pending else chunk.tokens
            for slot, token in zip(slots[chunk.start :], tokens, strict=True):
                prefix = self.slots[slot] = (*prefix, token)
            assert [self.slots[s] for s in slots] == [prefix[: i + 1] for i in range(chunk.end)]
            if chunk.needs_logits:
                at = chunk.end - chunk.num_guessed
                result.tokens[id_], result.further[id_] = next_token(prefix[:at]), []
                while at < chunk.end and prefix[at] == next_token(prefix[:at]):
                    result.further[id_].append(next_token(prefix[: (at := at + 1)]))
                self.num_ahead += is_pending + len(result.further[id_])
        self.latest = result.tokens
        return result


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize(
    "way",
    [
        {"looks_ahead": True, "steps_in_flight": 2},
        {"max_guessed_tokens": 6},
        {"max_guessed_tokens": 6, "steps_in_flight": 3},
    ],
    ids=str,
)
def test_any_order_of_events_gives_right_tokens_and_returns_every_page(way, seed):
    draw = random.Random(seed)
    limits = Limits(CONTEXT, draw.randint(1, 6), draw.choice([8, 64]), 1000, **way)
    scheduler = Scheduler(
        pool := PagePool(draw.randint(10, 30), PAGE_SIZE, cache_prefixes=True), limits
    )
    model, requests, outputs, in_flight = IntegerModel(), {}, [], deque()
    for number in range(10**5):
        odds = [5, 1, 45, 45, 1] if number < 600 else [0, 0, 1, 1, 0]
        match draw.choices(["add", "abort", "schedule", "complete", "exhaust"], odds)[0]:
            case "add":
                prompt = (0, 1, 1) * draw.randint(0, 5) + (draw.randrange(3),)
                sampling = SamplingParams(presence_penalty=draw.random() < 0.1)
                request = Request(str(number), prompt, sampling, draw.choice([1, 5, 99]), {STOP})
                scheduler.add(requests.setdefault(request.id, request))
            case "abort" if requests:
                outputs += scheduler.abort(draw.choice(list(requests)))
            case "schedule" if len(in_flight) < limits.steps_in_flight and (
                step := scheduler.schedule()
            ):
                assert (
                    sum(len(chunk.tokens) for chunk in step.chunks) <= limits.max_num_batched_tokens
                )
                in_flight.append(step)
            case "complete" if in_flight:
                outputs += scheduler.complete(step := in_flight.popleft(), model(step))
            case "exhaust" if len(in_flight) == 1 and len(scheduler.running) > 1:
                outputs += scheduler.shrink(in_flight.pop(), "out of memory")
        if number > 600 and not (scheduler.running or scheduler.waiting or in_flight):
            break

    assert (pool.num_used, pool.num_cached + pool.num_free) == (0, pool.num_pages)
    assert model.num_ahead > 0
    by_request = defaultdict(list)
    for output in outputs:
        by_request[output.request_id].append(output)
    for request_id, tokens in tokens_of(by_request).items():
        expected, reason = run_alone(requests[request_id]), by_request[request_id][-1].finish_reason
        assert tokens == (expected[: len(tokens)] if reason == "abort" else expected)
    assert by_request.keys() == requests.keys()


@pytest.mark.parametrize(
    "sampling", [GREEDY, SamplingParams(0.3, top_k=5, repetition_penalty=0.5, seed=1)]
)
def test_speculation_takes_fewer_steps_and_changes_no_token(sampling, tmp_path):
    folder = save_tiny_model("qwen3", tmp_path)
    requests = [replace(each, max_tokens=50) for each in random_requests(VOCAB_SIZE, sampling)]
    plain, guessing = (load(folder, **TIGHT, speculative_tokens=count) for count in (None, 8))
    assert tokens_of(generate(guessing, requests)) == tokens_of(generate(plain, requests))
    assert guessing.stats().steps < plain.stats().steps


def test_speculation_is_refused_where_a_cache_cannot_roll_back(tmp_path):
    with pytest.raises(LaunchError, match="speculative_tokens needs the packed runner"):
        load(save_tiny_model("lfm2", tmp_path), speculative_tokens=4)


@pytest.mark.parametrize(("runner", "kind"), [("packed", PackedRunner), ("padded", PaddedRunner)])
def test_steps_that_run_out_of_memory_shrink_and_lose_nothing(
    runner, kind, tiny_llama, monkeypatch
):
    options = TIGHT | {"runner": runner, "kv_cache_tokens": 4096, "max_num_batched_tokens": 64}
    requests = random_requests(VOCAB_SIZE, SamplingParams(seed=1))
    expected = tokens_of(generate(load(tiny_llama, **options), requests))
    engine, doomed, run = load(tiny_llama, **options), load(tiny_llama, **options), kind.__call__

    def within(room):
        def limited(self, step, pending=None):
            readout = run(self, step, pending)
            if sum(len(chunk.tokens) + 5 for chunk in step.chunks) > room:
                raise torch.OutOfMemoryError("tried to allocate too much")
            return readout

        monkeypatch.setattr(kind, "__call__", limited)

    within(22)
    assert tokens_of(generate(engine, requests)) == expected
    assert engine.stats().preemptions > 0
    within(0)
    [last] = generate(doomed, requests[:1])["r0"]
    assert last.error == "The model ran out of memory: tried to allocate too much"
