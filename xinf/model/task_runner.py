"""Runs a model's tasks: a bounded queue, threads that prepare them, and one that steps."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from xinf.engine.cores import CoreShare
from xinf.engine.engine import EngineStats
from xinf.errors import OverloadedError, XinfError
from xinf.model.memory import Grant
from xinf.model.spec import ModelSpec
from xinf.model.tasks import Answer, Job, Task, TaskBackend, TaskModel

logger = logging.getLogger(__name__)

Emit = Callable[[Mapping[str, Answer]], None]  # by the task's id

_PREPARERS = 4  # so that a small task does not wait while a large one is decoded
_RECOUNT_SECONDS = 0.05


class Cores:
    """The step thread's share of the host's cores."""

    def __init__(self, share: CoreShare | None, set_threads: Callable[[int], None]) -> None:
        self._share = share
        self._set_threads = set_threads
        self._recount_at = 0.0

    def claim(self) -> None:
        if self._share and (now := time.monotonic()) >= self._recount_at:
            self._set_threads(self._share.claim())
            self._recount_at = now + _RECOUNT_SECONDS

    def release(self) -> None:
        if self._share:
            self._share.release()
            self._recount_at = 0.0


class TaskRunner:
    """Any thread may call these methods, and none of them waits for the model."""

    def __init__(
        self,
        model: TaskModel,
        max_queued: int,
        cores: Cores | None = None,
        mode: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.info = model.info
        self._model = model
        self._max_queued = max_queued
        self._cores = cores or Cores(None, lambda _: None)
        self._mode = mode
        self._emit: Emit = lambda _: None
        self._preparers = ThreadPoolExecutor(_PREPARERS, "prepare")
        self._changed = threading.Condition()  # guards the three fields below
        self._unprepared: dict[str, Task[Any]] = {}
        self._jobs: dict[str, Job] = {}
        self._is_closed = False
        self._step_started: float | None = None
        self._steps = self._prompt_tokens = self._completion_tokens = 0

    def start(self, emit: Emit) -> None:
        """`emit` may be called from any thread. It hears of each task once."""
        self._emit = emit
        threading.Thread(target=self._run, name="step", daemon=True).start()

    def submit(self, task: Task[Any]) -> None:
        with self._changed:
            if len(self._unprepared) + len(self._jobs) >= self._max_queued:
                raise OverloadedError(
                    f"The model has the {self._max_queued} open requests that its "
                    "max_queued_requests allow. Try again shortly."
                )
            self._unprepared[task.id] = task
        self._preparers.submit(self._prepare, task.id)

    def abort(self, task_id: str) -> None:
        with self._changed:
            job = self._jobs.get(task_id) or Job()
        self._end({task_id: Answer("abort", job.prompt_tokens, 0, job.completion_tokens)})

    def stats(self) -> EngineStats:
        with self._changed:
            started, count = self._step_started, len(self._unprepared) + len(self._jobs)
            running = 0 if started is None else len(self._jobs)
        return EngineStats(
            running=running,
            waiting=count - running,
            used_pages=0,
            cached_pages=0,
            total_pages=0,
            page_size=0,
            steps=self._steps,
            preemptions=0,
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=0,
            generated_tokens=self._completion_tokens,
            step_seconds=0.0 if started is None else time.monotonic() - started,
        )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._preparers.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, task_id: str) -> None:
        if (task := self._unprepared.get(task_id)) is None:
            return
        try:
            job = self._model.prepare(task)
        except Exception as error:  # noqa: BLE001 - it goes to the caller
            self._end({task_id: _failed(error)})
            return
        with self._changed:
            if self._unprepared.pop(task_id, None) is not None:
                self._jobs[task_id] = job
                self._changed.notify()

    def _run(self) -> None:
        with self._mode():
            while self._wait_for_work():
                self._cores.claim()
                with self._changed:
                    jobs = dict(self._jobs)
                if jobs:
                    self._step(jobs)
                del jobs  # or an idle model would hold its last inputs

    def _wait_for_work(self) -> bool:
        def has_news() -> bool:
            return bool(self._jobs) or self._is_closed

        with self._changed:
            # Under load the gaps between steps are short, and counting the cores again is not free.
            if not self._changed.wait_for(has_news, _RECOUNT_SECONDS):
                self._cores.release()
                self._changed.wait_for(has_news)
            return not self._is_closed

    def _step(self, jobs: Mapping[str, Job]) -> None:
        failure = None
        self._step_started = time.monotonic()
        try:
            self._model.step(list(jobs.values()))
        except Exception as error:  # noqa: BLE001 - it goes to the caller
            failure = _failed(error)
        self._step_started = None
        self._steps += 1
        self._end({id_: _finished(job) for id_, job in jobs.items() if job.result is not None})
        if failure and len(jobs) == 1:
            self._end(dict.fromkeys(jobs, failure))
        elif failure:
            for task_id, job in jobs.items():
                if task_id in self._jobs:
                    self._step({task_id: job})

    def _end(self, answers: Mapping[str, Answer]) -> None:
        """The first answer for a task stands."""
        ended = {}
        with self._changed:
            for task_id, answer in answers.items():
                if self._jobs.pop(task_id, None) or self._unprepared.pop(task_id, None):
                    ended[task_id] = answer
                    self._prompt_tokens += answer.prompt_tokens
                    self._completion_tokens += answer.completion_tokens
        if ended:
            self._emit(ended)


def load_runner(backend: TaskBackend[Any], spec: ModelSpec, path: Path, grant: Grant) -> TaskRunner:
    """In the model's process, and off its event loop."""
    import torch

    from xinf.engine.cores import host_share
    from xinf.model.llm.transformers.device import choose_device, default_threads

    options = backend.options
    choose_device(grant.device_kind)
    threads = options.num_threads or default_threads()
    torch.set_num_threads(threads)
    is_shared = grant.device_kind == "cpu" and options.num_threads is None
    cores = Cores(host_share(threads) if is_shared else None, torch.set_num_threads)
    model = backend.load(spec, path, grant)
    return TaskRunner(model, options.max_queued_requests, cores, torch.inference_mode)


def _finished(job: Job) -> Answer:
    return Answer("stop", job.prompt_tokens, 0, job.completion_tokens, result=job.result)


def _failed(error: Exception) -> Answer:
    if isinstance(error, XinfError):
        return Answer("error", failure=error)
    logger.error("A task failed. The model carries on.", exc_info=error)
    return Answer("error", failure=XinfError(f"The model failed: {error!r:.500}"))
