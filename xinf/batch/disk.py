"""How a job uses files: a fault is explained, a file appears whole, and no loop hogs the thread."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from xinf.errors import XinfError

STORAGE_ERROR = "storage_error"
_TURN_SECONDS = 0.005

T = TypeVar("T")


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise XinfError(
            f"Cannot {action}: {error.strerror or error}.", code=STORAGE_ERROR
        ) from error


def check_format(found: object, known: int, what: object) -> None:
    if found != known:
        raise XinfError(
            f"{what} has format {found!r:.20}, and this xinf reads {known}. Upgrade xinf.",
            code=STORAGE_ERROR,
        )


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Gives the event loop its turns, so that a server answers and a cancel arrives meanwhile."""
    turn_ends = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + _TURN_SECONDS


def draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


@asynccontextmanager
async def replacing(path: Path) -> AsyncIterator[BinaryIO]:
    """What the block writes becomes `path`, all at once and for good, or not at all."""
    draft = draft_of(path)
    with explained(f"write {path}"):
        try:
            draft.unlink(missing_ok=True)  # a killed run's
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                yield file
            await sync(draft)
            draft.replace(path)
            await sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


async def sync(path: Path) -> None:
    await asyncio.to_thread(_sync, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
