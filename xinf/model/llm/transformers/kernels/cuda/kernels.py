"""The Triton kernels, behind the interface of the portable ones."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from xinf.engine.options import PAGE_SIZE
from xinf.model.llm.transformers.kernels.cuda import attention, rowwise
from xinf.model.llm.transformers.kernels.cuda.llama import FusedLlama
from xinf.model.llm.transformers.kernels.paging import Forward, PackedBatch, Pages, Scoring
from xinf.model.llm.transformers.kernels.reference import Kernels

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # which newer versions turn off


class TritonKernels(Kernels):
    name = "Triton kernels"
    is_asynchronous = True

    def allocate(self, num_pages: int, keys: Tensor, values: Tensor) -> Pages:
        if keys.shape[1] != values.shape[1]:
            raise ValueError("keys and values have different numbers of heads")
        pools = (x.new_empty(num_pages, x.shape[1], PAGE_SIZE, x.shape[2]) for x in (keys, values))
        return Pages(*(pool.transpose(1, 2) for pool in pools))

    def store(self, pages: Pages, keys: Tensor, values: Tensor, batch: PackedBatch) -> None:
        rowwise.store(pages.keys, keys, batch.slots)
        rowwise.store(pages.values, values, batch.slots)

    def attend(self, queries: Tensor, pages: Pages, batch: PackedBatch, scoring: Scoring) -> Tensor:
        return attention.attend(queries, pages, batch, scoring)

    def fuse_llama(
        self, model: Any, pages: Mapping[int, Pages], windows: list[int | None], max_rows: int
    ) -> Forward | None:
        return FusedLlama(model, self, pages, windows)
