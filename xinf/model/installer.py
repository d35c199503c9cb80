"""Builds an engine's environment with uv. The one in use changes only once a new one works."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from xinf import settings
from xinf.errors import XinfError
from xinf.model.environments import (
    CURRENT,
    FORMAT,
    RECORD,
    UnusableEnvironmentError,
    built_environment,
    read_record,
)

_BUILD_PREFIX = "build-"


@dataclass(frozen=True, slots=True)
class Recipe:
    engine: str  # the name of its package, of its module and of xinf's extra
    requirements: tuple[str, ...]
    left_out: tuple[str, ...] = ()  # packages that the requirements ask for in vain

    def record(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "requirements": list(self.requirements),
            "left_out": list(self.left_out),
        }


def supported_requirements(engine: str) -> tuple[str, ...]:
    """What xinf's extra of this name asks for."""
    of_extra = re.compile(rf"""(.+?)\s*;\s*extra == ["']{re.escape(engine)}["']""")
    # A checkout on the path may hold the egg-info of an old build, which has no METADATA.
    for xinf in metadata.distributions(name="xinf"):
        matches = map(of_extra.fullmatch, xinf.requires or ())
        requirements = tuple(match[1] for match in matches if match)
        if requirements and xinf.read_text("METADATA"):
            return requirements
    raise XinfError(f"xinf's package metadata has no extra {engine}. Install xinf again.")


def is_installed(recipe: Recipe) -> bool:
    try:
        environment = built_environment(recipe.engine)
    except UnusableEnvironmentError:
        return False
    return read_record(environment.python.parent.parent) == recipe.record()


def install(recipe: Recipe, tell: Callable[[str], None], *, force: bool = False) -> bool:
    """Make the recipe's environment the current one, and say whether that took a build.

    uv writes its progress and its errors to this process's stderr.
    """
    folder = settings.engines_dir() / recipe.engine
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _only_installer(folder, tell) as lock:
            try:
                if is_installed(recipe) and not force:
                    return False
                _remove_unused_builds(folder)  # one that was killed may be filling the disk
                _make_current(_build(recipe, folder, lock))
                return True
            finally:
                _remove_unused_builds(folder)
    except OSError as error:
        raise XinfError(f"Cannot install into {folder}: {error.strerror or error}.") from error


@contextmanager
def _only_installer(folder: Path, tell: Callable[[str], None]) -> Iterator[int]:
    with (folder / "install.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(f"Waiting for another install into {folder} to end.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def _build(recipe: Recipe, folder: Path, lock: int) -> Path:
    from uv import find_uv_bin

    # It is built where it will stay, since a virtual environment holds its own path.
    build = Path(tempfile.mkdtemp(prefix=_BUILD_PREFIX, dir=folder))
    build.chmod(folder.stat().st_mode)  # mkdtemp would keep a service's user out
    uv, python = find_uv_bin(), str(build / "bin" / "python")

    def run(failure: str, command: Sequence[str]) -> None:
        # The child shares the lock, so it keeps other installs out even if this process is killed.
        status = subprocess.call(
            command, cwd=build, env=_uv_variables(), stdin=subprocess.DEVNULL, pass_fds=[lock]
        )
        if status != 0:
            kept = " The earlier environment is still in use." * (folder / CURRENT).exists()
            raise XinfError(f"{failure}, for the reason above.{kept}")

    run("uv could not make an environment", [uv, "venv", "-q", "--python", sys.executable, "."])
    command = [uv, "pip", "install", "--python", python, *recipe.requirements]
    if recipe.left_out:
        (build / "left-out.txt").write_text("\n".join(recipe.left_out))
        command += ["--excludes", "left-out.txt"]
    run(f"uv could not install {' '.join(recipe.requirements)}", command)
    run(f"{recipe.engine} does not import", [python, "-P", "-c", f"import {recipe.engine}"])
    (build / RECORD).write_text(json.dumps(recipe.record()))
    return build


def _uv_variables() -> dict[str, str]:
    """uv ignores pip's variables, but whoever set them means packages to come from there."""
    from_pip = {
        "UV_DEFAULT_INDEX": os.environ.get("PIP_INDEX_URL", ""),
        "UV_FIND_LINKS": ",".join(os.environ.get("PIP_FIND_LINKS", "").split()),
    }
    return {**{name: value for name, value in from_pip.items() if value}, **os.environ}


def _make_current(build: Path) -> None:
    link = build.with_name(f"{CURRENT}.new")
    link.unlink(missing_ok=True)
    link.symlink_to(build.name)
    link.replace(build.with_name(CURRENT))


def _remove_unused_builds(folder: Path) -> None:
    current = Path(os.path.realpath(folder / CURRENT))
    for build in folder.glob(f"{_BUILD_PREFIX}*"):
        if build.name != current.name and not _is_held(build):
            shutil.rmtree(build, ignore_errors=True)


def _is_held(build: Path) -> bool:
    """Whether a replica runs from it. Engines import modules long after they start."""
    with suppress(FileNotFoundError), (build / RECORD).open("r+") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
