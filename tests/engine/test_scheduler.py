"""The scheduler against a model of integers, whose next token depends on all of its KV."""

import random
from collections import defaultdict, deque

import pytest

from xinf.engine.page_pool import PagePool
from xinf.engine.request import Request, TokenScore
from xinf.engine.scheduler import Limits, Scheduler
from xinf.engine.step import Step, StepResult
from xinf.errors import InvalidRequestError, OverloadedError

PAGE_SIZE = 4
CONTEXT = 40
STOP = 0
SCORED_PER_STEP = 6


def next_token(tokens):
    return hash(tuple(tokens)) % 23


def score_after(tokens):
    return TokenScore(len(tokens), hash(tokens))


def run_alone(request):
    tokens = list(request.prompt)
    while True:
        tokens.append(next_token(tokens))
        reply = tokens[len(request.prompt) :]
        if tokens[-1] in request.stop_token_ids or len(reply) == request.max_tokens:
            return reply
        if len(tokens) == CONTEXT:
            return reply


class IntegerModel:
    """A slot's KV is the whole prefix it was computed from, so any wrong page shows."""

    def __init__(self, is_late=lambda: False):
        self.is_late = is_late  # as a mask may be
        self.held = {}
        self.slots = {}
        self.live = set()
        self.num_computed = 0

    def __call__(self, step):
        for sequence_id in step.released:
            self.live.remove(sequence_id)
            self.held.pop(sequence_id, None)
        self.live.update(admission.sequence_id for admission in step.admitted)
        result, self.held = StepResult(self.held), {}
        for chunk in step.chunks:
            assert chunk.sequence_id in self.live
            slots = [(chunk.pages[i // PAGE_SIZE], i % PAGE_SIZE) for i in range(chunk.end)]
            prefix = self.slots[slots[chunk.start - 1]] if chunk.start else ()
            for slot, token in zip(slots[chunk.start :], chunk.tokens, strict=True):
                prefix = self.slots[slot] = (*prefix, token)
            assert [self.slots[s] for s in slots] == [prefix[: i + 1] for i in range(chunk.end)]
            self.num_computed += len(chunk.tokens)
            scored = range(chunk.start, chunk.start + chunk.num_scored)
            result.prompt_scores[chunk.sequence_id] = [score_after(prefix[: i + 1]) for i in scored]
            if chunk.needs_logits:
                tokens = self.held if self.is_late() else result.tokens
                tokens[chunk.sequence_id] = next_token(prefix)
        return result


def make_scheduler(pages=100, seqs=8, budget=64, queue=1000, cache=True):
    pool = PagePool(pages, PAGE_SIZE, cache_prefixes=cache)
    return Scheduler(pool, Limits(CONTEXT, seqs, budget, queue, SCORED_PER_STEP))


def drain(scheduler, model):
    outputs = []
    while step := scheduler.schedule() or (model.held and Step(())):
        outputs += scheduler.complete(step, model(step))
    return outputs


@pytest.mark.parametrize("seed", range(200))
def test_any_order_of_events_gives_right_tokens_and_returns_every_page(seed):
    draw = random.Random(seed)
    budget, seqs = draw.choice([1, 3, 8, 64]), draw.randint(1, 8)
    scheduler = make_scheduler(draw.randint(10, 24), seqs, budget, cache=seed % 4 > 0)
    pool, model = scheduler.pool, IntegerModel(is_late=lambda: seed % 2 and draw.random() < 0.3)
    stems = [tuple(draw.choices(range(3), k=24)) for _ in range(3)]
    requests, outputs, in_flight = {}, [], deque()

    for number in range(400):
        event = draw.choices(["add", "abort", "schedule", "complete", "fail"], [9, 3, 45, 40, 0.3])
        match event[0]:
            case "add":
                prompt = draw.choice(stems)[: draw.randint(0, 24)] + (number,) * draw.randint(1, 6)
                limit = draw.choice([1, 5, 20, None])
                options = {
                    "stop_token_ids": {STOP},
                    "prompt_logprobs": draw.choice([None, None, 0]),
                }
                request = Request(str(number), prompt, max_tokens=limit, **options)
                requests[request.id] = request
                scheduler.add(request)
            case "abort" if requests:
                outputs += scheduler.abort(draw.choice(list(requests)))
            case "schedule" if len(in_flight) < 3 and (step := scheduler.schedule()):
                assert sum(len(chunk.tokens) for chunk in step.chunks) <= budget
                assert sum(chunk.num_scored for chunk in step.chunks) <= SCORED_PER_STEP
                assert len(step.chunks) <= seqs
                in_flight.append(step)
            case "complete" if in_flight:
                step = in_flight.popleft()
                outputs += scheduler.complete(step, model(step))
            case "fail" if len(in_flight) == 1:
                step = in_flight.popleft()
                model(step)
                for chunk in step.chunks:  # as if the step had written nothing
                    for i in range(chunk.start, chunk.end):
                        del model.slots[chunk.pages[i // PAGE_SIZE], i % PAGE_SIZE]
                outputs += scheduler.fail(step, "out of luck")
        assert pool.num_used + pool.num_cached + pool.num_free == pool.num_pages
        flying = {page for step in in_flight for chunk in step.chunks for page in chunk.pages}
        assert len(flying) <= pool.num_used
    for step in in_flight:
        outputs += scheduler.complete(step, model(step))
    outputs += drain(scheduler, model)

    assert (pool.num_used, pool.num_cached + pool.num_free) == (0, pool.num_pages)
    assert not model.live
    by_request = defaultdict(list)
    for output in outputs:
        by_request[output.request_id].append(output)
    for request in requests.values():
        *earlier, last = by_request[request.id]
        tokens = [token for output in (*earlier, last) for token in output.token_ids]
        assert not any(output.finish_reason for output in earlier)
        first, *later = by_request[request.id]
        scored = range(1, len(request.prompt)) if tokens and request.prompt_logprobs == 0 else ()
        assert list(first.prompt_scores) == [score_after(request.prompt[:i]) for i in scored]
        assert not any(output.prompt_scores for output in later)
        if last.finish_reason in ("abort", "error"):
            assert tokens == run_alone(request)[: len(tokens)]
        else:
            assert tokens == run_alone(request)
            assert last.finish_reason == ("stop" if tokens[-1] == STOP else "length")


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler, model = make_scheduler(budget=10), IntegerModel()
    for number in range(5):
        scheduler.add(Request(str(number), (*range(24), 100 + number), max_tokens=1))
    outputs = drain(scheduler, model)
    assert model.num_computed == 24 + 5
    assert [output.num_cached_tokens for output in outputs] == [0, 24, 24, 24, 24]


def test_a_long_prompt_does_not_hold_up_a_running_stream():
    scheduler, model = make_scheduler(budget=8), IntegerModel()
    scheduler.add(Request("stream", (1,), max_tokens=20))
    scheduler.add(Request("long", tuple(range(30)), max_tokens=1))
    for _ in range(4):
        step = scheduler.schedule()
        assert [len(chunk.tokens) for chunk in step.chunks] == [1, 7]
        scheduler.complete(step, model(step))


def test_the_youngest_request_is_preempted_and_still_ends_right():
    scheduler, model = make_scheduler(pages=10), IntegerModel()
    requests = [Request(name, (ord(name),) * 10, max_tokens=25) for name in "ab"]
    for request in requests:
        scheduler.add(request)
    outputs = drain(scheduler, model)
    assert scheduler.totals.preemptions == 1
    assert [output.request_id for output in outputs if output.finish_reason] == ["a", "b"]
    assert [o.token_ids[0] for o in outputs if o.request_id == "b"] == run_alone(requests[1])


def test_a_full_queue_refuses_until_a_request_leaves():
    scheduler = make_scheduler(seqs=1, queue=1)
    scheduler.add(Request("a", (1,)))
    with pytest.raises(InvalidRequestError, match="still running"):
        scheduler.add(Request("a", (1,)))
    scheduler.add(Request("b", (1,)))
    with pytest.raises(OverloadedError):
        scheduler.add(Request("c", (1,)))
    scheduler.abort("a")
    scheduler.add(Request("c", (1,)))
