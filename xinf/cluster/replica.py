"""What runs in a model's process: one model, and an outbox for each caller."""

import asyncio
import gc
import logging
from pathlib import Path

from xinf.cluster.outbox import Batch, Outbox
from xinf.cluster.state import Launch
from xinf.engine.engine import EngineStats
from xinf.errors import LaunchError, XinfError
from xinf.model.llm.backend import LLMBackend
from xinf.model.llm.generation import GenerationRequest
from xinf.model.llm.model import LanguageModel, ModelInfo
from xinf.model.llm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5


class Replica:
    _loading: asyncio.Task[LanguageModel]

    def __init__(self) -> None:
        self._outboxes: dict[str, Outbox] = {}

    async def load(self, launch: Launch, folder: Path, cache_dir: Path) -> None:
        """Start loading. `wait_loaded` tells how it went."""
        self._loading = asyncio.create_task(_load(launch, folder, cache_dir))

    async def wait_loaded(self) -> ModelInfo | None:
        """`None` if it is still loading after a few seconds. Raises if loading failed."""
        await asyncio.wait([self._loading], timeout=_HEARTBEAT_SECONDS)
        return self._model.info if self._loading.done() else None

    async def heartbeat(self) -> None:
        """The worker always has one of these open, so it learns of a crash at once."""
        await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def submit(self, caller: str, request: GenerationRequest) -> None:
        outbox = self._outbox(caller)
        outbox.open(request.id)
        try:
            await self._model.submit(request, outbox)
        except BaseException:
            outbox.discard(request.id)
            raise

    async def poll(self, caller: str, cursor: int) -> Batch:
        return await self._outbox(caller).poll(cursor)

    async def abort(self, request_id: str) -> None:
        self._model.abort(request_id)

    async def stats(self) -> EngineStats:
        return self._model.stats()

    @property
    def _model(self) -> LanguageModel:
        return self._loading.result()

    def _outbox(self, caller: str) -> Outbox:
        if caller not in self._outboxes:
            self._outboxes[caller] = Outbox(self._model.abort)
        return self._outboxes[caller]


async def _load(launch: Launch, folder: Path, cache_dir: Path) -> LanguageModel:
    assert isinstance(launch.backend, LLMBackend)
    # Loading makes a million objects that live for ever. Scanning them costs a second now, and
    # would later pause every stream at each full collection.
    gc.disable()
    try:
        engine = await asyncio.to_thread(launch.backend.load, folder, cache_dir)
        tokenizer = await asyncio.to_thread(Tokenizer, folder, launch.spec)
    except XinfError:
        raise
    except Exception as error:
        logger.exception("Could not load %s", folder)
        raise LaunchError(f"Could not load {folder}: {type(error).__name__}: {error}") from error
    finally:
        gc.enable()
    await asyncio.to_thread(gc.collect)
    gc.freeze()
    return LanguageModel(launch.spec, tokenizer, engine)
