"""These tests need only the engine, torch, transformers and Triton.

They run on a GPU, or with TRITON_INTERPRET=1 on a CPU, where a graph's replay is a plain call.
"""

import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"

on_a_gpu_only = pytest.mark.skipif(IS_INTERPRETED, reason="it needs a real GPU")


def pytest_sessionstart():
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        pytest.exit("There is no GPU. TRITON_INTERPRET=1 runs most of these on the CPU.", 1)
