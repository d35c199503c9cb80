"""Families whose layers are Llama's, give or take biases, windows and head norms."""

from collections.abc import Mapping
from typing import Any

from xinf.model.llm.transformers.family import Family, override_families
from xinf.model.llm.transformers.kernels.paging import Forward, Pages
from xinf.model.llm.transformers.kernels.reference import Kernels


@override_families("llama", "ministral", "mistral", "qwen2", "qwen3")
class Llama(Family):
    def fuse(
        self, model: Any, kernels: Kernels, pages: Mapping[int, Pages], max_rows: int
    ) -> Forward | None:
        return kernels.fuse_llama(model, pages, self.windows, max_rows)
