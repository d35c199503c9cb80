"""Decides what each step computes."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from xinf.engine.adapter import Adapter
from xinf.engine.ahead import look_ahead, must_wait, with_guesses
from xinf.engine.guide import Guide
from xinf.engine.history import History
from xinf.engine.page_pool import PagePool
from xinf.engine.parking import Parking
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
    max_positions: int | None = None  # for a context that outgrows `context_length` by dropping
    steps_in_flight: int = 1  # among which the sequences are divided, unless it looks ahead
    looks_ahead: bool = False  # schedule a sequence's next token before its last has been sampled
    max_guessed_tokens: int = 0  # in one step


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
        if sequence.owes_prompt_scores:
            return min(self.tokens, self.scored_tokens)
        start = sequence.num_scheduled_tokens
        too_many = sequence.positions_to_read(start, start + self.tokens)[self.scored_tokens :]
        return too_many[0] - start if too_many else self.tokens


class Scheduler:
    """Spends a token budget on each step: on running sequences first, oldest first.

    Several steps may be in flight. They must be completed, or failed, in order.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        if pool.pages_for(limits.context_length) > pool.num_pages:
            raise ValueError("the pool must hold one whole context, or a request could never end")
        self.pool = pool
        self.parking = Parking(pool)
        self.limits = limits
        self.totals = Totals()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.to_encode: list[tuple[Sequence, Encodable]] = []  # for the engine to take
        self._by_request_id: dict[str, Sequence] = {}
        self._with_pages: dict[int, Sequence] = {}  # running, or finished but still in flight
        self._released: list[int] = []
        self._ids = count()
        self._max_running, self._num_halvings = limits.max_num_seqs, 0  # until memory runs out

    def max_length(self, history: History) -> int:
        """A sequence holds at most one context's worth of pages, however many it has dropped."""
        num_dropped = sum(1 for _ in history.mask.dropped_pages(self.pool.page_size))
        length = self.limits.context_length + num_dropped * self.pool.page_size
        return min(length, self.limits.max_positions or length)

    def add(
        self, request: Request, guide: Guide | None = None, adapter: Adapter | None = None
    ) -> None:
        if request.id in self._by_request_id:
            raise InvalidRequestError(
                f"The request {request.id!r} is still running. Use another id.", param="request_id"
            )
        if len(self._by_request_id) >= self.limits.max_num_seqs + self.limits.max_queued_requests:
            raise OverloadedError(
                f"The model's queue is full: it holds {len(self._by_request_id)} requests. "
                "Try again shortly."
            )
        if not self._by_request_id:
            self._max_running, self._num_halvings = self.limits.max_num_seqs, 0
        max_length = self.max_length(request.history)
        if request.max_tokens is not None:
            max_length = min(max_length, len(request.prompt) + request.max_tokens)
        tokens = list(request.prompt)
        sequence = Sequence(next(self._ids), request, tokens, max_length, guide, adapter)
        self._by_request_id[request.id] = sequence
        self.waiting.append(sequence)

    def abort(self, request_id: str) -> list[Output]:
        sequence = self._by_request_id.get(request_id)
        return self._finish(sequence, "abort") if sequence else []

    def abort_all(self) -> list[Output]:
        return [last for request_id in list(self._by_request_id) for last in self.abort(request_id)]

    def reject(self, sequence: Sequence, error: str) -> list[Output]:
        return [] if sequence.is_finished else self._finish(sequence, "error", error)

    def schedule(self) -> Step | None:
        """The next step, or None when nothing can be done until a step returns or a request."""
        limits = self.limits
        if limits.looks_ahead and any(s.is_in_flight and must_wait(s) for s in self.running):
            return None  # or the batch would fall into two, which take turns
        chunks: list[Chunk] = []
        admitted: list[Admission] = []
        tokens = max(limits.max_num_batched_tokens >> self._num_halvings, 1)
        budget = _Budget(tokens, limits.max_scored_tokens)
        has_room = self._make_room()
        seats = -(-len(self.running) // (1 if limits.looks_ahead else limits.steps_in_flight))
        for sequence in self.running:
            if not budget.tokens or len(chunks) == seats or self.pool.num_missing(sequence):
                break
            if sequence.num_unscheduled_tokens and budget.room_for(sequence):
                chunks.append(self._take_chunk(sequence, budget))
            elif limits.looks_ahead and (chunk := look_ahead(sequence, self.pool)):
                chunks.append(chunk)
                budget.tokens -= 1
        while has_room and (admission := self._admit_next(budget)):
            admitted.append(admission)
            if self.running[-1].num_unscheduled_tokens and budget.room_for(self.running[-1]):
                chunks.append(self._take_chunk(self.running[-1], budget))
        if not (chunks or admitted or self._released):
            return None
        if limits.max_guessed_tokens:
            self._add_guesses(chunks, min(limits.max_guessed_tokens, budget.tokens))
        released, self._released = tuple(self._released), []
        copies, self.pool.copies = tuple(self.pool.copies), []
        self.totals.steps += bool(chunks)
        return Step(tuple(chunks), tuple(admitted), released, copies)

    def complete(self, step: Step, result: StepResult) -> list[Output]:
        outputs: list[Output] = []
        for chunk in step.chunks:
            sequence = self._with_pages[chunk.sequence_id]
            sequence.num_computed_tokens = chunk.end - chunk.num_guessed
            if chunk.num_guessed:
                sequence.num_scheduled_tokens = sequence.num_computed_tokens
                sequence.drafter.note(chunk.num_guessed, len(result.further.get(sequence.id, ())))
            if sequence.is_finished:
                self._release_when_idle(sequence)
                if sequence.last_output and not sequence.is_in_flight:
                    outputs.append(sequence.last_output)
            elif chunk.num_scored or chunk.read:
                sequence.prompt_scores += result.prompt_scores.get(sequence.id, ())
                sequence.predictions += result.predictions.get(sequence.id, ())
        for sequence_id, error in result.errors.items():
            if failed := self._running(sequence_id):
                outputs += self._finish(failed, "error", error)
        for sequence_id, logits in result.logits.items():
            if (done := self._running(sequence_id)) and done.is_computed:
                done.logits = logits
                outputs += self._finish(done, "length")
        for sequence_id, token in result.tokens.items():
            # One that was preempted while it waited for its mask will be sampled again.
            if (ready := self._running(sequence_id)) and ready.is_computed:
                tokens = token, *result.further.get(sequence_id, ())
                outputs.append(self._advance(ready, tokens, result.scores.get(sequence_id)))
        return outputs

    def fail(self, step: Step, error: str) -> list[Output]:
        """End every running request: any of them may share a page that the step left unwritten."""
        self._distrust_pages()
        outputs = [last for each in list(self.running) for last in self.reject(each, error)]
        return outputs + self.complete(step, StepResult())

    def shrink(self, step: Step, error: str) -> list[Output]:
        """After the latest step ran out of memory: preempt all, and go on with half as much.

        It fails only a request that was alone. The limits return once the engine has been idle.
        """
        if len(self.running) <= 1 and sum(len(chunk.tokens) for chunk in step.chunks) <= 1:
            return self.fail(step, error)
        self._distrust_pages()
        outputs = self.complete(step, StepResult())
        self._max_running = max(len(self.running) // 2, 1)
        self._num_halvings += 1
        while self.running:
            self._preempt()
        return outputs

    def _distrust_pages(self) -> None:
        self.parking.clear()
        self.pool.forget_prefixes()
        for sequence in self._with_pages.values():
            sequence.has_sound_pages = False

    def _preempt(self) -> None:
        self.waiting.appendleft(youngest := self.running.pop())
        self._release_when_idle(youngest)
        self.totals.preemptions += 1

    def _make_room(self) -> bool:
        """Give running sequences their next pages, preempting the youngest. False if short."""
        num_running = len(self.running)
        for sequence in self.running:  # preemption only ever removes the tail
            while not self.parking.grow(sequence):
                youngest = self.running[-1]
                if youngest.is_in_flight:
                    return False
                self._preempt()
                if youngest is sequence:
                    return False
        return len(self.running) == num_running

    def _running(self, sequence_id: int) -> Sequence | None:
        sequence = self._with_pages.get(sequence_id)
        return None if sequence is None or sequence.is_finished else sequence

    def _admit_next(self, budget: _Budget) -> Admission | None:
        if len(self.running) >= self._max_running:
            return None
        sequence = next(filter(self._has_its_images, self.waiting), None)
        if not (sequence and budget.room_for(sequence) and self.parking.admit(sequence)):
            return None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._with_pages[sequence.id] = sequence
        sequence.prompt_scores.clear()  # after a preemption it starts over
        sequence.predictions.clear()
        sequence.has_sound_pages = True
        request, logits, sequence.logits = sequence.request, sequence.logits, None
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
            reading=request.reading,
            samples=request.max_tokens != 0,
            logits=logits,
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
        end = min(sequence.end_of_mask(start), start + budget.room_for(sequence))
        end = sequence.num_scheduled_tokens = sequence.end_of_block(end)
        sequence.num_run_tokens += end - start
        history, read = sequence.request.history, sequence.positions_to_read(start, end)
        num_scored = min(end, length - 1) - start if sequence.owes_prompt_scores else 0
        budget.tokens = max(budget.tokens - (end - start), 0)
        budget.scored_tokens = max(budget.scored_tokens - num_scored - len(read), 0)
        self.pool.publish(sequence)
        return Chunk(
            sequence_id=sequence.id,
            tokens=tuple(sequence.tokens[start:end]),
            start=start,
            pages=tuple(sequence.pages[: self.pool.pages_for(end)]),
            needs_logits=end == length,
            num_scored=num_scored,
            images=sequence.request.images,
            adapter=sequence.adapter,
            hidden=history.mask_at(start).hidden,
            embeddings=history.embeddings_in(start, end),
            read=read,
        )

    def _add_guesses(self, chunks: list[Chunk], limit: int) -> None:
        for index, chunk in enumerate(chunks):
            chunks[index] = with_guesses(
                chunk, self._with_pages[chunk.sequence_id], self.pool, limit
            )
            limit -= chunks[index].num_guessed

    def _advance(
        self, sequence: Sequence, tokens: tuple[int, ...], score: TokenScore | None
    ) -> Output:
        """All but the last of `tokens` were guessed, so their KV is there."""
        prompt_scores, start = tuple(sequence.prompt_scores), len(sequence.tokens)
        sequence.prompt_scores.clear()
        reason = next(filter(None, map(sequence.append, tokens)), None)
        tokens = tokens[: len(sequence.tokens) - start]
        self.totals.generated_tokens += len(tokens)
        sequence.num_computed_tokens += len(tokens) - 1
        sequence.num_scheduled_tokens += len(tokens) - 1
        self.pool.publish(sequence)
        if reason:
            self._retire(sequence)
        return Output(
            request_id=sequence.request.id,
            token_ids=tokens,
            finish_reason=reason,
            num_cached_tokens=sequence.num_cached_tokens or 0,
            scores=() if score is None else (score,),
            prompt_scores=prompt_scores,
            num_run_tokens=sequence.num_run_tokens,
        )

    def _finish(
        self, sequence: Sequence, reason: FinishReason, error: str | None = None
    ) -> list[Output]:
        output = Output(
            request_id=sequence.request.id,
            finish_reason=reason,
            num_cached_tokens=sequence.num_cached_tokens or 0,
            error=error,
            predictions=tuple(sequence.predictions),
            num_run_tokens=sequence.num_run_tokens,
        )
        self._retire(sequence)
        if sequence.request.context_id is not None and sequence.is_in_flight:
            sequence.last_output = output  # which tells its caller that the context is idle
            return []
        return [output]

    def _retire(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        del self._by_request_id[sequence.request.id]
        if sequence.id in self._with_pages:
            self.running.remove(sequence)
            self._release_when_idle(sequence)
        else:
            self.waiting.remove(sequence)

    def _release_when_idle(self, sequence: Sequence) -> None:
        if sequence.is_in_flight:
            return
        context_id = sequence.request.context_id
        if context_id is not None and sequence.is_finished and sequence.has_sound_pages:
            self.parking.park(context_id, sequence)
        self.pool.release(self._with_pages.pop(sequence.id))
        self._released.append(sequence.id)
