"""What runs in a model's process: one model, and an outbox for each caller."""

import asyncio
import ctypes
import gc
import importlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from xinf.cluster.outbox import Batch, Outbox
from xinf.cluster.stages import NextStage
from xinf.cluster.state import Launch
from xinf.engine.engine import Engine, EngineStats
from xinf.engine.pipeline import FirstStage, Hop, LaterStage, Send, Stage
from xinf.engine.step import StepResult
from xinf.errors import LaunchError, UnavailableError, XinfError
from xinf.model.fingerprint import adapter_mark
from xinf.model.info import ModelInfo
from xinf.model.llm.backend import LLMBackend, TokenEngine
from xinf.model.llm.contexts.operations import Operation, Outcome
from xinf.model.llm.generation import GenerationRequest, Prompt
from xinf.model.llm.model import LanguageModel
from xinf.model.llm.tokenizer import Tokenizer
from xinf.model.memory import Grant
from xinf.model.task_runner import TaskRunner, load_runner
from xinf.model.tasks import Answer, Task, TaskBackend
from xinf.model.trust import check_remote_code

logger = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.1

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LoadOrder:
    launch: Launch
    folder: Path
    cache_dir: Path
    grant: Grant
    visible_devices: str  # for CUDA_VISIBLE_DEVICES
    next_stage: tuple[str, str] | None = None  # its address and its id


class _Follower:
    """A later part of a replica that spans workers. Only the first part gets requests."""

    def __init__(self, engine: TokenEngine) -> None:
        self.info = ModelInfo.of(engine.info, abilities=())
        self.stats = engine.stats
        engine.start(lambda _: None)


class _TaskDesk:
    """A model whose requests have a single answer. It lives on the event loop."""

    def __init__(self, runner: TaskRunner) -> None:
        self.info, self.stats, self.abort = runner.info, runner.stats, runner.abort
        self._runner = runner
        self._outboxes: dict[str, Outbox] = {}  # by the task's id
        self._loop = asyncio.get_running_loop()
        runner.start(self._hand_over)

    def submit(self, task: Task[Any], outbox: Outbox) -> None:
        self._runner.submit(task)
        self._outboxes[task.id] = outbox

    def _hand_over(self, answers: Mapping[str, Answer]) -> None:
        self._loop.call_soon_threadsafe(self._post, answers)

    def _post(self, answers: Mapping[str, Answer]) -> None:
        for task_id, answer in answers.items():
            self._outboxes.pop(task_id).end(task_id, answer)


class _Relay(LaterStage):
    """A later stage of a replica. Only the first gets requests."""

    def __init__(self, stage: Stage, send: Send | None) -> None:
        super().__init__(stage.compute, send)
        self.info = ModelInfo.of(stage.info, abilities=())


_Loaded = LanguageModel | _TaskDesk | _Follower | _Relay


