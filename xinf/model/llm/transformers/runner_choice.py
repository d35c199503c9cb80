"""Finds the fastest way to run a model that gives the stock model's logits."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from xinf.engine.options import PAGE_SIZE, EngineOptions, pages_for
from xinf.errors import LaunchError
from xinf.model.llm.transformers import parity
from xinf.model.llm.transformers.executor import Runner
from xinf.model.llm.transformers.family import Family
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.packed import PackedRunner, PagedModel
from xinf.model.llm.transformers.padded import MAX_PADDING_FACTOR, PaddedRunner
from xinf.model.llm.transformers.verdicts import Verdicts, code_version
from xinf.model.llm.transformers.vision.probe import Probe

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Choice:
    runner: Runner
    name: str
    num_pages: int
    is_paged: bool


def choose_kernels(
    model: Any, options: EngineOptions, verdicts: Verdicts, cache_dir: Path
) -> Kernels:
    def tuned() -> Kernels:
        # Imported here, so that a host where numba does not work can still serve.
        from xinf.model.llm.transformers.kernels.cpu.jit import keep_compiled_code_in
        from xinf.model.llm.transformers.kernels.cpu.kernels import CpuKernels

        # numba notices a change to a kernel's own file only, not to the helpers compiled into it.
        keep_compiled_code_in(cache_dir / "kernels" / code_version("kernels"))
        dtypes = {weight.dtype for weight in model.parameters() if weight.ndim > 1}
        verdicts.require(CpuKernels.name, lambda: parity.check_kernels(CpuKernels(), dtypes))
        return CpuKernels()

    if model.device.type == "cpu" and options.tuned_kernels:
        return _attempt("tuned CPU kernels", tuned) or Kernels()
    return Kernels()


@dataclass(frozen=True)
class RunnerChooser:
    model: Any
    family: Family
    kernels: Kernels
    verdicts: Verdicts
    max_rows: int
    count_pages: Callable[[int], int]  # for a number of bytes per token
    probe: Probe | None = None  # if the runner must also take images

    def choose(self, wanted: str) -> Choice:
        if wanted == "packed":
            return self._packed()
        return (
            (_attempt("packed runner", self._packed) if wanted == "auto" else None)
            or _attempt("padded runner in batches", lambda: self._padded(batched=True))
            or self._padded(batched=False)
        )

    def _packed(self) -> Choice:
        if reason := self.family.why_not_packed():
            raise ValueError(f"this model cannot be packed: {reason}")

        num_checked_pages = max(parity.NUM_PAGES, self.probe.num_pages if self.probe else 0)

        def small_runner() -> Runner:
            small = PagedModel(self.model, self.kernels, self.family.windows)
            small.allocate(num_checked_pages)
            return PackedRunner(small, small.pages, self.model.device)

        self._check("packed runner", small_runner)
        paged = PagedModel(self.model, self.kernels, self.family.windows)
        num_pages = self.count_pages(paged.bytes_per_token)
        paged.allocate(max(num_pages, num_checked_pages))
        fused = _attempt("fused step", lambda: self._fused(paged))
        name = "packed runner, fused step" if fused else "packed runner"
        runner = fused or PackedRunner(paged, paged.pages, self.model.device)
        return Choice(runner, name, num_pages, is_paged=True)

    def _fused(self, paged: PagedModel) -> Runner | None:
        max_rows = max(self.max_rows, parity.NUM_PAGES * PAGE_SIZE)
        forward = self.family.fuse(self.model, self.kernels, paged.pages, max_rows)
        if forward is None:
            return None
        runner = PackedRunner(forward, paged.pages, self.model.device)
        self._check("fused step", lambda: runner)
        return runner

    def _padded(self, *, batched: bool) -> Choice:
        if batched and (reason := self.family.why_not_batched()):
            raise ValueError(reason)
        name = "padded runner" if batched else "padded runner, batches of one"

        def checked(*, chunked: bool) -> Runner:
            runner = PaddedRunner(self.model, self.family, batched=batched, chunked=chunked)
            self._check(f"{name}, {chunked=}", lambda: runner)
            return runner

        # Some recurrent layers forget their state when they are given several tokens.
        can_chunk = self.family.restart_length() is None
        runner = _attempt("chunked prefill", lambda: checked(chunked=True)) if can_chunk else None
        runner = runner or checked(chunked=False)
        return Choice(runner, name, self._count_padded_pages(), is_paged=False)

    def _count_padded_pages(self) -> int:
        cache = self.family.new_cache()
        token = torch.zeros(1, 1, dtype=torch.int64, device=self.model.device)
        self.model(input_ids=token, cache=cache, use_cache=True)
        layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
        num_pages = self.count_pages(sum(x.keys.nbytes + x.values.nbytes for x in layers))
        # Leave room for padding, and for the old cache beside the new one during a merge.
        one_context = pages_for(self.family.context_length)
        return max(num_pages // (2 * MAX_PADDING_FACTOR), min(num_pages, one_context))

    def _check(self, name: str, make_runner: Callable[[], Runner]) -> None:
        # Past a restart length, one pass over the whole sequence is no reference for its start.
        length = self.family.restart_length() or self.family.context_length

        def check() -> None:
            with parity.in_float32(self.model):
                parity.check_runner(make_runner(), self.model, length)

        self.verdicts.require(f"{name}, {self.kernels.name}", check)
        if probe := self.probe:
            name = f"{name}, {self.kernels.name}, images"
            self.verdicts.require(name, lambda: probe.check(make_runner))


def _attempt(name: str, build: Callable[[], Result]) -> Result | None:
    try:
        return build()
    except LaunchError:
        raise
    except Exception as error:  # noqa: BLE001 - stock code that we drive oddly can raise anything
        logger.warning("Not using the %s: %s", name, error)
        return None
