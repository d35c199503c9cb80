"""Decides what each step computes."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from xinf.engine.guide import Guide
from xinf.engine.page_pool import PagePool
from xinf.engine.request import FinishReason, Output, Request, TokenScore
from xinf.engine.sequence import Sequence
from xinf.engine.step import Admission, Chunk, Step, StepResult
from xinf.engine.vision import Encodable
from xinf.errors import InvalidRequestError, OverloadedError


@dataclass(frozen=True, slots=True)
class Limits:
    context_length: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queued_requests: int
    max_scored_tokens: int = 256  # of prompts, in one step: each takes a row of logits


@dataclass(slots=True)
class Totals:
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0


@dataclass(slots=True)
class _Budget:
    """What is left of one step."""

    tokens: int
    scored_tokens: int

    def room_for(self, sequence: Sequence) -> int:
        return min(self.tokens, self.scored_tokens) if sequence.owes_prompt_scores else self.tokens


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
        self.to_encode: list[tuple[Sequence, Encodable]] = []  # for the engine to take
        self._by_request_id: dict[str, Sequence] = {}
        self._with_pages: dict[int, Sequence] = {}  # running, or finished but still in flight
        self._released: list[int] = []
        self._ids = count()

    def add(self, request: Request, guide: Guide | None = None) -> None:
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
        sequence = Sequence(next(self._ids), request, list(request.prompt), max_length, guide)
        self._by_request_id[request.id] = sequence
        self.waiting.append(sequence)

    def abort(self, request_id: str) -> list[Output]:
        sequence = self._by_request_id.get(request_id)
        return [self._finish(sequence, "abort")] if sequence else []

    def abort_all(self) -> list[Output]:
        return [self._finish(sequence, "abort") for sequence in (*self.running, *self.waiting)]

    def reject(self, sequence: Sequence, error: str) -> list[Output]:
        return [] if sequence.is_finished else [self._finish(sequence, "error", error)]

    def schedule(self) -> Step | None:
        """The next step, or None when nothing can be done until a step returns or a request."""
        chunks: list[Chunk] = []
        admitted: list[Admission] = []
        budget = _Budget(self.limits.max_num_batched_tokens, self.limits.max_scored_tokens)
        has_room = self._make_room()
        for sequence in self.running:
            has_pages = len(sequence.pages) * self.pool.page_size >= len(sequence.tokens)
            if not (budget.tokens and has_pages):
                break
            if sequence.num_unscheduled_tokens and budget.room_for(sequence):
                chunks.append(self._take_chunk(sequence, budget))
        while has_room and (admission := self._admit_next(budget)):
            admitted.append(admission)
            chunks.append(self._take_chunk(self.running[-1], budget))
        if not (chunks or self._released):
            return None
        released, self._released = tuple(self._released), []
        self.totals.steps += bool(chunks)
        return Step(tuple(chunks), tuple(admitted), released)

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        for chunk in step.chunks:
            sequence = self._with_pages[chunk.sequence_id]
            sequence.num_computed_tokens = chunk.end
            if sequence.is_finished:
                self._release_when_idle(sequence)
            elif chunk.num_scored:
                sequence.prompt_scores += result.prompt_scores.get(sequence.id, ())
        outputs = []
        for sequence_id, error in result.errors.items():
            if failed := self._running(sequence_id):
                outputs.append(self._finish(failed, "error", error))
        for sequence_id, token in result.tokens.items():
            # One that was preempted while it waited for its mask will be sampled again.
            if (ready := self._running(sequence_id)) and ready.is_computed:
                outputs.append(self._advance(ready, token, result.scores.get(sequence_id)))
        return outputs

    def fail(self, step: Step, error: str) -> list[Output]:
        """End every running request: any of them may share a page that the step left unwritten."""
        self.pool.forget_prefixes()
        outputs = [self._finish(sequence, "error", error) for sequence in list(self.running)]
        return outputs + self.complete(step, StepResult())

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

    def _running(self, sequence_id: int) -> Sequence | None:
        sequence = self._with_pages.get(sequence_id)
        return None if sequence is None or sequence.is_finished else sequence

    def _admit_next(self, budget: _Budget) -> Admission | None:
        if len(self.running) >= self.limits.max_num_seqs:
            return None
        sequence = next(filter(self._has_its_images, self.waiting), None)
        if not (sequence and budget.room_for(sequence) and self.pool.admit(sequence)):
            return None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._with_pages[sequence.id] = sequence
        sequence.prompt_scores.clear()  # after a preemption it starts over
        request = sequence.request
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.totals.prompt_tokens += len(request.prompt)
            self.totals.cached_prompt_tokens += sequence.num_cached_tokens
        return Admission(
            sequence_id=sequence.id,
            sampling=request.sampling,
            prompt=request.prompt,
            generated=tuple(sequence.tokens[len(request.prompt) :]),
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs if sequence.owes_prompt_scores else None,
            guide=sequence.guide,
            shares_prompt=request.shares_prompt,
        )

    def _has_its_images(self, sequence: Sequence) -> bool:
        """If not, ask for those whose KV is not cached. Meanwhile others go ahead of it."""
        if not all(image.is_encoded for image in sequence.awaited):
            return False
        missing = [span for span in sequence.request.images if not span.image.is_encoded]
        num_cached = self.pool.count_cached_tokens(sequence) if missing else 0
        sequence.awaited = [span.image for span in missing if span.end > num_cached]
        self.to_encode += [(sequence, image) for image in sequence.awaited]
        return not sequence.awaited

    def _take_chunk(self, sequence: Sequence, budget: _Budget) -> Chunk:
        start, length = sequence.num_scheduled_tokens, len(sequence.tokens)
        # A block may be larger than any step's budget, so the step grows to hold it.
        end = sequence.end_of_block(min(length, start + budget.room_for(sequence)))
        sequence.num_scheduled_tokens = end
        num_scored = min(end, length - 1) - start if sequence.owes_prompt_scores else 0
        budget.tokens = max(budget.tokens - (end - start), 0)
        budget.scored_tokens = max(budget.scored_tokens - num_scored, 0)
        self.pool.publish(sequence)
        return Chunk(
            sequence_id=sequence.id,
            tokens=tuple(sequence.tokens[start:end]),
            start=start,
            pages=tuple(sequence.pages[: self.pool.pages_for(end)]),
            needs_logits=end == length,
            num_scored=num_scored,
            images=sequence.request.images,
        )

    def _advance(self, sequence: Sequence, token: int, score: TokenScore | None) -> Output:
        self.totals.generated_tokens += 1
        prompt_scores = tuple(sequence.prompt_scores)
        sequence.prompt_scores.clear()
        if reason := sequence.append(token):
            self._retire(sequence)
        return Output(
            request_id=sequence.request.id,
            token_ids=(token,),
            finish_reason=reason,
            num_cached_tokens=sequence.num_cached_tokens or 0,
            scores=() if score is None else (score,),
            prompt_scores=prompt_scores,
        )

    def _finish(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> Output:
        self._retire(sequence)
        return Output(sequence.request.id, (), reason, sequence.num_cached_tokens or 0, error)

    def _retire(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        del self._by_request_id[sequence.request.id]
        if sequence.id in self._with_pages:
            self.running.remove(sequence)
            self._release_when_idle(sequence)
        else:
            self.waiting.remove(sequence)

    def _release_when_idle(self, sequence: Sequence) -> None:
        if not sequence.is_in_flight:
            self.pool.release(self._with_pages.pop(sequence.id))
            self._released.append(sequence.id)
