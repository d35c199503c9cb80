"""The CUDA path without a GPU. Triton is kept out of this process, where torch would import it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import save_random_model
from xinf.model.llm.transformers.device import measured_budget
from xinf.model.memory import Grant

ROOT = Path(__file__).parents[2]
GIB = 2**30
COSTLY = "a_step_ahead or two_devices or in_16_bits or gemma2"


def run_with_triton(*arguments, **variables):
    env = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "triton")), **variables}
    run = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize(
    "chosen",
    [f"not ({COSTLY})", pytest.param(COSTLY, marks=pytest.mark.slow)],
    ids=["most", "costly"],
)
def test_the_gpu_tests_pass_in_tritons_interpreter(chosen):
    printed = run_with_triton(
        "pytest", "-q", "--confcutdir=tests/gpu", "tests/gpu", "-k", chosen, TRITON_INTERPRET="1"
    )
    assert " passed" in printed


def test_the_engine_loads_without_the_servers_libraries(tmp_path):
    folder = save_random_model("tiny", tmp_path)
    absent = "PIL fastapi llguidance numba pydantic xoscar".split()
    program = f"""
import pathlib, sys
sys.modules.update(dict.fromkeys({absent}))
import benchmarks.gpu
with benchmarks.gpu.xinf(pathlib.Path({str(folder)!r}), "cpu", "packed") as run:
    print(run([([1, 2], 3)]))
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "xinf: packed runner, portable kernels\n3\n", run.stderr


def test_every_kernel_compiles_for_ampere_and_hopper_within_their_shared_memory(tmp_path):
    printed = run_with_triton("tests.gpu.compile_kernels", TRITON_CACHE_DIR=str(tmp_path))
    compiled = [line.split() for line in printed.splitlines()]
    kernels = "_attend _combine _store _add_and_norm _rotate _silu_gate".split()
    assert {(a, name) for a, name, _ in compiled} == {(a, k) for a in ("80", "90") for k in kernels}
    assert (
        max(int(shared) for *_, shared in compiled) <= 99 * 2**10
    )  # the least of any since Ampere


@pytest.mark.parametrize(
    ("free", "peak", "expected"),
    [
        (80, 17, 22.25),  # all that its share has left, which is more than was planned
        (80, 21, 20),  # the plan was short, and nobody else needs the difference
        (30, 21, 8.75),  # a neighbour has taken it
    ],
)
def test_the_pool_is_what_measuring_leaves_of_the_replicas_share(free, peak, expected):
    grant = Grant("cuda", kv_bytes=20 * GIB, gpu_count=1, memory_share=0.5)
    assert measured_budget(grant, 80 * GIB, free * GIB, peak * GIB) == expected * GIB
