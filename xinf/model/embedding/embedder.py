"""A sentence-transformers model that turns texts into vectors, with its own pooling and prompts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

from xinf.errors import InvalidRequestError
from xinf.model.embedding.backend import EncoderOptions
from xinf.model.embedding.batcher import BatchJob
from xinf.model.embedding.encoder import SLACK_TOKENS, Encoder, Style, overflow
from xinf.model.embedding.task import Embedding, Vectors

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Embedder(Encoder):
    def __init__(self, path: Path, options: EncoderOptions, device_kind: str) -> None:
        super().__init__(SentenceTransformer, path, options, device_kind)
        vector, self._added = self._warm_up("text", "text")
        self._dimensions = len(vector)
        self.info = self._describe("embed", self._dimensions)

    def prepare(self, task: Embedding) -> BatchJob:
        if task.dimensions and task.dimensions > self._dimensions:
            raise InvalidRequestError(
                f"dimensions: this model's vectors have {self._dimensions}, so it cannot give "
                f"{task.dimensions}.",
                param="dimensions",
            )
        limit = self._limit(task.truncation, self._added)
        prompt = self._prompt(task)
        texts, lengths = [], []
        # A prompt's last token can merge with the text's first, so they are measured together.
        measures = self._ruler.measure([prompt + text for text in task.texts], limit + SLACK_TOKENS)
        for index, measure in enumerate(measures):
            length = measure.tokens + self._added
            if length > limit:
                param = f"input[{index}]" if len(task.texts) > 1 else "input"
                self._refuse_unless_truncated(task.truncation, measure, self._added, param)
            texts.append(self._shortened(measure, limit)[len(prompt) :])
            lengths.append(min(length, limit))
        finish = partial(_vectors, task.dimensions, task.normalize)
        return BatchJob(texts, lengths, Style(limit, prompt, task.role), finish)

    def _prompt(self, task: Embedding) -> str:
        prompts: dict[str, str] = self._model.prompts
        if task.prompt_name is not None and task.prompt_name not in prompts:
            raise InvalidRequestError(
                f"prompt_name: this model has no prompt named {task.prompt_name!r}. Choose from "
                f"{', '.join(prompts)}.",
                param="prompt_name",
            )
        if task.prompt_name is None and task.role is not None:
            return next(filter(None, map(prompts.get, _PROMPT_NAMES[task.role])), "")
        return prompts.get(task.prompt_name or self._model.default_prompt_name) or ""

    def _outputs(self, features: dict[str, Any]) -> Sequence[Any]:
        vectors = features["sentence_embedding"][:, : self._model.truncate_dim]
        # Copies, since a pooled token is a view that would keep all the others in memory.
        return list(vectors.float().cpu().numpy().copy())


def _vectors(dimensions: int | None, normalize: bool, rows: list[Any], tokens: int) -> Vectors:
    matrix = np.array(rows, dtype="<f4")[:, :dimensions]
    if not np.isfinite(matrix).all():
        raise overflow()
    if normalize:
        matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return Vectors([row.tobytes() for row in matrix], tokens)
