"""Remembers which checks a model has passed, so that only its first launch pays for them."""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from xinf.engine.options import PAGE_SIZE
from xinf.model.llm.transformers.checkpoint import weight_files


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
        marker = self._folder / _digest(self._subject, name)
        if not marker.exists():
            check()
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                marker.touch()


@cache
def code_version(subpackage: str = "") -> str:
    """Changes whenever this package, or the part named, or a library that it computes with does."""
    files = sorted((Path(__file__).parent / subpackage).rglob("*.py"))
    names = "torch", "transformers", "numba", "triton"
    libraries = [each.version for name in names for each in distributions(name=name)]
    return _digest([path.read_bytes() for path in files], libraries, PAGE_SIZE)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]
