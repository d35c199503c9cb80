"""Contexts in the scheduler, against a model of integers whose KV depends on all that it sees."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from itertools import count

import pytest

from tests.engine.test_scheduler import CONTEXT, PAGE_SIZE, make_scheduler
from xinf.engine.adapter import Adapter
from xinf.engine.history import History
from xinf.engine.request import Reading, Request
from xinf.engine.step import DROPPED, Step, StepResult

ADAPTERS = None, None, Adapter("one", weights=1), Adapter("two", weights=2)
MAX_IN_FLIGHT = 3


def kv_of(adapter, given, position, seen):
    return hash((adapter.weights if adapter else 0, given, position, *seen))


def token_after(kv):
    return kv % 3


@dataclass(frozen=True)
class Script:
    """What a context should hold, worked out with no pages and no log."""

    adapter: Adapter | None
    kv: tuple = ()
    hidden: frozenset = frozenset()
    dropped: frozenset = frozenset()

    def appended(self, inputs):
        kv = list(self.kv)
        for given in inputs:
            seen = [value for at, value in enumerate(kv) if at not in self.hidden]
            kv.append(kv_of(self.adapter, given, len(kv), seen))
        return replace(self, kv=tuple(kv))

    def truncated(self, length):
        kept = frozenset(range(length))
        return Script(self.adapter, self.kv[:length], self.hidden & kept, self.dropped & kept)

    def masked(self, hide, show, drop):
        dropped = self.dropped.union(hide if drop else ())
        return replace(
            self, hidden=self.hidden.difference(show).union(hide, dropped), dropped=dropped
        )


class IntegerModel:
    """Its logits are the last token's KV. A slot that is stale or unwritten changes all after."""

    def __init__(self, is_late):
        self.is_late = is_late  # as a grammar's mask may be
        self.pages = {}
        self.admissions = {}
        self.held = {}

    def __call__(self, step, fails=False):
        for sequence_id in step.released:
            del self.admissions[sequence_id]
            self.held.pop(sequence_id, None)
        for admission in step.admitted:
            self.admissions[admission.sequence_id] = admission
            if admission.logits is not None:
                self.held[admission.sequence_id] = admission.logits
        for source, target in step.copies:
            self.pages[target] = {} if fails else dict(self.pages.get(source, {}))
        result = StepResult()
        for chunk in step.chunks:
            kv = self._compute(chunk, fails)
            result.predictions[chunk.sequence_id] = [kv[at] for at in chunk.read]
            if chunk.needs_logits:
                self.held[chunk.sequence_id] = kv[chunk.end - 1]
        for sequence_id in list(self.held):
            if not self.admissions[sequence_id].samples:
                result.logits[sequence_id] = self.held.pop(sequence_id)
            elif not self.is_late():
                result.tokens[sequence_id] = token_after(self.held.pop(sequence_id))
        return result

    def _compute(self, chunk, fails):
        def page_of(at):
            assert chunk.pages[at // PAGE_SIZE] != DROPPED
            return self.pages.setdefault(chunk.pages[at // PAGE_SIZE], {})

        hidden = {at for span in chunk.hidden for at in range(*span)}
        shown = (at for at in range(chunk.start) if at not in hidden)
        kv = {at: page_of(at).get(at % PAGE_SIZE, 0) for at in shown}
        embeddings = {at: -int.from_bytes(row) for at, row in chunk.embeddings}
        for at, token in enumerate(chunk.tokens, chunk.start):
            kv[at] = kv_of(chunk.adapter, embeddings.get(at, token), at, kv.values())
            page_of(at)[at % PAGE_SIZE] = 0 if fails else kv[at]
        return kv


@dataclass
class Context:
    """One with no id is an ordinary request's."""

    id: str | None
    script: Script
    history: History = field(default_factory=History)


@dataclass
class Call:
    before: Context
    after: Context
    reading: Reading | None
    sequence_id: int


class Traffic:
    """Drives contexts as a replica does, and checks each output."""

    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        sizes = draw.randint(10, 30), draw.randint(1, 8), draw.choice([2, 8, 64])
        self.scheduler = make_scheduler(*sizes, cache=seed % 4 > 0)
        self.parking = self.scheduler.parking
        self.model = IntegerModel(is_late=lambda: seed % 2 and draw.random() < 0.3)
        self.stem = draw.choices(range(3), k=CONTEXT)
        self.ids = map(str, count())
        self.idle, self.calls, self.in_flight = [], {}, deque()
        self.seen = Counter()

    def run(self, num_events):
        events = {self.schedule: 45, self.complete: 35, self.operate: 25, self.chat: 1}
        events |= {self.abort: 2, self.fail: 0.3}
        pool = self.scheduler.pool
        for event in self.draw.choices(list(events), list(events.values()), k=num_events):
            event()
            assert pool.num_used + pool.num_cached + pool.num_free == pool.num_pages
        while self.schedule() or self.in_flight:
            self.complete()

    def schedule(self):
        if len(self.in_flight) == MAX_IN_FLIGHT:
            return None
        is_waiting = self.model.held and not self.in_flight
        if step := self.scheduler.schedule() or (is_waiting and Step(())):
            self.in_flight.append(step)
            self.seen.update(
                copies=len(step.copies),
                full_flights=len(self.in_flight) == MAX_IN_FLIGHT,
                kept_logits=sum(each.logits is not None for each in step.admitted),
                dropped_pages=sum(DROPPED in chunk.pages for chunk in step.chunks),
                long_contexts=sum(chunk.end > CONTEXT for chunk in step.chunks),
            )
        return step

    def complete(self):
        if self.in_flight:
            step = self.in_flight.popleft()
            self._take(self.scheduler.complete(step, self.model(step)))

    def fail(self):
        if self.in_flight:
            self.model(step := self.in_flight.popleft(), fails=True)
            self._take(self.scheduler.fail(step, "out of luck"))

    def abort(self):
        if self.calls:
            self._take(self.scheduler.abort(self.draw.choice(list(self.calls))))

    def chat(self):
        empty = Context(None, Script(self.draw.choice(ADAPTERS)))
        prompt = self._with_tokens(empty, self.stem[: self.draw.randint(1, 30)])
        self._submit(empty, prompt, self.draw.randint(1, 10))

    def operate(self):
        if len(self.idle) + len(self.calls) < 4:
            self.idle.append(Context(next(self.ids), Script(self.draw.choice(ADAPTERS))))
        if not self.idle:
            return
        context = self.idle.pop(self.draw.randrange(len(self.idle)))
        room = self.scheduler.max_length(context.history) - len(context.script.kv)
        operations = {self._mask: 3, self._truncate: 1, self._fork: 2, self._delete: 1}
        if room > 0:
            operations |= {self._append: 7, self._generate: 3}
        [operation] = self.draw.choices(list(operations), list(operations.values()))
        (operation if context.script.kv else self._append)(context, room)

    def _append(self, context, room):
        start = len(context.script.kv)
        size = min(self.draw.choice([0, 1, 3, 8, 13]) or not start, room)
        if self.draw.random() < 0.1:
            rows = self.draw.choices(range(2, 5), k=size)
            history = context.history.with_embeddings([bytes([row]) for row in rows])
            after = Context(context.id, context.script.appended(-row for row in rows), history)
        else:
            tokens = (self.stem * 9)[start : start + size], self.draw.choices(range(3), k=size)
            after = self._with_tokens(context, self.draw.choice(tokens))
        first = self.draw.choice([0, min(start, start + size - 1)])
        positions = self.draw.choices(range(first, start + size), k=self.draw.choice([0, 0, 1, 9]))
        self._submit(context, after, 0, Reading((*sorted({*positions}),)) if positions else None)

    def _generate(self, context, _):
        self._submit(context, context, self.draw.randint(1, 9))

    def _mask(self, context, _):
        start, end = sorted(self.draw.sample(range(len(context.script.kv) + 1), 2))
        drop, shows = self.draw.choice([(True, False), (False, False), (False, True)])
        spans, ranges = [range(start, end), ()], [((start, end),), ()]
        if shows:
            spans, ranges = spans[::-1], ranges[::-1]
        history = context.history.masked(*ranges, drop=drop)
        self._keep(Context(context.id, context.script.masked(*spans, drop), history))

    def _truncate(self, context, _):
        length = self.draw.randint(0, len(context.script.kv))
        shorter = context.script.truncated(length), context.history.truncated(length)
        self._keep(Context(context.id, *shorter))

    def _fork(self, context, _):
        fork = replace(context, id=next(self.ids))
        self.parking.fork(context.id, fork.id)
        self.idle += context, fork

    def _delete(self, context, _):
        self.parking.forget(context.id)

    def _with_tokens(self, context, tokens):
        return Context(
            context.id, context.script.appended(tokens), context.history.extended(tokens)
        )

    def _submit(self, before, after, max_tokens, reading=None):
        request = Request(next(self.ids), after.history.tokens, max_tokens=max_tokens)
        request = replace(request, context_id=after.id, history=after.history, reading=reading)
        self.scheduler.add(request, adapter=after.script.adapter)
        self.calls[request.id] = Call(before, after, reading, self.scheduler.waiting[-1].id)

    def _take(self, outputs):
        for output in outputs:
            call = self.calls[output.request_id]
            for token in output.token_ids:
                assert token == token_after(call.after.script.kv[-1])
                call.after = self._with_tokens(call.after, [token])
                if self.draw.random() < 0.9:  # or a stop string has ended the reply before it
                    call.before = call.after
            if output.finish_reason is None:
                continue
            del self.calls[output.request_id]
            self.seen[output.finish_reason] += 1
            is_whole = output.finish_reason == "length"
            if is_whole and call.reading:
                expected = [call.after.script.kv[at] for at in call.reading.positions]
                assert list(output.predictions) == expected
            if call.after.id is not None:
                flying = {chunk.sequence_id for step in self.in_flight for chunk in step.chunks}
                assert call.sequence_id not in flying, "its last output says that it is idle"
                self._keep(call.after if is_whole else call.before)

    def _keep(self, context):
        self.parking.trim(context.id, context.history, len(context.script.kv))
        self.idle.append(context)


@pytest.mark.parametrize("seeds", [range(n, n + 20) for n in range(0, 100, 20)], ids=str)
def test_any_order_of_events_gives_right_tokens_and_returns_every_page(seeds):
    seen = Counter()
    for seed in seeds:
        traffic = Traffic(seed)
        traffic.run(1000)
        assert not traffic.calls, seed
        assert not traffic.model.admissions, seed
        for context in traffic.idle:
            traffic.parking.forget(context.id)
        pool = traffic.scheduler.pool
        assert (pool.num_used, pool.num_cached + pool.num_free) == (0, pool.num_pages), seed
        seen += traffic.seen + Counter(preemptions=traffic.scheduler.totals.preemptions)
    assert seen.keys() == {
        *("length", "abort", "error", "preemptions", "full_flights"),
        *("copies", "kept_logits", "dropped_pages", "long_contexts"),
    }


def test_a_fork_whose_copy_was_in_a_failed_step_is_rebuilt():
    scheduler, model = make_scheduler(), IntegerModel(is_late=lambda: False)

    def start(context_id, tokens, max_tokens):
        fields = {"max_tokens": max_tokens, "context_id": context_id, "history": History(tokens)}
        scheduler.add(Request(context_id, tokens, **fields))
        return scheduler.schedule()

    step = start("parent", (1, 2), 0)
    scheduler.complete(step, model(step))
    scheduler.parking.fork("parent", "fork")
    step = start("fork", (1, 2), 1)
    assert step.copies
    scheduler.abort("fork")  # it has no chunk in flight, so it is parked at once
    scheduler.fail(step, "out of luck")
    assert [chunk.tokens for chunk in start("fork", (1, 2, 3), 1).chunks] == [(1, 2, 3)]
