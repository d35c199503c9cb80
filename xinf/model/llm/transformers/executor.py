"""Carries out the scheduler's steps: a runner makes logits, and samplers pick tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from xinf.engine.guide import Guide
from xinf.engine.step import Admission, Chunk, Step, StepResult
from xinf.errors import XinfError
from xinf.model.llm.transformers.sampling import Sampler, forbid
from xinf.model.llm.transformers.scores import score

Runner = Callable[[Step], Tensor]
"""Returns a row of logits for each chunk that needs them, and then each chunk's scored rows."""

_NOT_FINITE = "The model's logits were not finite."


class ModelExecutor:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._admissions: dict[int, Admission] = {}
        self._samplers: dict[int, Sampler] = {}
        self._guides: dict[int, Guide] = {}
        self._held: dict[int, Tensor] = {}  # logits that wait for their mask

    @torch.inference_mode()
    def __call__(self, step: Step) -> StepResult:
        for sequence_id in step.released:
            for state in (self._admissions, self._samplers, self._guides, self._held):
                state.pop(sequence_id, None)
        for admission in step.admitted:
            self._admissions[admission.sequence_id] = admission
            self._samplers[admission.sequence_id] = Sampler(admission)
            if admission.guide is not None:
                self._guides[admission.sequence_id] = admission.guide

        result, all_logits = StepResult(), self._runner(step)
        ids = [chunk.sequence_id for chunk in step.chunks if chunk.needs_logits]
        if scored := [chunk for chunk in step.chunks if chunk.num_scored]:
            self._score_prompts(scored, all_logits[len(ids) :], result)
        logits = all_logits[: len(ids)].float()
        masks = self._ready_masks([*self._held, *ids], result) if self._guides else {}
        if self._held or any(id_ in self._guides and id_ not in masks for id_ in ids):
            ids, logits = self._hold_back(ids, logits, masks)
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

    def _ready_masks(self, ids: list[int], result: StepResult) -> dict[int, bytes]:
        masks = {}
        for sequence_id in self._guides.keys() & ids:
            try:
                if (mask := self._guides[sequence_id].mask()) is not None:
                    masks[sequence_id] = mask
            except XinfError as error:
                result.errors[sequence_id] = error.message
        return masks

    def _hold_back(
        self, ids: list[int], logits: Tensor, masks: dict[int, bytes]
    ) -> tuple[list[int], Tensor]:
        """Swap the rows whose masks are late for the held ones whose masks have come."""
        rows = {id_: self._held.pop(id_) for id_ in masks if id_ in self._held}
        for sequence_id, row in zip(ids, logits, strict=True):
            if sequence_id in self._guides and sequence_id not in masks:
                self._held[sequence_id] = row.clone()  # a view would keep the whole batch's
            else:
                rows[sequence_id] = row
        return [*rows], torch.stack([*rows.values()]) if rows else logits[:0]

    def _sample(
        self, ids: list[int], logits: Tensor, masks: dict[int, bytes], result: StepResult
    ) -> None:
        unchanged: dict[int, Tensor] = {}
        for sequence_id, row in zip(ids, logits, strict=True):
            if self._admissions[sequence_id].logprobs is not None:
                unchanged[sequence_id] = row[None].clone()
            if sequence_id in masks:
                forbid(row, masks[sequence_id])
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
