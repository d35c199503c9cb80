"""Where compiled CPU kernels are kept, and a head start on compiling them. It imports no torch."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from xinf.engine.options import PAGE_SIZE, EngineOptions

_PRECOMPILE = f"{__package__}.kernels.cpu.precompile"
_DTYPES = ("float32", "bfloat16", "float16")


@cache
def code_version(subpackage: str = "") -> str:
    """Changes whenever this package, or the part named, or a library that it computes with does."""
    files = sorted((Path(__file__).parent / subpackage).rglob("*.py"))
    names = "torch", "transformers", "numba", "triton"
    libraries = [each.version for name in names for each in distributions(name=name)]
    return digest([path.read_bytes() for path in files], libraries, PAGE_SIZE)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def kernels_folder(cache_dir: Path) -> Path:
    """numba notices a change to a kernel's own file only, not to the helpers compiled into it."""
    return cache_dir / "kernels" / code_version("kernels")


@contextmanager
def compiling_meanwhile(model: Path, options: EngineOptions, cache_dir: Path) -> Iterator[None]:
    """On a first launch, use another core while this process imports transformers."""
    folder = kernels_folder(cache_dir)
    is_wanted = options.device == "cpu" and options.tuned_kernels and (os.cpu_count() or 1) > 1
    if not is_wanted or folder.exists():
        yield
        return
    command = [sys.executable, "-P", "-m", _PRECOMPILE, str(folder), _matrix_dtype(model, options)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            yield
        finally:
            child.kill()


def _matrix_dtype(model: Path, options: EngineOptions) -> str:
    """A guess. A wrong one only wastes that kernel."""
    stored = None
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((model / "config.json").read_bytes())
        stored = config.get("dtype") or config.get("torch_dtype")
    named = (name for name in (options.torch_dtype, stored) if name in _DTYPES)
    return options.quantization or next(named, "float32")
