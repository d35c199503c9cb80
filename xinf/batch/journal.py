"""The results of a job so far, in a file that is locked and only grows.

A result is handed to the system as it arrives, so it outlives `kill -9`. It reaches the disk
itself within about a second.
"""

import asyncio
import fcntl
import json
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from xinf.batch.disk import STORAGE_ERROR, check_format, explained, paced, sync
from xinf.batch.results import Stored, inspect, lines_of
from xinf.errors import ConflictError

FORMAT_VERSION = 1
_HEADER = b'{"xinf_journal": %d}\n' % FORMAT_VERSION
_SYNC_SECONDS = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writing = f"write {path}"
        with explained(self._writing):
            self._file = _open_locked(path)
        self.size = 0  # of its whole lines
        self._is_removed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._file, suppress(OSError):
            is_empty = _HEADER.startswith(os.pread(self._file.fileno(), len(_HEADER) + 1, 0))
            if is_empty and not self._is_removed:
                self.path.unlink()

    async def read(self) -> AsyncIterator[Stored]:
        """Its results, oldest first. Call it before the first `append`."""
        with explained(self._writing):
            self._file.seek(0)
            first = self._file.readline(len(_HEADER) + 1024)
            if first != _HEADER and _HEADER.startswith(first):  # new, or torn
                self._write(_HEADER, after_tear=True)
                return
            self._check_header(first)
            self.size = len(first)
            async for offset, line in paced(lines_of(self._file)):
                if not line.endswith(b"\n"):
                    self._write(b"", after_tear=True)
                    break
                self.size = offset + len(line)
                if stored := inspect(line, self._file, offset):  # or a power cut spoiled it
                    yield stored

    def append(self, line: bytes) -> Stored:
        stored = inspect(line, self._file, self.size)
        assert stored is not None
        with explained(self._writing):
            try:
                self._write(line)
            except OSError:
                self._write(b"", after_tear=True)  # or the next line would join half of this one
                raise
        return stored

    async def keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            with explained(self._writing), suppress(FileNotFoundError):  # it can still be read
                await sync(self.path)

    def remove(self) -> None:
        with explained(f"remove {self.path}"):
            self.path.unlink(missing_ok=True)
        self._is_removed = True

    def _write(self, data: bytes, *, after_tear: bool = False) -> None:
        if after_tear:
            os.ftruncate(self._file.fileno(), self.size)
        left = data
        while left:
            left = left[os.write(self._file.fileno(), left) :]
        self.size += len(data)

    def _check_header(self, line: bytes) -> None:
        try:
            version = json.loads(line)["xinf_journal"]
        except (ValueError, KeyError, TypeError):
            problem = f"{self.path} is not a journal of xinf's. Move it away."
            raise ConflictError(problem, code=STORAGE_ERROR) from None
        check_format(version, FORMAT_VERSION, self.path)


def _open_locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The lock's last holder may have removed the file since it was opened here.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                advice = "Wait for it, or choose another output."
                raise ConflictError(f"Another job is running with {path}. {advice}") from None
            raise
        file.close()
