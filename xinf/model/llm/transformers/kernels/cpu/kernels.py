"""The tuned CPU kernels, behind the interface of the portable ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from xinf.model.llm.transformers.kernels.cpu import attention
from xinf.model.llm.transformers.kernels.cpu.llama import FusedLlama
from xinf.model.llm.transformers.kernels.cpu.program import Program
from xinf.model.llm.transformers.kernels.cpu.weights import pack_weights
from xinf.model.llm.transformers.kernels.paging import Forward, PackedBatch, Pages, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels


class CpuKernels(Kernels):
    def __init__(self, is_int8: bool = False) -> None:
        self.name = "tuned CPU kernels" + ", int8" * is_int8
        self.rounds_inputs = self._is_int8 = is_int8

    def prepare_weights(self, model: nn.Module) -> None:
        pack_weights(model, self._is_int8)

    def allocate(self, num_pages: int, keys: Tensor, values: Tensor) -> Pages:
        if keys.shape[1] != values.shape[1]:
            raise ValueError("keys and values have different numbers of heads")
        return attention.allocate(num_pages, keys.shape[1], keys.shape[2], values.shape[2])

    def store(self, pages: Pages, keys: Tensor, values: Tensor, batch: PackedBatch) -> None:
        operation = attention.store(pages, _rows(keys), _rows(values))
        Program([operation]).run(attention.describe(batch, torch.get_num_threads()))

    def attend(self, queries: Tensor, pages: Pages, batch: PackedBatch, scoring: Scoring) -> Tensor:
        rows, heads, _ = queries.shape
        parts = torch.get_num_threads()
        out = torch.empty(rows, heads, pages.values.shape[3])
        scratch = attention.scratch_for(pages, heads, parts)
        operation = attention.attend(_rows(queries), pages, scoring, scratch, _rows(out))
        Program([operation]).run(attention.describe(batch, parts))
        return out

    def fuse_llama(
        self, model: Any, pages: Mapping[int, Pages], windows: list[int | None], max_rows: int
    ) -> Forward | None:
        return FusedLlama(model, pages, windows, max_rows)


def _rows(heads: Tensor) -> Tensor:
    return heads.contiguous().flatten(1)
