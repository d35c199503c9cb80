"""A plugin that runs inside SGLang, on a CPU. It imports nothing of xinf's.

Without its kernels SGLang knows no platform, and cannot place a weight that it has no layer of its
own for: a LayerNorm, or any part of an image encoder.
"""

import importlib
import os
import shutil
from pathlib import Path

_NAME = "xinf_cpu"


def name_the_device() -> None:
    platform = importlib.import_module("sglang.srt.platforms").current_platform
    platform.get_device = lambda _index=0: "cpu"


def install_in(folder: Path) -> dict[str, str]:
    """Gives the variables with which SGLang finds it there."""
    metadata = folder / f"{_NAME}-1.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {_NAME}\nVersion: 1\n")
    entry = f"{_NAME} = {_NAME}:{name_the_device.__name__}"
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry}\n")
    shutil.copyfile(__file__, folder / f"{_NAME}.py")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    }
