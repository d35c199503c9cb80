"""The private folder for visitors' images and recordings, kept within a size and an age."""

import asyncio
import atexit
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path

from xinf.errors import NotFoundError, OverloadedError

MAX_FILE_BYTES = 100 * 2**20  # as for the API's recordings
_MIN_FILE_BYTES = 2**18  # what a small file counts for, which bounds their number


class Uploads:
    def __init__(self, max_bytes: int = 2**30, max_seconds: float = 3600) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._arriving_bytes = 0

    @cached_property
    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="xinf-playground-")).resolve()
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def find(self, name: object) -> Path:
        """The upload with this path. A browser sends the path, so it could be anything."""
        with suppress(OSError, ValueError):
            path = Path(str(name))
            is_inside = path.is_relative_to(self.folder) and ".." not in path.parts
            if is_inside and path.is_file():
                return path
        raise NotFoundError("That file was not uploaded here, or has expired. Add it again.")

    async def read(self, name: object) -> bytes:
        path = self.find(name)
        path.touch()  # a conversation keeps its images alive
        return await asyncio.to_thread(path.read_bytes)

    @asynccontextmanager
    async def room_for(self, num_bytes: int) -> AsyncIterator[None]:
        """Hold room for an upload while it arrives, at the cost of the oldest files."""
        if self._arriving_bytes + num_bytes > self._max_bytes:
            raise OverloadedError("Too many uploads are under way. Try again shortly.")
        self._arriving_bytes += num_bytes
        try:
            await asyncio.to_thread(self._sweep)
            yield
        finally:
            self._arriving_bytes -= num_bytes

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(self._max_seconds / 12)
            await asyncio.to_thread(self._sweep)

    def _sweep(self) -> None:
        files = []
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):  # another sweep, or an upload that was renamed
                if path.is_file():
                    files.append((path.stat(), path))
        room = self._max_bytes - self._arriving_bytes
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            room -= max(status.st_size, _MIN_FILE_BYTES)
            if room < 0 or time.time() - status.st_mtime > self._max_seconds:
                path.unlink(missing_ok=True)
                if path.parent != self.folder:
                    with suppress(OSError):  # it holds the same bytes under another name
                        path.parent.rmdir()


uploads = Uploads()  # Gradio has one upload folder for each process
