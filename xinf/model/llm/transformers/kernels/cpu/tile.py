"""The innermost loop of every matrix product here: a few rows times a panel, in registers.

A panel is `PANEL` columns wide, two vectors, and is widened to float32 as it is read. The type of
its pointer says how it is stored:

    float32   as it is
    uint16    float16
    uint32    bfloat16, column i in the low half of word i and column i + LANES in the high half
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

from xinf.model.llm.transformers.kernels.cpu.jit import intrinsic, jit

_HAS_AVX512 = "+avx512f" in (config.CPU_FEATURES or codegen.get_host_cpu_features())
LANES = 16 if _HAS_AVX512 else 8
PANEL = 2 * LANES
TILE_ROWS = 12 if _HAS_AVX512 else 6  # two sums for each row must fit in the registers

_CACHE_LINE = 64
_INT, _WORD, _BYTES = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()
_VECTOR, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)


@jit
def multiply_tile(
    a: Any,  # [rows, depth], float32
    a_stride: int,
    panel: Any,  # [depth, PANEL]
    panel_stride: int,
    out: Any,  # [rows, PANEL], float32
    out_stride: int,
    rows: int,  # at most TILE_ROWS
    depth: int,
    add: bool,  # to what `out` holds, instead of replacing it
    upcoming: Any,  # memory to prefetch meanwhile,
    upcoming_stride: int,  # moving on by so many bytes for each row of the panel
) -> None:
    _tile(
        a, a_stride, panel, panel_stride, out, out_stride,
        rows, depth, add, upcoming, upcoming_stride,
    )  # fmt: skip


@intrinsic
def _tile(
    _: Any, a: Any, a_stride: Any, panel: Any, panel_stride: Any, out: Any, out_stride: Any,
    rows: Any, depth: Any, add: Any, upcoming: Any, upcoming_stride: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # Registers cannot be indexed, so each number of rows gets a loop of its own.
        done = builder.append_basic_block()
        switch = builder.switch(args[6], done)
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(_INT(count), block)
            builder.position_at_end(block)
            _emit_loop(builder, panel.dtype, count, args)
            builder.branch(done)
        builder.position_at_end(done)

    n = types.int64
    return types.void(a, n, panel, n, out, n, n, n, types.boolean, upcoming, n), emit


def _emit_loop(builder: Any, storage: Any, rows: int, args: Any) -> None:
    a, a_stride, panel, panel_stride, out, out_stride, _, depth, add, upcoming, pace = args
    fma = _declare(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, [_VECTOR] * 3)
    prefetch = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), [_BYTES, _WORD, _WORD, _WORD])
    panel_row_bytes = PANEL * (4 if storage == types.float32 else 2)
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(0)) for _ in "lr"] for _ in range(rows)]
    a_rows = [builder.gep(a, [builder.mul(a_stride, _INT(row))]) for row in range(rows)]

    with cgutils.for_range(builder, depth) as loop:
        ahead = builder.gep(builder.bitcast(upcoming, _BYTES), [builder.mul(loop.index, pace)])
        for offset in range(0, panel_row_bytes, _CACHE_LINE):
            read, into_l2, data = _WORD(0), _WORD(2), _WORD(1)
            builder.call(prefetch, [builder.gep(ahead, [_INT(offset)]), read, into_l2, data])
        panel_row = builder.gep(panel, [builder.mul(loop.index, panel_stride)])
        columns = _widen(builder, storage, panel_row)
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            scalar = builder.load(builder.gep(a_row, [loop.index]))
            first = builder.insert_element(_VECTOR(0), scalar, _WORD(0))
            spread = builder.shuffle_vector(first, first, _WORDS(0))
            for total, half in zip(row_sums, columns, strict=True):
                builder.store(builder.call(fma, [spread, half, builder.load(total)]), total)

    out_rows = [builder.gep(out, [builder.mul(out_stride, _INT(row))]) for row in range(rows)]
    targets = [half for out_row in out_rows for half in _halves(builder, out_row, _VECTOR)]
    results = list(zip(targets, (total for pair in sums for total in pair), strict=True))
    with builder.if_then(add):
        for target, total in results:
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
    for target, total in results:
        builder.store(builder.load(total), target, align=4)


def _widen(builder: Any, storage: Any, row: Any) -> list[Any]:
    if storage == types.float32:
        return [builder.load(half, align=4) for half in _halves(builder, row, _VECTOR)]
    if storage == types.uint16:
        halves = _halves(builder, row, ir.VectorType(ir.HalfType(), LANES))
        return [builder.fpext(builder.load(half, align=2), _VECTOR) for half in halves]
    pairs = builder.load(builder.bitcast(row, _WORDS.as_pointer()), align=4)
    halves = [builder.shl(pairs, _WORDS(16)), builder.and_(pairs, _WORDS(-(1 << 16)))]
    return [builder.bitcast(half, _VECTOR) for half in halves]


def _halves(builder: Any, pointer: Any, vector: Any) -> list[Any]:
    first = builder.bitcast(pointer, vector.as_pointer())
    return [first, builder.gep(first, [_INT(1)])]


def _declare(builder: Any, name: str, result: Any, parameters: list[Any]) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