class Replica:
    """The worker always has a call open here, so it learns of a crash at once."""

    def __init__(self) -> None:
        self._outboxes: dict[str, Outbox] = {}
        self._importing: asyncio.Task[None] | None = None
        self._loading: asyncio.Task[_Loaded] | None = None
        self._next_stage: NextStage | None = None
        self._is_draining = False

    def preload(self, modules: Sequence[str]) -> None:
        """Start the imports that a load will need."""
        if self._loading is None:
            self._importing = asyncio.create_task(asyncio.to_thread(_import, modules))

    async def load(self, order: LoadOrder, wait_seconds: float) -> ModelInfo | None:
        """`None` if it is still loading after the wait: ask again. Raises if loading failed."""
        if self._loading is None:
            if order.next_stage and order.grant.shard:
                self._next_stage = NextStage(*order.next_stage, order.grant.shard)
            self._loading = asyncio.create_task(_load(order, self._importing, self._next_stage))
        await asyncio.wait([self._loading], timeout=wait_seconds)
        return self._loaded.info if self._loading.done() else None

    async def heartbeat(self, wait_seconds: float) -> float:
        """How long the model's present step has run."""
        await (self._next_stage.watch if self._next_stage else asyncio.sleep)(wait_seconds)
        model = self._loaded
        return model.step_seconds if isinstance(model, _Relay) else model.stats().step_seconds

    async def ping(self) -> None:
        pass

    async def run_stage(self, hop: Hop) -> StepResult:
        return await self._loaded_as(_Relay).run(hop)

    async def drain(self) -> bool:
        """Refuse new requests. True once the others have ended and their output has left."""
        self._is_draining = True
        is_done = not any(outbox.is_awaited for outbox in self._outboxes.values())
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # in which the last batch is sent
        return is_done

    async def submit(self, caller: str, request: GenerationRequest) -> None:
        self._refuse_if_draining()
        outbox = self._outbox(caller)
        outbox.open(request.id)
        try:
            await self._model.submit(request, outbox)
        except BaseException:
            outbox.discard(request.id)
            raise

    async def submit_tasks(self, caller: str, tasks: Sequence[Task[Any]]) -> dict[str, XinfError]:
        """Returns the refusals, by id. Whatever else is wrong with a task is in its answer."""
        self._refuse_if_draining()
        outbox, refusals = self._outbox(caller), {}
        for task in tasks:
            try:
                if isinstance(task, Operation):
                    self._model.contexts.start(task, outbox)
                else:
                    self._loaded_as(_TaskDesk).submit(task, outbox)
            except XinfError as error:
                refusals[task.id] = error
            else:
                outbox.open(task.id)
        return refusals

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool) -> tuple[int, ...]:
        return await self._model.tokenize(prompt, add_special_tokens)

    async def detokenize(self, token_ids: tuple[int, ...]) -> str:
        return await self._model.detokenize(token_ids)

    async def create_context(
        self, context_id: str, adapter: str | None, adapter_path: str | None, idle_timeout: float
    ) -> None:
        self._refuse_if_draining()
        contexts = self._model.contexts
        await self._model.require_adapter(adapter, adapter_path)
        contexts.create(context_id, adapter, idle_timeout)

    async def describe_context(self, context_id: str) -> Outcome:
        return self._model.contexts.describe(context_id)

    async def delete_context(self, context_id: str) -> None:
        self._model.contexts.delete(context_id)

    async def load_adapter(self, name: str, path: str) -> str:
        """Returns its mark."""
        await self._model.adapters.load(name, path)
        return await asyncio.to_thread(adapter_mark, path)

    async def unload_adapter(self, name: str) -> None:
        self._model.adapters.unload(name)

    async def poll(self, caller: str, cursor: int) -> Batch:
        return await self._outbox(caller).poll(cursor)

    async def abort(self, request_id: str) -> None:
        self._abort(request_id)

    async def stats(self) -> EngineStats:
        model = self._loaded
        assert not isinstance(model, _Relay)
        return model.stats()

    @property
    def _loaded(self) -> _Loaded:
        assert self._loading is not None
        return self._loading.result()

    @property
    def _model(self) -> LanguageModel:
        return self._loaded_as(LanguageModel)

    def _loaded_as(self, kind: type[T]) -> T:
        if not isinstance(model := self._loaded, kind):
            raise UnavailableError("This process does not take such requests.")
        return model

    def _abort(self, request_id: str) -> None:
        if isinstance(model := self._loaded, LanguageModel | _TaskDesk):
            model.abort(request_id)

    def _refuse_if_draining(self) -> None:
        if self._is_draining:
            raise UnavailableError("This replica of the model is stopping.")

    def _outbox(self, caller: str) -> Outbox:
        if caller not in self._outboxes:
            self._outboxes[caller] = Outbox(self._abort)
        return self._outboxes[caller]


def _import(modules: Sequence[str]) -> None:
    gc.disable()  # until the load is done
    for module in modules:
        with suppress(Exception):  # the load meets the same error, and reports it
            importlib.import_module(module)


async def _load(
    order: LoadOrder, importing: asyncio.Task[None] | None, next_stage: NextStage | None
) -> _Loaded:
    launch, folder = order.launch, order.folder
    check_remote_code(launch.backend)
    if importing is not None:
        await importing
    os.environ["CUDA_VISIBLE_DEVICES"] = order.visible_devices
    logger.info("Loading %s from %s", launch.uid, folder)
    # Loading makes a million objects that live for ever. Scanning them costs a second now, and
    # would later pause every stream at each full collection.
    gc.disable()
    try:
        model = await _load_model(order, next_stage)
    except XinfError:
        raise
    except Exception as error:
        logger.exception("Could not load %s", folder)
        raise LaunchError(f"Could not load {folder}: {type(error).__name__}: {error}") from error
    finally:
        gc.enable()
    await asyncio.to_thread(_tidy_up)
    gc.freeze()
    return model


def _tidy_up() -> None:
    gc.collect()
    with suppress(AttributeError):  # glibc keeps what compiling and checking have freed
        ctypes.CDLL(None).malloc_trim(0)


async def _load_model(order: LoadOrder, next_stage: NextStage | None) -> _Loaded:
    backend, spec, folder, grant = (
        order.launch.backend,
        order.launch.spec,
        order.folder,
        order.grant,
    )
    if isinstance(backend, TaskBackend):
        return _TaskDesk(await asyncio.to_thread(load_runner, backend, spec, folder, grant))
    assert isinstance(backend, LLMBackend)
    engine: TokenEngine
    if grant.shard is None:
        engine = await asyncio.to_thread(backend.load, spec, folder, order.cache_dir, grant)
        if grant.node is not None and grant.node.rank > 0:
            return _Follower(engine)
    else:
        stage = await asyncio.to_thread(backend.load_stage, spec, folder, order.cache_dir, grant)
        if next_stage is None:
            return _Relay(stage, None)
        await next_stage.check()
        if not grant.shard.is_first:
            return _Relay(stage, next_stage.send)
        execute = FirstStage(stage.compute, next_stage.send, asyncio.get_running_loop())
        engine = Engine(stage.scheduler, execute, stage.info)
    vocabulary = await asyncio.to_thread(backend.read_vocabulary, folder, engine)
    tokenizer = await asyncio.to_thread(Tokenizer, vocabulary, spec, engine.info.vision)
    return LanguageModel(spec, tokenizer, engine)
