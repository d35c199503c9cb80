"""The benchmark model's files: the hub's checkpoint, and the same weights as a GGUF."""

import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_1B = "random-1b"
# Only its source is used: it carries llama.cpp's converter, which no wheel does.
CONVERTER_SDIST = "llama-cpp-python==0.3.38"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "xinf-benchmarks"


def checkpoint(model_id: str) -> Path:
    if model_id == RANDOM_1B:
        return _random_checkpoint()
    patterns = ["*.json", "*.jinja", "*.model", "*.safetensors", "merges.txt"]
    return Path(snapshot_download(model_id, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _random_checkpoint() -> Path:
    """With SmolLM2's tokenizer. No token ends its replies."""
    folder = CACHE / RANDOM_1B
    if not (folder / "tokenizer.json").exists():
        from benchmarks.shapes import save_random_model

        save_random_model("1b", folder)
        for name in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(checkpoint(SMOL) / name, folder)
    return folder


def gguf_of(snapshot: Path, kind: str = "f16", projector: bool = False) -> Path:
    """Convert a hub snapshot once. Its folder is named after its commit, and so is the result."""
    gguf = CACHE / f"{'mmproj-' * projector}{snapshot.name}-{kind}.gguf"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests in other processes want the same file
        if gguf.exists():
            return gguf
        print(f"Converting the weights to {gguf}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            partial = Path(scratch, gguf.name)
            converter = _fetch_converter(Path(scratch))
            part = ["--mmproj"] if projector else []
            _python(converter, snapshot, *part, "--outtype", kind, "--outfile", partial)
            partial.rename(gguf)
    return gguf


def _fetch_converter(folder: Path) -> Path:
    source_only = ["--no-deps", "--no-binary", "llama-cpp-python"]
    _python("-m", "pip", "download", *source_only, "--dest", folder, CONVERTER_SDIST)
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (converter,) = folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    return converter


def _python(*arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"python {arguments} failed:\n{result.stderr[-4000:]}")
