"""Carries out the scheduler's steps: a runner makes logits, and samplers pick tokens."""

import math
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from xinf.engine.guide import Guides, Masks
from xinf.engine.step import PENDING, Admission, Chunk, Step, StepResult
from xinf.model.llm.transformers.kernels.paging import Readout, sent
from xinf.model.llm.transformers.sampling import Sampler, forbid
from xinf.model.llm.transformers.scores import predict, score

_NOT_FINITE = "The model's logits were not finite."
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED")  # as the driver and cuBLAS put it

Outcome = Callable[[], StepResult]
"""Waits for the device."""


class Runner(Protocol):
    def __call__(self, step: Step, pending: Tensor | None = None) -> Readout:
        """The rows of `PackedBatch.logit_rows`. `pending` has the tokens that are PENDING."""


class ModelExecutor:
    def __init__(self, runner: Runner, is_asynchronous: bool = False) -> None:
        """If it `is_asynchronous`, a call only queues the step, and another thread waits for it."""
        self._runner = runner
        self._waiter = ThreadPoolExecutor(1, "waiter") if is_asynchronous else None
        self._admissions: dict[int, Admission] = {}
        self._samplers: dict[int, Sampler] = {}
        self._guides = Guides()
        self._held: dict[int, Tensor] = {}  # logits from an earlier step, which may wait for a mask
        self._latest: tuple[list[int], Tensor] = [], torch.empty(0)  # sequences, and their tokens

    def __call__(self, step: Step) -> StepResult | Future[StepResult]:
        try:
            outcome = self.launch(step)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
                raise
            failure = MemoryError(str(error))  # without the traceback, which holds its tensors
        else:
            return self._waiter.submit(outcome) if self._waiter else outcome()
        torch.cuda.empty_cache()
        raise failure

    @torch.inference_mode()
    def launch(self, step: Step) -> Outcome:
        self.admit(step)
        try:
            readout = self._runner(step, self._pending_tokens(step))
        finally:  # only now, so that masks are computed during the forward pass
            masks = self._guides.masks_for(step)
        return self.sample(step, readout, masks)

    def admit(self, step: Step) -> None:
        for sequence_id in step.released:
            for state in (self._admissions, self._samplers, self._held):
                state.pop(sequence_id, None)
        for admission in step.admitted:
            self._admissions[admission.sequence_id] = admission
            self._samplers[admission.sequence_id] = Sampler(admission)
            if admission.logits is not None:
                self._held[admission.sequence_id] = torch.tensor(admission.logits)

    def sample(self, step: Step, readout: Readout, masks: Masks) -> Outcome:
        result, chunks = StepResult(), step.chunks
        ids = [chunk.sequence_id for chunk in chunks if chunk.needs_logits]
        sizes = [len(ids), sum(c.num_scored for c in chunks), sum(len(c.read) for c in chunks)]
        sizes.append(sum(chunk.num_guessed for chunk in chunks))
        logits, scored, read, guessed = readout.logits.split(sizes)
        if len(scored):
            self._score_prompts([chunk for chunk in chunks if chunk.num_scored], scored, result)
        if len(read):
            assert readout.hidden is not None
            self._read([c for c in chunks if c.read], read, readout.hidden.split(sizes)[2], result)
        logits = logits.float()
        result.errors.update((id_, why) for id_, why in masks.items() if isinstance(why, str))
        if self._held or not all(self._can_sample(id_, masks) for id_ in ids):
            ids, logits = self._set_aside(ids, logits, masks, result)
        if not ids:
            return lambda: result
        outcome = self._draw(ids, logits, masks, result)
        if not len(guessed):
            return outcome
        self._verify([chunk for chunk in chunks if chunk.num_guessed], guessed.float(), outcome())
        return lambda: result

    def _pending_tokens(self, step: Step) -> Tensor | None:
        """They are taken from the last step's on the device, so nothing waits for that to end."""
        if not (wanted := [c.sequence_id for c in step.chunks if c.tokens[0] == PENDING]):
            return None
        ids, tokens = self._latest
        rows = {sequence_id: row for row, sequence_id in enumerate(ids)}
        return tokens[sent([rows[sequence_id] for sequence_id in wanted], tokens.device)]

    def _score_prompts(self, chunks: list[Chunk], logits: Tensor, result: StepResult) -> None:
        for chunk, rows in zip(chunks, logits.split([c.num_scored for c in chunks]), strict=True):
            admission = self._admissions[chunk.sequence_id]
            targets = admission.prompt[chunk.start + 1 : chunk.start + 1 + chunk.num_scored]
            scores = score(rows, targets, admission.prompt_logprobs or 0)
            if any(math.isnan(each.logprob) for each in scores):
                result.errors[chunk.sequence_id] = _NOT_FINITE
            else:
                result.prompt_scores[chunk.sequence_id] = scores

    def _read(
        self, chunks: list[Chunk], logits: Tensor, hidden: Tensor, result: StepResult
    ) -> None:
        counts = [len(chunk.read) for chunk in chunks]
        parts = (rows.split(counts) for rows in (logits, hidden))
        for chunk, own_logits, own_hidden in zip(chunks, *parts, strict=True):
            reading = self._admissions[chunk.sequence_id].reading
            assert reading is not None
            if _are_finite(own_logits):
                result.predictions[chunk.sequence_id] = predict(own_logits, own_hidden, reading)
            else:
                result.errors[chunk.sequence_id] = _NOT_FINITE

    def _can_sample(self, sequence_id: int, masks: Masks) -> bool:
        is_ready = isinstance(masks.get(sequence_id, b""), bytes)
        return is_ready and self._admissions[sequence_id].samples

    def _set_aside(
        self, ids: list[int], logits: Tensor, masks: Masks, result: StepResult
    ) -> tuple[list[int], Tensor]:
        """Of these rows and the held ones, those to sample now."""
        held, self._held = self._held, {}
        rows = {}
        for sequence_id, row in (*held.items(), *zip(ids, logits, strict=True)):
            if self._can_sample(sequence_id, masks):
                rows[sequence_id] = row
            elif self._admissions[sequence_id].samples:
                self._held[sequence_id] = row.clone()  # a view would keep the whole batch's
            elif _are_finite(row):
                result.logits[sequence_id] = row.cpu().numpy().copy()
            else:
                result.errors[sequence_id] = _NOT_FINITE
        ready = [row.to(logits.device) for row in rows.values()]
        return [*rows], torch.stack(ready) if rows else logits[:0]

    def _draw(self, ids: list[int], logits: Tensor, masks: Masks, result: StepResult) -> Outcome:
        samplers = [self._samplers[sequence_id] for sequence_id in ids]
        unchanged: dict[int, tuple[Tensor, int]] = {}
        for sequence_id, row in zip(ids, logits, strict=True):
            if (num_top := self._admissions[sequence_id].logprobs) is not None:
                unchanged[sequence_id] = row[None].clone(), num_top
            if isinstance(mask := masks.get(sequence_id), bytes):
                forbid(row, mask)
        if self._waiter:
            Sampler.perturb_together(samplers, logits)
        else:
            for sampler, row in zip(samplers, logits, strict=True):
                sampler.perturb(row)
        peaks, tokens = logits.max(dim=-1)
        self._latest = ids, tokens
        fetch = _to_host(tokens.masked_fill(~peaks.isfinite(), -1))

        @torch.inference_mode()
        def outcome() -> StepResult:
            for sequence_id, sampler, token in zip(ids, samplers, fetch(), strict=True):
                if token < 0:
                    result.errors[sequence_id] = _NOT_FINITE
                    continue
                sampler.record(token)
                result.tokens[sequence_id] = token
                if sequence_id in unchanged:
                    row, num_top = unchanged[sequence_id]
                    [result.scores[sequence_id]] = score(row, [token], num_top)
            return result

        return outcome

    def _verify(self, chunks: list[Chunk], logits: Tensor, result: StepResult) -> None:
        """After each right guess, sample the next token as a step of its own would have."""
        for chunk, rows in zip(chunks, logits.split([c.num_guessed for c in chunks]), strict=True):
            sampler, token = self._samplers[chunk.sequence_id], result.tokens.get(chunk.sequence_id)
            for guess, row in zip(chunk.tokens[1:], rows, strict=True):
                if guess != token or not _are_finite(row):
                    break
                sampler.perturb(row)
                sampler.record(token := int(row.argmax()))
                result.further.setdefault(chunk.sequence_id, []).append(token)


def _to_host(values: Tensor) -> Callable[[], list[int]]:
    """Queue a copy. Its reader then waits for that alone, and not for the steps behind it."""
    if not values.is_cuda:
        return values.tolist
    copy, arrival = values.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    arrival.record(torch.cuda.current_stream(values.device))

    def read() -> list[int]:
        arrival.synchronize()
        return copy.tolist()

    return read


def _are_finite(logits: Tensor) -> bool:
    """Some may be minus infinity, for tokens that a model rules out."""
    return bool(logits.amax(dim=-1).isfinite().all())
