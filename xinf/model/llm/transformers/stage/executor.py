"""Carries out one stage's part of each step."""

import torch
from torch import Tensor

from xinf.engine.guide import Masks
from xinf.engine.pipeline import Hidden
from xinf.engine.step import Step, StepResult
from xinf.model.llm.transformers.executor import ModelExecutor, Runner
from xinf.model.llm.transformers.packed import PackedRunner


class StageExecutor:
    """All but the last keep nothing between steps except KV."""

    def __init__(self, runner: Runner, is_last: bool, is_asynchronous: bool) -> None:
        assert isinstance(runner, PackedRunner)
        self._runner = runner
        self._sampler = ModelExecutor(runner, is_asynchronous) if is_last else None

    @torch.inference_mode()
    def __call__(
        self, step: Step, hidden: Hidden | None, masks: Masks
    ) -> Hidden | StepResult | None:
        incoming = _unpacked(hidden, step)
        if self._sampler is not None:
            self._sampler.admit(step)
            return self._sampler.sample(step, self._runner(step, incoming=incoming), masks)()
        outgoing = self._runner(step, incoming=incoming, reads_all=True).hidden
        return None if outgoing is None else _packed(outgoing)


def _packed(rows: Tensor) -> Hidden:
    data = rows.contiguous().view(torch.uint8).cpu().numpy().tobytes()
    return Hidden(str(rows.dtype).removeprefix("torch."), data)


def _unpacked(hidden: Hidden | None, step: Step) -> Tensor | None:
    if hidden is None:
        return None
    values = torch.frombuffer(bytearray(hidden.data), dtype=getattr(torch, hidden.dtype))
    return values.view(sum(len(chunk.tokens) for chunk in step.chunks), -1)
