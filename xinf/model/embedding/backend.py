"""Registers sentence-transformers for embedders. Nothing heavy is imported until one is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

from xinf.model.backends import Installation, register_backend
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec
from xinf.model.tasks import TaskBackend, TaskModel, TaskOptions


@dataclass(frozen=True)
class EncoderOptions(TaskOptions):
    max_queued_requests: int = 1024
    context_length: int | None = None
    max_num_batched_tokens: int | None = None
    truncate: bool = False  # for requests that do not say


class EncoderBackend(TaskBackend[EncoderOptions]):
    name = "sentence_transformers"
    options_type = EncoderOptions
    aliases: ClassVar[Mapping[str, str]] = {"max_tokens": "context_length"}
    preload = ("sentence_transformers",)

    @classmethod
    def installation(cls) -> Installation:
        return Installation(_version())


@register_backend
class EmbeddingBackend(EncoderBackend):
    kind = "embedding"

    def load(self, spec: ModelSpec, path: Path, grant: Grant) -> TaskModel:
        from xinf.model.embedding.embedder import Embedder

        return Embedder(path, self.options, grant.device_kind)


@cache
def _version() -> str:
    return version("sentence-transformers")
