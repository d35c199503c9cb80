"""Registers sentence-transformers for cross-encoders."""

from pathlib import Path

from xinf.model.backends import register_backend
from xinf.model.embedding.backend import EncoderBackend
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec
from xinf.model.tasks import TaskModel


@register_backend
class RerankBackend(EncoderBackend):
    kind = "rerank"

    def load(self, spec: ModelSpec, path: Path, grant: Grant) -> TaskModel:
        from xinf.model.rerank.reranker import Reranker

        return Reranker(path, self.options, grant.device_kind)
