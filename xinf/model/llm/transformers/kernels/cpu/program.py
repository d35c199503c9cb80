"""Runs a list of kernel calls on torch's threads, without coming back to Python in between.

An operation is a named tuple of operands, whose class has a `@kernel`. Each operation is cut into
as many parts as there are threads. Threads draw parts from one counter, and wait only for parts
that another thread is already working on, so a program finishes however many of them turn up.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, get_args, get_type_hints

import numba
import torch
from numba import types
from torch import Tensor

from xinf.model.llm.transformers.kernels.cpu.jit import (
    OPTIONS,
    Floats,
    Function,
    Ints,
    advance,
    call,
    compiling,
    fetch_and_increment,
    jit,
    load_acquire,
)

Operation = tuple[Any, ...]

_SPINS_BEFORE_YIELDING = 2000
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_kernels: dict[type, Callable[..., None]] = {}


class Matrix(NamedTuple):
    """Rows of float32, one for each token."""

    data: Floats
    stride: int


def matrix(tensor: Tensor) -> Matrix:
    """Point at a tensor whose rows are each contiguous."""
    if tensor.dtype != torch.float32 or not tensor[:1].is_contiguous():
        raise ValueError(f"expected contiguous rows of float32, not {tensor.dtype}")
    return Matrix(tensor, tensor.stride(0))


class Batch(NamedTuple):
    """What changes from one run of a program to the next. See `PackedBatch`."""

    rows: int
    parts: int
    num_spans: int = 0
    spans: Ints = None
    page_tables: Ints = None
    page_masks: Ints = None
    adapters: Ints = None  # for each span, as in `Sites.tables`


class _Run(NamedTuple):
    calls: Ints  # [operations, 3]: kernel, operands, how many operations must finish before it
    num_calls: int
    counters: Ints  # parts drawn, and on another cache line parts finished
    batch: Ints
    parts: int


def kernel(*operations: type) -> Callable[[Function], Function]:
    """Register `function(operands, batch, part)`, which gets pointers to its first two."""

    def register(function: Function) -> Function:
        _kernels.update(dict.fromkeys(operations, function))
        return function

    return register


@jit
def row_of(rows: Matrix, row: int) -> Any:
    return advance(rows.data, row * rows.stride)


@jit
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Where one part's share of `count` things starts and stops."""
    return count * part // parts, count * (part + 1) // parts


class Program:
    """Stages run in order. The operations within a stage must not depend on each other."""

    def __init__(self, *stages: Sequence[Operation]) -> None:
        self._stages = stages  # keeps alive the tensors that the operands point into
        self._operands: list[ctypes.Array[ctypes.c_int64]] = []
        calls: list[int] = []
        for stage in stages:
            num_earlier = len(self._operands)
            for operation in stage:
                self._operands.append(_encode(operation))
                address = _compile(type(operation)).address
                calls += address, ctypes.addressof(self._operands[-1]), num_earlier
        self._calls = (ctypes.c_int64 * len(calls))(*calls)

    def run(self, batch: Batch) -> None:
        counters, encoded = (ctypes.c_int64 * 32)(), _encode(batch)
        run = _encode(_Run(self._calls, len(self._operands), counters, encoded, batch.parts))
        _openmp_parallel()(_compile_worker().address, run, batch.parts, 0)


def compile_ahead(*operations: type) -> None:
    for operation in operations:
        _compile(operation)
    _compile_worker()


def _work(runs: Any) -> None:
    run = runs[0]
    finished = advance(run.counters, 16)
    ticket = fetch_and_increment(run.counters)
    while ticket < run.num_calls * run.parts:
        entry = advance(run.calls, 3 * (ticket // run.parts))
        spins = 0
        while load_acquire(finished) < entry[2] * run.parts:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:  # the thread we wait for may need this core
                _sched_yield()
        call(entry[0], entry[1], run.batch, ticket % run.parts)
        fetch_and_increment(finished)
        ticket = fetch_and_increment(run.counters)


@cache
def _openmp_parallel() -> Any:
    """Torch's own OpenMP entry point. A second thread pool would spin against the first."""
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@cache
def _compile_worker() -> Any:
    return numba.cfunc(types.void(types.CPointer(_layout(_Run))), cache=True, **OPTIONS)(_work)


@cache
def _compile(operation: type) -> Any:
    pointers = types.CPointer(_layout(operation)), types.CPointer(_layout(Batch))
    signature = types.void(*pointers, types.int64)
    # numba numbers the files of one function's signatures, and two processes could pick the same.
    shared = _kernels[operation]
    own = FunctionType(shared.__code__, shared.__globals__)
    own.__qualname__ = operation.__name__
    with compiling(operation.__name__):
        return numba.cfunc(signature, cache=True, **OPTIONS)(own)


@cache
def _fields(record: type) -> list[Any]:
    return list(get_type_hints(record, include_extras=True).values())


def _layout(annotation: Any) -> Any:
    """The numba type for an annotation. Every field takes 8 bytes, so there is no padding."""
    if get_args(annotation):
        return get_args(annotation)[1]
    if issubclass(annotation, tuple):
        return types.BaseTuple.from_types([_layout(f) for f in _fields(annotation)], annotation)
    return types.float64 if annotation is float else types.int64


def _encode(record: Operation) -> "ctypes.Array[ctypes.c_int64]":
    words = list(_words(record))
    return (ctypes.c_int64 * len(words))(*words)


def _words(record: Operation) -> Iterator[int]:
    for annotation, value in zip(_fields(type(record)), record, strict=True):
        if isinstance(value, Tensor):
            yield value.data_ptr()
        elif isinstance(value, tuple):
            yield from _words(value)
        elif isinstance(value, ctypes.Array):
            yield ctypes.addressof(value)
        elif annotation is float:
            yield from struct.unpack("q", struct.pack("d", value))
        else:
            yield int(value or 0)
