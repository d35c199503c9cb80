"""Divides a host's cores among the engines that are busy on them.

Threads that meet after every operation crawl when two pools want the same cores. So each busy
engine holds a lock on one byte of a common file, and takes a share by the number of locks held.
Nobody waits for anybody, and the kernel drops the lock of a process that dies.
"""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar

from xinf.engine.step import Step

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
Stepper = Callable[Concatenate[Step, P], R]

_SEATS = 64
_RECOUNT_SECONDS = 0.05


class CoreShare:
    """One process's claim. Locks belong to processes, so engines in the same one count as one."""

    def __init__(self, num_cores: int, path: Path) -> None:
        self._num_cores = num_cores
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._seat: int | None = None

    def claim(self) -> int:
        """Count as busy, and return how many cores are ours for now."""
        taken = [seat for seat in range(_SEATS) if seat != self._seat and not self._is_free(seat)]
        if self._seat is None:
            self._seat = next((seat for seat in range(_SEATS) if self._take(seat)), None)
        share, left_over = divmod(self._num_cores, len(taken) + 1)
        rank = sum(self._seat is None or seat < self._seat for seat in taken)
        return max(share + (rank < left_over), 1)

    def release(self) -> None:
        if self._seat is not None:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._seat)
            self._seat = None

    def _take(self, seat: int, mode: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.lockf(self._file, mode | fcntl.LOCK_NB, 1, seat)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _is_free(self, seat: int) -> bool:
        if is_free := self._take(seat, fcntl.LOCK_SH):
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, seat)
        return is_free


class SharingExecutor(Generic[P, R]):
    """Runs steps on this engine's share of the cores, and gives it up when the batch empties."""

    def __init__(
        self, execute: Stepper[P, R], share: CoreShare, set_threads: Callable[[int], None]
    ) -> None:
        self._execute = execute
        self._share = share
        self._set_threads = set_threads
        self._num_sequences = 0
        self._recount_at = 0.0

    def __call__(self, step: Step, /, *args: P.args, **kwargs: P.kwargs) -> R:
        self._num_sequences += len(step.admitted) - len(step.released)
        if not self._num_sequences:
            self._share.release()
            self._recount_at = 0.0
        elif (now := time.monotonic()) >= self._recount_at:
            self._set_threads(self._share.claim())
            self._recount_at = now + _RECOUNT_SECONDS
        return self._execute(step, *args, **kwargs)


def host_share(num_cores: int) -> CoreShare | None:
    """A claim among this user's other models that may run on the same cores."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    name = f"xinf.{os.getuid()}.cores-{allowed[0]}-{allowed[-1]}.lock"
    try:
        return CoreShare(num_cores, Path(tempfile.gettempdir(), name))
    except OSError as error:
        logger.warning("Not sharing cores with other models: %s", error)
        return None


def sharing_cores(
    execute: Stepper[P, R], num_cores: int, set_threads: Callable[[int], None]
) -> Stepper[P, R]:
    share = host_share(num_cores)
    return execute if share is None else SharingExecutor(execute, share, set_threads)
