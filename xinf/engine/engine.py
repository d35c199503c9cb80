"""The step loop: schedule, execute, report, on a thread of its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from xinf.engine.adapter import Adapter
from xinf.engine.guide import Guide
from xinf.engine.history import History
from xinf.engine.parking import Parking
from xinf.engine.request import Output, Request, check_request
from xinf.engine.scheduler import Scheduler
from xinf.engine.sequence import Sequence
from xinf.engine.step import Executor, Step, StepResult
from xinf.engine.vision import Encodable, Vision
from xinf.errors import InvalidRequestError, UnavailableError

logger = logging.getLogger(__name__)

Emit = Callable[[list[Output]], None]
AdapterReader = Callable[[str, str], Adapter]  # from a name and a path


@dataclass(frozen=True, slots=True)
class EngineInfo:
    context_length: int
    vocab_size: int
    device: str
    summary: str
    adapters: tuple[str, ...] = ()
    vision: Vision | None = None  # if it takes `Request.images`
    why_no_vision: str | None = None  # if the model has an encoder that cannot be used
    why_no_contexts: str | None = "its engine keeps its KV cache to itself"
    hidden_width: int = 0  # of the hidden states that a context can read
    embedding_width: int | None = None  # if a context can take embeddings for tokens


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    used_pages: int
    cached_pages: int
    total_pages: int
    page_size: int
    steps: int
    preemptions: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    step_seconds: float = 0.0  # how long the present step has run


class Engine:
    """Any thread may call these methods. Only `close` waits for the model."""

    def __init__(
        self,
        scheduler: Scheduler,
        execute: Executor,
        info: EngineInfo,
        read_adapter: AdapterReader | None = None,
    ) -> None:
        self.info = info
        self.adapters: Mapping[str, Adapter] = {}
        self.read_adapter = read_adapter  # slow. It raises if the adapter does not fit
        self._scheduler = scheduler
        self._execute = execute
        # Threads start on demand. With one for each sequence, no grammar waits for another.
        self._mask_threads = ThreadPoolExecutor(scheduler.limits.max_num_seqs, "mask")
        self._encoder_thread = ThreadPoolExecutor(1, "encoder")
        self._changed = threading.Condition()  # guards the scheduler and the three fields below
        self._aborted: list[Output] = []
        self._has_new_mask = False
        self._is_closed = False
        self._in_flight: deque[tuple[Step, Future[StepResult], float]] = deque()
        self._step_started: float | None = None
        self._thread: threading.Thread | None = None

    def start(self, emit: Emit) -> None:
        """Begin stepping. `emit` runs on the step thread, so it should only hand outputs on."""
        self._thread = threading.Thread(target=self._run, args=(emit,), name="step", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        check_request(request, self.max_length(request.history), self.info.vocab_size)
        adapter = None if request.adapter is None else self.adapters.get(request.adapter)
        if request.adapter is not None and adapter is None:
            raise InvalidRequestError(
                f"The adapter {request.adapter!r:.80} is not loaded.", param="lora_name"
            )
        with self._changed:
            if self._is_closed:
                raise UnavailableError("The model is stopping.")
            guide = None
            if request.constraint is not None:
                guide = Guide(request.constraint, self._mask_threads, self._on_mask)
            self._scheduler.add(request, guide, adapter)
            self._changed.notify()

    def abort(self, request_id: str) -> None:
        with self._changed:
            self._aborted += self._scheduler.abort(request_id)
            self._changed.notify()

    def use_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self.adapters = adapters
        self.info = replace(self.info, adapters=tuple(adapters))

    def max_length(self, history: History) -> int:
        return self._scheduler.max_length(history)

    @contextmanager
    def parking(self) -> Iterator[Parking]:
        """For contexts that have no request in the engine."""
        with self._changed:
            yield self._scheduler.parking

    def stats(self) -> EngineStats:
        with self._changed:
            pool, started = self._scheduler.pool, self._step_started or self._queued_since()
            return EngineStats(
                running=len(self._scheduler.running),
                waiting=len(self._scheduler.waiting),
                used_pages=pool.num_used,
                cached_pages=pool.num_cached,
                total_pages=pool.num_pages,
                page_size=pool.page_size,
                step_seconds=0.0 if started is None else time.monotonic() - started,
                **asdict(self._scheduler.totals),
            )

    def close(self) -> None:
        """Abort every request, and wait for the step under way."""
        with self._changed:
            self._is_closed = True
            self._aborted += self._scheduler.abort_all()
            self._changed.notify()
        if self._thread:
            self._thread.join()
        self._mask_threads.shutdown(wait=False, cancel_futures=True)
        self._encoder_thread.shutdown(wait=False, cancel_futures=True)

    def _queued_since(self) -> float | None:
        """When the oldest step went to the device. Later stages answer for their own."""
        limits = self._scheduler.limits
        is_local = limits.looks_ahead or limits.steps_in_flight == 1
        return self._in_flight[0][2] if is_local and self._in_flight else None

    def _on_mask(self) -> None:
        with self._changed:
            self._has_new_mask = True
            self._changed.notify()

    def _start_encodings(self) -> None:
        for sequence, image in self._scheduler.to_encode:
            self._encoder_thread.submit(self._encode, sequence, image)
        self._scheduler.to_encode.clear()

    def _encode(self, sequence: Sequence, image: Encodable) -> None:
        if sequence.is_finished:
            return
        try:
            image.encode()
        except Exception as error:
            logger.exception("An image could not be encoded. Its request ends.")
            with self._changed:
                failure = f"The model failed on an image: {error!r}"
                self._aborted += self._scheduler.reject(sequence, failure)
        self._wake()

    def _run(self, emit: Emit) -> None:
        while True:
            with self._changed:
                outputs = self._collect()
                step = None if outputs else self._next_step()
                if not (step or outputs):
                    if self._is_closed:
                        return
                    self._changed.wait()
            if outputs:
                emit(outputs)
            if step:
                self._in_flight.append((step, self._launch(step), time.monotonic()))

    def _collect(self) -> list[Output]:
        outputs, self._aborted = self._aborted, []
        while self._in_flight and self._in_flight[0][1].done():
            step, result, _ = self._in_flight.popleft()
            error = result.exception()
            if isinstance(error, MemoryError) and not self._in_flight:
                logger.warning("A step ran out of memory. Its requests go on in smaller ones.")
                outputs += self._scheduler.shrink(step, f"The model ran out of memory: {error}")
            elif error:
                message = "A step failed. Its requests end, and the engine carries on."
                logger.error(message, exc_info=error)
                outputs += self._scheduler.fail(step, f"The model failed: {error!r}")
            else:
                outputs += self._scheduler.complete(step, result.result())
        return outputs

    def _next_step(self) -> Step | None:
        if len(self._in_flight) >= self._scheduler.limits.steps_in_flight:
            return None
        step = self._scheduler.schedule()
        self._start_encodings()
        if step is None and self._has_new_mask:
            step = Step(())  # which only samples, for those whose masks were late
        self._has_new_mask = False
        return step

    def _launch(self, step: Step) -> Future[StepResult]:
        finished: Future[StepResult] = Future()
        self._step_started = time.monotonic()
        try:
            result = self._execute(step)
        except Exception as error:  # noqa: BLE001 - `_collect` reports it
            finished.set_exception(error)
            return finished
        finally:
            self._step_started = None
        if isinstance(result, Future):
            result.add_done_callback(lambda _: self._wake())
            return result
        finished.set_result(result)
        return finished

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()
