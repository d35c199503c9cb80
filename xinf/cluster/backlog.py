"""Writes that can wait, so that a locked file or a full disk does not stop the cluster."""

import logging
from collections.abc import Callable, Hashable

from xinf.cluster.store import Store
from xinf.errors import XinfError

logger = logging.getLogger(__name__)

RETRY_SECONDS = 2.0


class Backlog:
    """Each write is tried at once, and kept until it succeeds or another takes over its key."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._writes: dict[Hashable, Callable[[], None]] = {}
        self._retry_at: float | None = None  # while the store is failing

    def add(self, key: Hashable, write: Callable[[], None]) -> None:
        self._writes[key] = write
        self.flush_if_due()

    def discard(self, key: Hashable) -> None:
        self._writes.pop(key, None)

    def flush_if_due(self) -> None:
        if self._retry_at is None or self._clock() >= self._retry_at:
            self.flush()

    def flush(self) -> None:
        try:
            for key, write in list(self._writes.items()):
                with self._store.impatient():
                    write()
                del self._writes[key]
        except XinfError as error:
            if self._retry_at is None:
                logger.warning("%s The cluster carries on, and saves its state later.", error)
            self._retry_at = self._clock() + RETRY_SECONDS
        else:
            self._retry_at = None
