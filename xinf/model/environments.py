"""Finds the Python environment of an engine whose pins keep it out of xinf's own.

Under `settings.engines_dir()`, each engine has a folder of builds and a link to the one in use:

    vllm/current -> build-k3v9x2qa
    vllm/build-k3v9x2qa/             a virtual environment
    vllm/build-k3v9x2qa/xinf.json    what it was built from; replicas hold a shared lock on it
"""

import fcntl
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from xinf import settings
from xinf.errors import XinfError

CURRENT = "current"
RECORD = "xinf.json"
FORMAT = 1
_PROBE_SECONDS = 10


class UnusableEnvironmentError(XinfError):
    """Its message is a clause, as `Installation.problem` wants."""


@dataclass(frozen=True, slots=True)
class Environment:
    python: Path
    search_path: tuple[str, ...]
    record: Path | None = None  # if xinf built it

    def version(self, package: str) -> str | None:
        """Read afresh, since packages come and go while a worker runs."""
        found = metadata.distributions(name=package, path=list(self.search_path))
        return next((distribution.version for distribution in found), None)

    def module_command(self, module: str) -> list[str]:
        # With -P, a folder named like the engine in the working directory is not imported.
        return [str(self.python), "-P", "-m", module]

    def variables(self) -> dict[str, str]:
        """What activating it would set. Engines compile kernels with the tools in its `bin`."""
        return {"PATH": os.pathsep.join((str(self.python.parent), *os.get_exec_path()))}

    def hold(self) -> None:
        """Keep later installs from deleting this build for as long as this process lives."""
        if self.record is not None:
            fcntl.flock(os.open(self.record, os.O_RDONLY), fcntl.LOCK_SH)


def find_environment(engine: str) -> Environment:
    """The one that the operator named, or else the one that xinf built. It holds the engine."""
    if (named := settings.engine_python(engine)) is None:
        return built_environment(engine)
    where = f"{settings.engine_python_variable(engine)} names {named}"
    # Links are not followed: a virtual environment's interpreter is a link to its base.
    python = shutil.which(os.path.expanduser(named))  # noqa: PTH111 (Path would drop a "./")
    if python is None:
        raise UnusableEnvironmentError(f"{where}, which is not a program")
    environment = _inspect(Path(python).absolute())
    if environment is None:
        raise UnusableEnvironmentError(f"{where}, which does not run as Python 3.11 or newer")
    if environment.version(engine) is None:
        raise UnusableEnvironmentError(f"{where}, which has no package {engine}")
    return environment


def built_environment(engine: str) -> Environment:
    command = f"`xinf engines install {engine}`"
    link = settings.engines_dir() / engine / CURRENT
    if not os.path.lexists(link):
        raise UnusableEnvironmentError(f"it is not installed: run {command}")
    build = Path(os.path.realpath(link))
    layout = read_record(build).get("format")
    if isinstance(layout, int) and layout > FORMAT:
        raise UnusableEnvironmentError(f"a newer xinf installed it: upgrade xinf, or run {command}")
    environment = _inspect(build / "bin" / "python", build / RECORD) if layout == FORMAT else None
    if environment is None or environment.version(engine) is None:
        raise UnusableEnvironmentError(f"its environment {build} is damaged: run {command}")
    return environment


def read_record(build: Path) -> dict[str, object]:
    try:
        record = json.loads((build / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _inspect(python: Path, record: Path | None = None) -> Environment | None:
    try:
        return Environment(python, _search_path(python, python.stat().st_mtime_ns), record)
    except (OSError, ValueError, IndexError, TypeError, subprocess.SubprocessError):
        return None


@cache
def _search_path(python: Path, modified: int) -> tuple[str, ...]:
    """Only the interpreter knows: conda, system and inheriting environments all differ."""
    printed = subprocess.run(
        [python, "-P", "-c", "import json, sys; print(json.dumps(sys.path))"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=_PROBE_SECONDS,
    ).stdout
    return tuple(json.loads(printed.splitlines()[-1]))
