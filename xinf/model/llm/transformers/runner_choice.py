"""Finds the fastest way to run a model that gives the stock model's logits."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from xinf.engine.options import PAGE_SIZE, EngineOptions, pages_for
from xinf.errors import LaunchError
from xinf.model.llm.transformers import parity
from xinf.model.llm.transformers.checkpoint import is_quantized
from xinf.model.llm.transformers.compiled import kernels_folder
from xinf.model.llm.transformers.executor import Runner
from xinf.model.llm.transformers.family import Family
from xinf.model.llm.transformers.kernels.cuda.graphs import GraphedForward
from xinf.model.llm.transformers.kernels.paging import Forward
from xinf.model.llm.transformers.kernels.reference import Kernels
from xinf.model.llm.transformers.packed import PackedRunner, PagedModel
from xinf.model.llm.transformers.padded import MAX_PADDING_FACTOR, PaddedRunner
from xinf.model.llm.transformers.verdicts import Verdicts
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
    # Each is imported here, so that a host where its compiler does not work can still serve.
    def for_cpu() -> Kernels:
        from xinf.model.llm.transformers.kernels.cpu.jit import keep_compiled_code_in
        from xinf.model.llm.transformers.kernels.cpu.kernels import CpuKernels

        keep_compiled_code_in(kernels_folder(cache_dir))
        kernels = CpuKernels(is_int8=options.quantization == "int8")
        dtypes = {weight.dtype for weight in model.parameters() if weight.ndim > 1}
        verdicts.require(kernels.name, lambda: parity.check_matrices(kernels, dtypes))
        return checked(kernels, torch.float32)

    def for_cuda() -> Kernels:
        from xinf.model.llm.transformers.kernels.cuda.kernels import TritonKernels

        return checked(TritonKernels(), model.dtype)

    def checked(kernels: Kernels, dtype: torch.dtype) -> Kernels:
        check = partial(parity.check_attention, kernels, model.device, dtype)
        verdicts.require(f"attention, {kernels.name}", check)
        return kernels

    if options.quantization:  # with no way round it
        if model.device.type != "cpu" or not options.tuned_kernels or is_quantized(model):
            raise LaunchError("int8 needs the tuned CPU kernels. Leave the quantization out.")
        return for_cpu()
    if not options.tuned_kernels:
        return Kernels()
    if model.device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        return _attempt("Triton kernels", for_cuda) or Kernels()
    if model.device.type == "cpu" and not is_quantized(model):
        return _attempt("tuned CPU kernels", for_cpu) or Kernels()
    return Kernels()


@dataclass(frozen=True)
class RunnerChooser:
    model: Any
    family: Family
    kernels: Kernels
    verdicts: Verdicts
    max_rows: int
    max_seqs: int
    count_pages: Callable[[int], int]  # for a number of bytes per token
    probe: Probe | None = None  # if the runner must also take images
    takes_incoming: bool = False  # as a later stage does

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

        self._check("packed runner", partial(self._small_runner, is_fused=False))
        can_fuse = _attempt("fused step", self._check_fused)
        torch.cuda.empty_cache()  # of the checks' widened weights, before the pool takes the room
        paged = PagedModel(self.model, self.kernels, self.family.windows)
        num_pages = self.count_pages(paged.bytes_per_token)
        paged.allocate(max(num_pages, parity.NUM_PAGES))
        fused = self._fuse(paged) if can_fuse else None
        graphed = None
        if self.kernels.is_asynchronous:
            graphed = _attempt("CUDA graphs", lambda: self._graphed(fused or paged, paged))
        name = "packed runner" + ", fused step" * bool(fused) + ", CUDA graphs" * bool(graphed)
        runner = PackedRunner(graphed or fused or paged, paged.pages, self.model.device)
        return Choice(runner, name, num_pages, is_paged=True)

    def _small_model(self) -> PagedModel:
        """With a pool of its own, since a check's KV is float32."""
        small = PagedModel(self.model, self.kernels, self.family.windows)
        small.allocate(max(parity.NUM_PAGES, self.probe.num_pages if self.probe else 0))
        return small

    def _small_runner(self, is_fused: bool) -> Runner:
        small = self._small_model()
        forward = self._fuse(small) if is_fused else None
        return PackedRunner(forward or small, small.pages, self.model.device)

    def _fuse(self, paged: PagedModel) -> Forward | None:
        max_rows = max(self.max_rows, parity.NUM_PAGES * PAGE_SIZE)
        return self.family.fuse(self.model, self.kernels, paged.pages, max_rows)

    def _check_fused(self) -> bool:
        """False if the family has no fused step."""
        if type(self.family).fuse is Family.fuse or self._fuse(self._small_model()) is None:
            return False
        self._check("fused step", partial(self._small_runner, is_fused=True))
        return True

    def _graphed(self, forward: Forward, paged: PagedModel) -> Forward:
        """Checked at each launch, since they are captured anew."""
        device, max_pages = self.model.device, pages_for(self.family.context_length)
        table = self.model.get_input_embeddings()
        row = (
            table(torch.zeros(1, dtype=torch.int64, device=device)) if self.takes_incoming else None
        )
        graphed = GraphedForward(forward, self.max_seqs, max_pages, device, row)
        parity.check_replay(graphed, forward, device, row)
        return graphed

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
        tolerance = parity.NARROW_TOLERANCE if self.kernels.rounds_inputs else parity.TOLERANCE

        def check() -> None:
            with parity.in_float32(self.model):
                parity.check_runner(make_runner(), self.model, length, tolerance)

        self.verdicts.require(f"{name}, {self.kernels.name}", check)
        if probe := self.probe:
            name = f"{name}, {self.kernels.name}, images"
            self.verdicts.require(name, lambda: probe.check(make_runner, tolerance))


def _attempt(name: str, build: Callable[[], Result]) -> Result | None:
    try:
        return build()
    except LaunchError:
        raise
    except Exception as error:  # noqa: BLE001 - stock code that we drive oddly can raise anything
        logger.warning("Not using the %s: %s", name, error)
        return None
