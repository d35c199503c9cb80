"""What a backend must offer to run language models: token ids in, token ids out."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from xinf.engine.engine import EngineInfo, EngineStats
from xinf.engine.pipeline import Stage
from xinf.engine.request import Output, Request
from xinf.model.backends import Backend
from xinf.model.llm.stock_vocabulary import StockVocabulary
from xinf.model.llm.vocabulary import Vocabulary
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec


class TokenEngine(Protocol):
    """A loaded model. Its methods are called on the event loop, so none of them may block."""

    @property
    def info(self) -> EngineInfo: ...

    def start(self, emit: Callable[[list[Output]], None]) -> None:
        """Begin serving. `emit` may be called from any thread."""

    def submit(self, request: Request) -> None:
        """Queue the request, or raise `InvalidRequestError` or `OverloadedError`."""

    def abort(self, request_id: str) -> None:
        """End the request, if it is live, with a last output whose reason is "abort"."""

    def stats(self) -> EngineStats: ...


class LLMBackend(Backend):
    @abstractmethod
    def load(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> TokenEngine:
        """Load and warm up, in the model's process and off its event loop.

        `path` is the model's folder, or its first GGUF file.
        """

    def load_stage(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> Stage:
        """In place of `load`, if it `has_stages` and the grant has a shard."""
        raise NotImplementedError

    def read_vocabulary(self, path: Path, engine: TokenEngine) -> Vocabulary:
        """Called after `load`, and in the same way."""
        return StockVocabulary(path, self.trust_remote_code)
