"""Carries out the scheduler's steps: a runner makes logits, and samplers pick tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from xinf.engine.guide import Guides, Masks
from xinf.engine.step import Admission, Chunk, Step, StepResult
from xinf.model.llm.transformers.kernels.paging import Readout
from xinf.model.llm.transformers.sampling import Sampler, forbid
from xinf.model.llm.transformers.scores import predict, score

Runner = Callable[[Step], Readout]
"""Returns a row for each chunk that needs logits, then all scored rows, then all read rows."""

_NOT_FINITE = "The model's logits were not finite."


class ModelExecutor:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._admissions: dict[int, Admission] = {}
        self._samplers: dict[int, Sampler] = {}
        self._guides = Guides()
        self._held: dict[int, Tensor] = {}  # logits from an earlier step, which may wait for a mask

    @torch.inference_mode()
    def __call__(self, step: Step) -> StepResult:
        self.admit(step)
        try:
            readout = self._runner(step)
        finally:  # only now, so that masks are computed during the forward pass
            masks = self._guides.masks_for(step)
        return self.finish(step, readout, masks)

    def admit(self, step: Step) -> None:
        for sequence_id in step.released:
            for state in (self._admissions, self._samplers, self._held):
                state.pop(sequence_id, None)
        for admission in step.admitted:
            self._admissions[admission.sequence_id] = admission
            self._samplers[admission.sequence_id] = Sampler(admission)
            if admission.logits is not None:
                self._held[admission.sequence_id] = torch.tensor(admission.logits)

    def finish(self, step: Step, readout: Readout, masks: Masks) -> StepResult:
        result, (all_logits, hidden) = StepResult(), readout
        ids = [chunk.sequence_id for chunk in step.chunks if chunk.needs_logits]
        if scored := [chunk for chunk in step.chunks if chunk.num_scored]:
            num_scored = sum(chunk.num_scored for chunk in scored)
            self._score_prompts(scored, all_logits[len(ids) : len(ids) + num_scored], result)
        if read := [chunk for chunk in step.chunks if chunk.read]:
            assert hidden is not None
            self._read(read, all_logits, hidden, result)
        logits = all_logits[: len(ids)].float()
        result.errors.update((id_, why) for id_, why in masks.items() if isinstance(why, str))
        if self._held or not all(self._can_sample(id_, masks) for id_ in ids):
            ids, logits = self._set_aside(ids, logits, masks, result)
        if ids:
            self._sample(ids, logits, masks, result)
        return result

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
        parts = (rows[-sum(counts) :].split(counts) for rows in (logits, hidden))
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

    def _sample(self, ids: list[int], logits: Tensor, masks: Masks, result: StepResult) -> None:
        unchanged: dict[int, Tensor] = {}
        for sequence_id, row in zip(ids, logits, strict=True):
            if self._admissions[sequence_id].logprobs is not None:
                unchanged[sequence_id] = row[None].clone()
            if isinstance(mask := masks.get(sequence_id), bytes):
                forbid(row, mask)
            self._samplers[sequence_id].perturb(row)
        peaks, tokens = logits.max(dim=-1)
        for sequence_id, peak, token in zip(ids, peaks.tolist(), tokens.tolist(), strict=True):
            if not math.isfinite(peak):
                result.errors[sequence_id] = _NOT_FINITE
                continue
            self._samplers[sequence_id].record(token)
            result.tokens[sequence_id] = token
            if (num_top := self._admissions[sequence_id].logprobs) is not None:
                [result.scores[sequence_id]] = score(unchanged[sequence_id], [token], num_top)


def _are_finite(logits: Tensor) -> bool:
    """Some may be minus infinity, for tokens that a model rules out."""
    return bool(logits.amax(dim=-1).isfinite().all())
