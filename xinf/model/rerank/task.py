"""What a reranker is asked, and what it answers."""

from dataclasses import dataclass, field

from xinf.model.embedding.task import Truncation
from xinf.model.tasks import Task


@dataclass(frozen=True, slots=True)
class Scores:
    values: list[float]  # from 0 to 1, in the order of the documents
    prompt_tokens: int


@dataclass(frozen=True)
class Rerank(Task[Scores]):
    kind = "rerank"

    query: str
    documents: tuple[str, ...]
    max_tokens_per_doc: int | None = None
    max_chunks_per_doc: int = 1  # a document in several chunks has the score of its best
    truncation: Truncation = field(default_factory=Truncation)

    @property
    def num_bytes(self) -> int:
        return len(self.query) + sum(map(len, self.documents))
