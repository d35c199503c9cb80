"""Decides what each step computes."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from xinf.engine.page_pool import PagePool
from xinf.engine.request import FinishReason, Output, Request
from xinf.engine.sequence import Sequence
from xinf.engine.step import Admission, Chunk, Sampled, Step
from xinf.errors import InvalidRequestError, OverloadedError


@dataclass(frozen=True, slots=True)
class Limits:
    context_length: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queued_requests: int


@dataclass(slots=True)
class Totals:
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0


class Scheduler:
    """Spends a token budget on each step: on running sequences first, oldest first.

    Several steps may be in flight. They must be completed, or failed, in order.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        if pool.pages_for(limits.context_length) > pool.num_pages:
            raise ValueError("the pool must hold one whole context, or a request could never end")
        self.pool = pool
        self.limits = limits
        self.totals = Totals()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._by_request_id: dict[str, Sequence] = {}
        self._with_pages: dict[int, Sequence] = {}  # running, or finished but still in flight
        self._released: list[int] = []
        self._ids = count()

    def add(self, request: Request) -> None:
        if request.id in self._by_request_id:
            raise InvalidRequestError(
                f"The request {request.id!r} is still running. Use another id.", param="request_id"
            )
        if len(self._by_request_id) >= self.limits.max_num_seqs + self.limits.max_queued_requests:
            raise OverloadedError(
                f"The model's queue is full: it holds {len(self._by_request_id)} requests. "
                "Try again shortly."
            )
        max_length = self.limits.context_length
        if request.max_tokens is not None:
            max_length = min(max_length, len(request.prompt) + request.max_tokens)
        sequence = Sequence(next(self._ids), request, list(request.prompt), max_length)
        self._by_request_id[request.id] = sequence
        self.waiting.append(sequence)

    def abort(self, request_id: str) -> list[Output]:
        sequence = self._by_request_id.get(request_id)
        return [self._finish(sequence, "abort")] if sequence else []

    def abort_all(self) -> list[Output]:
        return [self._finish(sequence, "abort") for sequence in (*self.running, *self.waiting)]

    def schedule(self) -> Step | None:
        """The next step, or None when nothing can be done until a step returns or a request."""
        chunks: list[Chunk] = []
        admitted: list[Admission] = []
        budget = self.limits.max_num_batched_tokens
        has_room = self._make_room()
        for sequence in self.running:
            has_pages = len(sequence.pages) * self.pool.page_size >= len(sequence.tokens)
            if not (budget and has_pages):
                break
            if sequence.num_unscheduled_tokens:
                chunks.append(self._take_chunk(sequence, budget))
                budget -= len(chunks[-1].tokens)
        while has_room and budget and (admission := self._admit_next()):
            admitted.append(admission)
            chunks.append(self._take_chunk(self.running[-1], budget))
            budget -= len(chunks[-1].tokens)
        if not (chunks or self._released):
            return None
        released, self._released = tuple(self._released), []
        self.totals.steps += bool(chunks)
        return Step(tuple(chunks), tuple(admitted), released)

    def complete(self, step: Step, sampled: Sampled) -> list[Output]:
        outputs = []
        for chunk in step.chunks:
            sequence = self._with_pages[chunk.sequence_id]
            sequence.num_computed_tokens = chunk.end
            if sequence.is_finished:
                self._release_when_idle(sequence)
            elif chunk.needs_logits:
                outputs.append(self._advance(sequence, sampled.get(sequence.id)))
        return outputs

    def fail(self, step: Step, error: str) -> list[Output]:
        """End every running request: any of them may share a page that the step left unwritten."""
        self.pool.forget_prefixes()
        outputs = [self._finish(sequence, "error", error=error) for sequence in list(self.running)]
        return outputs + self.complete(step, {})

    def _make_room(self) -> bool:
        """Give running sequences their next pages, preempting the youngest. False if short."""
        num_running = len(self.running)
        for sequence in self.running:  # preemption only ever removes the tail
            while not self.pool.grow(sequence):
                youngest = self.running[-1]
                if youngest.is_in_flight:
                    return False
                self.waiting.appendleft(self.running.pop())
                self._release_when_idle(youngest)
                self.totals.preemptions += 1
                if youngest is sequence:
                    return False
        return len(self.running) == num_running

    def _admit_next(self) -> Admission | None:
        if not self.waiting or len(self.running) >= self.limits.max_num_seqs:
            return None
        if not self.pool.admit(self.waiting[0]):
            return None
        sequence = self.waiting.popleft()
        self.running.append(sequence)
        self._with_pages[sequence.id] = sequence
        prompt = sequence.request.prompt
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.totals.prompt_tokens += len(prompt)
            self.totals.cached_prompt_tokens += sequence.num_cached_tokens
        generated = tuple(sequence.tokens[len(prompt) :])
        return Admission(sequence.id, sequence.request.sampling, prompt, generated)

    def _take_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_scheduled_tokens
        end = sequence.num_scheduled_tokens = min(len(sequence.tokens), start + budget)
        self.pool.publish(sequence)
        return Chunk(
            sequence_id=sequence.id,
            tokens=tuple(sequence.tokens[start:end]),
            start=start,
            pages=tuple(sequence.pages[: self.pool.pages_for(end)]),
            needs_logits=end == len(sequence.tokens),
        )

    def _advance(self, sequence: Sequence, token: int | None) -> Output:
        if token is None:
            return self._finish(sequence, "error", error="The model's logits were not finite.")
        self.totals.generated_tokens += 1
        if reason := sequence.append(token):
            return self._finish(sequence, reason, (token,))
        return Output(sequence.request.id, (token,), None, sequence.num_cached_tokens or 0)

    def _finish(
        self,
        sequence: Sequence,
        reason: FinishReason,
        tokens: tuple[int, ...] = (),
        error: str | None = None,
    ) -> Output:
        sequence.is_finished = True
        del self._by_request_id[sequence.request.id]
        if sequence.id in self._with_pages:
            self.running.remove(sequence)
            self._release_when_idle(sequence)
        else:
            self.waiting.remove(sequence)
        return Output(sequence.request.id, tokens, reason, sequence.num_cached_tokens or 0, error)

    def _release_when_idle(self, sequence: Sequence) -> None:
        if not sequence.is_in_flight:
            self.pool.release(self._with_pages.pop(sequence.id))
            self._released.append(sequence.id)
