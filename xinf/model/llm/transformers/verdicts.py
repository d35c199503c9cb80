"""Remembers which checks a model has passed, so that only its first launch pays for them."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from xinf.model.llm.transformers.checkpoint import weight_files
from xinf.model.llm.transformers.compiled import code_version, digest


class Verdicts:
    """One empty file for each pass. Failures are not kept: their cause may be gone next time."""

    def __init__(self, cache_dir: Path, folder: Path, *circumstances: object) -> None:
        files = [path.stat() for path in weight_files(folder)]
        self._folder = cache_dir / "verdicts"
        self._subject = (
            code_version(),
            [path.read_bytes() for path in sorted(folder.glob("*config.json"))],
            [(file.st_size, file.st_mtime_ns) for file in files],
            circumstances,
        )

    def require(self, name: str, check: Callable[[], None]) -> None:
        marker = self._folder / digest(self._subject, name)
        if not marker.exists():
            check()
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                marker.touch()
