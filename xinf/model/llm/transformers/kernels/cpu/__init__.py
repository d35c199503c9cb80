"""Tuned CPU kernels, compiled by numba for the host's vector unit.

Each output is summed in an order that depends only on its own position, never on the rest of the
batch or on how a prompt was chunked. So these kernels give the same bits under any load.
"""
