"""How kernels are compiled, and the few machine operations that numba has no name for."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, config, extending

Function = TypeVar("Function", bound=Callable[..., Any])

# Raw pointers, indexed without checks. A tensor passed for one becomes its address, None null.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]

f32: Any = numba.float32
i32: Any = numba.int32

# Sums may be reordered into vector lanes. Infinities and NaNs still propagate.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user has named another. numba keeps rereading the environment."""
    os.environ.setdefault("NUMBA_CACHE_DIR", str(folder))
    config.reload_config()


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """Wait for another process that is compiling the same, and so find it in the cache."""
    with ExitStack() as held:
        with suppress(OSError):
            if folder := os.environ.get("NUMBA_CACHE_DIR"):
                Path(folder).mkdir(parents=True, exist_ok=True)
                lock = held.enter_context(Path(folder, f"{name}.lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def jit(function: Function) -> Function:
    """Let kernels call a helper. Unlike `njit`, this compiles no copy for each constant."""
    extending.register_jitable(**OPTIONS)(function)
    return function


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function from argument types to a signature and an emitter of LLVM code."""
    return cast(Callable[..., Any], extending.intrinsic(define))


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit


def _pointer_to(element: Any) -> Callable[..., Any]:
    def define(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return intrinsic(define)


floats_at, ints_at = _pointer_to(types.float32), _pointer_to(types.int64)


@intrinsic
def shorts_at(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int16)(pointer), emit


@intrinsic
def is_null(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.is_null(builder, args[0])

    return types.boolean(pointer), emit


@intrinsic
def fetch_and_increment(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(pointer), emit


@intrinsic
def load_acquire(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(pointer), emit


@intrinsic
def call(_: Any, address: Any, operands: Any, batch: Any, part: Any) -> Any:
    """Call the kernel at `address` with the operands at another address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kernel = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], kernel.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, batch, types.int64), emit


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Any:
    """The maximum, in the form that LLVM turns into a vector reduction."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single = ir.FloatType()
        maxnum = ir.FunctionType(single, [single, single])
        function = cgutils.get_or_insert_function(builder.module, maxnum, "llvm.maxnum.f32")
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return f32(f32, f32), emit


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """e**x to float32's precision, without a library call, so that loops over it vectorize.

    It is 0 below -60, which keeps slow subnormal numbers out of what follows.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single, word = ir.FloatType(), ir.IntType(32)
        in_order = ("contract",)  # numba lets LLVM reorder any operation that has no flags

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=in_order), c, flags=in_order)

        x = builder.select(builder.fcmp_ordered(">", args[0], single(88)), single(88), args[0])
        # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n and leaves it in the low bits.
        shifted = multiply_add(x, single(1.4426950408889634), single(12582912))
        n = builder.fsub(shifted, single(12582912), flags=in_order)
        r = multiply_add(n, single(2.12194440e-4), multiply_add(n, single(-0.693359375), x))
        series = single(1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = multiply_add(series, r, single(1 / factorial))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, word), word(127)), word(23))
        result = builder.fmul(series, builder.bitcast(exponent, single))
        return builder.select(builder.fcmp_ordered("<", x, single(-60)), single(0), result)

    return f32(f32), emit
