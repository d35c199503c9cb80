"""Triton kernels, and CUDA graphs. With TRITON_INTERPRET=1 they run on a CPU, slowly."""
