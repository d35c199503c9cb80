"""Carries out the scheduler's steps: a runner makes logits, and samplers pick tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from xinf.engine.step import Sampled, Step
from xinf.model.llm.transformers.sampling import Sampler

Runner = Callable[[Step], Tensor]
"""Returns a row of logits for each of the step's chunks that needs them."""


class ModelExecutor:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._samplers: dict[int, Sampler] = {}

    @torch.inference_mode()
    def __call__(self, step: Step) -> Sampled:
        for sequence_id in step.released:
            self._samplers.pop(sequence_id, None)
        for admission in step.admitted:
            self._samplers[admission.sequence_id] = Sampler(admission)
        logits = self._runner(step).float()
        ids = [chunk.sequence_id for chunk in step.chunks if chunk.needs_logits]
        if not ids:
            return {}
        for sequence_id, row in zip(ids, logits, strict=True):
            self._samplers[sequence_id].perturb(row)
        peaks, tokens = logits.max(dim=-1)
        sampled = {}
        for sequence_id, peak, token in zip(ids, peaks.tolist(), tokens.tolist(), strict=True):
            if math.isfinite(peak):
                self._samplers[sequence_id].record(token)
                sampled[sequence_id] = token
        return sampled
