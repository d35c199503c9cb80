"""A cross-encoder, which reads a query and a document together and gives them one score."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder

from xinf.errors import LaunchError
from xinf.model.embedding.backend import EncoderOptions
from xinf.model.embedding.batcher import BatchJob
from xinf.model.embedding.encoder import SLACK_TOKENS, Encoder, Style, overflow
from xinf.model.embedding.ruler import Measure
from xinf.model.rerank.task import Rerank, Scores


class Reranker(Encoder):
    def __init__(self, path: Path, options: EncoderOptions, device_kind: str) -> None:
        super().__init__(CrossEncoder, path, options, device_kind)
        if self._model.num_labels != 1:
            raise LaunchError(
                f"{path} is a classifier with {self._model.num_labels} labels, and a reranker "
                "gives one score."
            )
        self._prompt = self._model.prompts.get(self._model.default_prompt_name) or ""
        _, added = self._warm_up(("query", "text"), "query", "text")
        self._added = added + self._ruler.count(self._prompt)
        self.info = self._describe("rerank")

    def prepare(self, task: Rerank) -> BatchJob:
        limit = self._limit(task.truncation, self._added + 1)
        [query] = self._ruler.measure([task.query], limit + SLACK_TOKENS)
        if query.tokens + self._added >= limit:
            self._refuse_unless_truncated(task.truncation, query, self._added + 1, "query")
        question = query.piece(0, limit)
        # The tokenizer cuts the longer text of a pair first, so a document has at least half.
        room = max(limit - self._added - query.tokens, (limit - self._added) // 2)
        enough = max(limit + SLACK_TOKENS, room * task.max_chunks_per_doc)

        pairs, lengths, edges = [], [], [0]
        for document in self._ruler.measure(task.documents, enough):
            for text, tokens in self._chunks(document, task, room, limit):
                pairs.append((question, text))
                lengths.append(min(query.tokens + tokens + self._added, limit))
            edges.append(len(pairs))
        return BatchJob(pairs, lengths, Style(limit, self._prompt), partial(_scores, edges))

    def _chunks(
        self, document: Measure, task: Rerank, room: int, limit: int
    ) -> list[tuple[str, int]]:
        """The parts of a document that are scored, each with its length."""
        end = min(document.tokens, task.max_tokens_per_doc or document.tokens)
        if task.max_chunks_per_doc > 1 and end > room:
            starts = range(0, end, room)[: task.max_chunks_per_doc]
            spans = [(start, min(start + room, end)) for start in starts]
            return [(document.piece(start, stop), stop - start) for start, stop in spans]
        if end < min(document.tokens, limit):
            return [(document.piece(0, end), end)]
        return [(self._shortened(document, limit), end)]

    def _outputs(self, features: dict[str, Any]) -> Sequence[float]:
        # Models differ in whether their settings ask for the sigmoid, so it is always applied here.
        scores: list[float] = features["scores"].cpu().double().sigmoid().flatten().tolist()
        return scores


def _scores(edges: Sequence[int], scores: list[float], tokens: int) -> Scores:
    if any(map(math.isnan, scores)):
        raise overflow()
    return Scores([max(scores[start:stop]) for start, stop in pairwise(edges)], tokens)
