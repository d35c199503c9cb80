"""`python -m` this with a folder and a dtype: compiles the kernels into that folder's cache."""

import sys
from pathlib import Path

import torch

from xinf.model.llm.transformers.kernels.cpu import attention, jit, linear, program, rowwise

if __name__ == "__main__":
    folder, dtype = sys.argv[1:]
    jit.keep_compiled_code_in(Path(folder))
    # The slowest first. The model's process compiles whatever it finds missing.
    operations = *attention.OPERATIONS, *linear.operations_for(getattr(torch, dtype))
    program.compile_ahead(*operations, rowwise.RmsNorm, rowwise.Rotate, rowwise.SiluGate)
