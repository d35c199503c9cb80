"""One engine over several stages. Steps hop from each to the next, several at a time."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from xinf.engine.engine import EngineInfo
from xinf.engine.guide import Guides, Masks
from xinf.engine.scheduler import Scheduler
from xinf.engine.step import Step, StepResult
from xinf.errors import XinfError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hidden:
    """A row for each of a step's tokens."""

    dtype: str
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Hop:
    """All that goes from one stage to the next."""

    serial: int
    step: Step
    masks: Masks
    hidden: Hidden | None = None
    error: str | None = None  # of an earlier stage. The step then has no chunks


Compute = Callable[[Step, Hidden | None, Masks], Hidden | StepResult | None]
"""A stage's layers. The last stage gives the result, and another `None` if there are no chunks."""

Send = Callable[[Hop], Coroutine[Any, Any, StepResult]]


@dataclass(frozen=True, slots=True)
class Stage:
    """Loaded and warmed up. Only the first one's scheduler is used."""

    compute: Compute
    scheduler: Scheduler
    info: EngineInfo


class FirstStage:
    """The engine's executor. It returns as soon as the step has left this stage."""

    def __init__(self, compute: Compute, send: Send, loop: asyncio.AbstractEventLoop) -> None:
        self._compute = compute
        self._send = send
        self._loop = loop
        self._guides = Guides()
        self._serials = count()

    def __call__(self, step: Step) -> Future[StepResult]:
        admitted = tuple(replace(admission, guide=None) for admission in step.admitted)
        hop = _through(
            self._compute, Hop(next(self._serials), replace(step, admitted=admitted), {})
        )
        assert isinstance(hop, Hop)
        onward = self._send(replace(hop, masks=self._guides.masks_for(step)))
        return asyncio.run_coroutine_threadsafe(onward, self._loop)


class LaterStage:
    """Lives on an event loop. It runs hops in the order of their serials, however they arrive."""

    def __init__(self, compute: Compute, send: Send | None) -> None:
        self._compute = compute
        self._send = send
        self._thread = ThreadPoolExecutor(1, "step")
        self._turns: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._turns[0].set()
        self._step_started: float | None = None

    @property
    def step_seconds(self) -> float:
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    async def run(self, hop: Hop) -> StepResult:
        await self._turns[hop.serial].wait()
        computing = self._thread.submit(self._timed, hop)
        del self._turns[hop.serial]
        self._turns[hop.serial + 1].set()
        outcome = await asyncio.wrap_future(computing)
        if isinstance(outcome, StepResult):
            return outcome
        if self._send is None:
            raise XinfError(outcome.error or "The last stage gave no result.")
        return await self._send(outcome)

    def _timed(self, hop: Hop) -> Hop | StepResult:
        self._step_started = time.monotonic()
        try:
            return _through(self._compute, hop)
        finally:
            self._step_started = None


def _through(compute: Compute, hop: Hop) -> Hop | StepResult:
    """A step that fails goes on without its chunks, since the last stage counts its admissions."""
    try:
        outcome = compute(hop.step, hop.hidden, hop.masks)
    except Exception as error:
        logger.exception("A step failed in this stage.")
        return replace(hop, step=replace(hop.step, chunks=()), hidden=None, error=repr(error))
    if isinstance(outcome, StepResult):
        return hop if hop.error else outcome
    return replace(hop, hidden=outcome)
