"""Lets the requests under way finish before the server stops, and turns new ones away."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from xinf.errors import UnavailableError

logger = logging.getLogger(__name__)


class Drain:
    """`begin` and `cut_short` run in a signal handler, so they only set the deadline."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._open_requests = 0

    @property
    def has_begun(self) -> bool:
        return self._deadline is not None

    def begin(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def cut_short(self) -> None:
        self._deadline = time.monotonic()

    def refuse_if_begun(self) -> None:
        if self.has_begun:
            raise UnavailableError(
                "The server is shutting down, and takes no new requests. Try again shortly.",
                code="draining",
            )

    @contextmanager
    def held_up(self) -> Iterator[None]:
        """`wait` waits for this block."""
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    async def wait(self) -> None:
        if self._should_wait():
            message = "Waiting up to %g s for %d requests. Signal again to stop now."
            logger.info(message, self._seconds, self._open_requests)
        while self._should_wait():
            await asyncio.sleep(0.05)

    def _should_wait(self) -> bool:
        return self._open_requests > 0 and time.monotonic() < (self._deadline or 0)
