"""The model's end of the long poll: all that one caller has yet to collect."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from xinf.model.llm.deltas import Delta, coalesce
from xinf.model.llm.generation import Ending

POLL_SECONDS = 5.0
LEASE_SECONDS = 30.0
# A batch costs about 2 ms of CPU over both processes, which on a small host the engine loses. So
# text gathers for this long after each batch, unless it is a request's first or its last.
PACE_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Batch:
    """News of many requests, by id. A request's deltas come before its ending."""

    cursor: int
    deltas: dict[str, list[Delta]]
    endings: dict[str, Ending]


class Outbox:
    """Each poll renews a lease. When the lease runs out, the caller's requests are aborted.

    So what waits here is bounded: by one lease of output, with its text joined up.
    """

    def __init__(self, abort: Callable[[str], None], lease_seconds: float = LEASE_SECONDS) -> None:
        self._abort = abort
        self._lease_seconds = lease_seconds
        self._loop = asyncio.get_running_loop()
        self._live: set[str] = set()
        self._unstarted: set[str] = set()  # those of the live that have had no delta
        self._deltas: dict[str, list[Delta]] = {}
        self._endings: dict[str, Ending] = {}
        self._has_news = asyncio.Event()
        self._last_batch: Batch | None = None
        self._pace_timer: asyncio.TimerHandle | None = None
        self._last_heard = self._loop.time()
        self._lease_timer: asyncio.TimerHandle | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether the caller still wants something. It may never collect a request it dropped."""
        uncollected = any(ending.reason != "abort" for ending in self._endings.values())
        holds_lease = self._loop.time() < self._last_heard + self._lease_seconds
        return bool(self._live) or (uncollected and holds_lease)

    def open(self, request_id: str) -> None:
        self._live.add(request_id)
        self._unstarted.add(request_id)
        self._last_heard = self._loop.time()
        if self._lease_timer is None:
            self._lease_timer = self._loop.call_later(self._lease_seconds, self._check_lease)

    def discard(self, request_id: str) -> None:
        self._live.discard(request_id)
        self._unstarted.discard(request_id)

    def write(self, request_id: str, deltas: list[Delta]) -> None:
        if request_id in self._live:
            coalesce(self._deltas.setdefault(request_id, []), deltas)
            if self._pace_timer is None or request_id in self._unstarted:
                self._unstarted.discard(request_id)
                self._has_news.set()

    def end(self, request_id: str, ending: Ending) -> None:
        if request_id in self._live:
            self.discard(request_id)
            self._endings[request_id] = ending
            self._has_news.set()

    async def poll(self, cursor: int) -> Batch:
        """The batch after `cursor`, empty if nothing happens for a while. Safe to repeat."""
        self._last_heard = self._loop.time()
        if not self._was_missed(cursor) and not self._has_news.is_set():
            timer = self._loop.call_later(POLL_SECONDS, self._has_news.set)
            try:
                await self._has_news.wait()
            finally:
                timer.cancel()
        if self._last_batch is None or not self._was_missed(cursor):
            self._last_batch = Batch(cursor + 1, self._deltas, self._endings)
            self._deltas, self._endings = {}, {}
            self._has_news.clear()
            if self._pace_timer is not None:
                self._pace_timer.cancel()
            self._pace_timer = self._loop.call_later(PACE_SECONDS, self._end_pause)
        return self._last_batch

    def _end_pause(self) -> None:
        self._pace_timer = None
        if self._deltas:
            self._has_news.set()

    def _was_missed(self, cursor: int) -> bool:
        return self._last_batch is not None and self._last_batch.cursor > cursor

    def _check_lease(self) -> None:
        left = self._last_heard + self._lease_seconds - self._loop.time()
        if left > 0 and self._live:
            self._lease_timer = self._loop.call_later(left, self._check_lease)
            return
        self._lease_timer = None
        error = f"Nobody collected this request's output for {self._lease_seconds:g} seconds."
        for request_id in list(self._live):
            self._deltas.pop(request_id, None)
            self.end(request_id, Ending("error", error=error))
            self._abort(request_id)
