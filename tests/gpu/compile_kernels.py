"""Compiles each Triton kernel for GPUs that need not be here, as the engine would launch it.

Prints a line for each: the architecture, the kernel, and its bytes of shared memory.
"""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from xinf.engine.step import Chunk
from xinf.model.llm.transformers.kernels.cuda import rowwise
from xinf.model.llm.transformers.kernels.cuda.kernels import TritonKernels
from xinf.model.llm.transformers.kernels.paging import PackedBatch, Scoring


def compile_for(architecture):
    """From now on a launch only compiles."""
    target = GPUTarget("cuda", architecture, 32)
    stand_in = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    driver.set_active(stand_in)

    def only_compile(kernel, grid):
        def launch(*args, **kwargs):
            compiled = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            assert compiled.asm["cubin"]
            print(architecture, compiled.name, compiled.metadata.shared)

        return launch

    JITFunction.__getitem__ = only_compile


def launch_all(dtype, width, has_extras):
    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype)

    kernels, norm = TritonKernels(), SimpleNamespace(weight=zeros(width), variance_epsilon=1e-6)
    pages = kernels.allocate(2, zeros(1, 2, width), zeros(1, 2, width))
    for rows in (1, 20):
        hidden = ((0, 3),) if has_extras else ()
        batch = PackedBatch(
            [Chunk(0, (0,) * rows, 5, (0,), True, hidden=hidden)], torch.device("cpu")
        )
        extras = (9, 30.0, zeros(8), torch.zeros(rows, dtype=torch.int64)) if has_extras else ()
        kernels.attend(zeros(rows, 8, width), pages, batch, Scoring(0.1, *extras))
    kernels.store(pages, zeros(20, 2, width), zeros(20, 2, width), batch)
    rowwise.add_and_norm(zeros(2, width), zeros(2, width) if has_extras else None, norm)
    rowwise.rotate(
        zeros(2, 8, width), zeros(2, width), zeros(2, width), norm if has_extras else None
    )
    rowwise.silu_gate(zeros(2, width), zeros(2, width))


if __name__ == "__main__":
    for each in (80, 90):
        compile_for(each)
        launch_all(torch.bfloat16, 128, has_extras=False)
        launch_all(torch.float16, 256, has_extras=True)
