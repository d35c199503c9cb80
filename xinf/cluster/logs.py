"""One log format for every process, and a file of bounded size for each launch's output."""

import logging
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**20
MAX_FILES = 200


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(process)d] %(message)s")
    ours = logging.getLogger("xinf")
    ours.setLevel(ours.level or logging.INFO)  # unless --log-level has set one


class LaunchLog:
    """What a launch's processes on this host have printed: a current file, and the one before."""

    def __init__(self, folder: Path, launch_id: str) -> None:
        self._current = folder / f"{quote(launch_id, safe='')}.log"
        self._previous = self._current.with_suffix(".log.1")
        self._has_warned = False

    def append(self, output: bytes) -> None:
        """A full disk costs the log, and not the model."""
        try:
            if not self._current.exists():
                _make_room(self._current.parent)
            elif self._current.stat().st_size + len(output) > MAX_FILE_BYTES:
                self._current.replace(self._previous)
            with self._current.open("ab") as file:
                file.write(output[-MAX_FILE_BYTES:])
        except OSError as error:
            if not self._has_warned:
                logger.warning("Cannot write %s: %s", self._current, error.strerror)
            self._has_warned = True

    def tail(self, lines: int) -> str:
        output = b""
        for path in (self._previous, self._current):
            with suppress(FileNotFoundError, NotADirectoryError):
                output += path.read_bytes()
        return last_lines(output, lines)


def last_lines(output: bytes, count: int) -> str:
    lines = output.splitlines(keepends=True)
    return b"".join(lines[max(len(lines) - count, 0) :]).decode(errors="replace")


def _make_room(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # workers may share the folder
        newest_first = sorted(folder.glob("*.log*"), key=lambda path: -path.stat().st_mtime)
        for path in newest_first[MAX_FILES - 2 :]:
            path.unlink()
