"""The innermost loop of every matrix product here: a few rows times a panel, in registers.

A panel is `PANEL` columns wide, two vectors, and is widened to float32 as it is read. The type of
its pointer says how it is stored:

    float32   as it is
    uint16    float16
    uint32    bfloat16, column i in the low half of word i and column i + LANES in the high half
    int16     int8, two depths of a column side by side

With int8 the rows are int16, so that one instruction multiplies two depths, and the sums are exact.
A step of `depth` is then such a pair, and the word before a row's values is its scale.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config

from xinf.model.llm.transformers.kernels.cpu.jit import intrinsic, jit

_FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()
_HAS_AVX512 = "+avx512bw" in _FEATURES
LANES = 16 if _HAS_AVX512 else 8
PANEL = 2 * LANES
TILE_ROWS = 12 if _HAS_AVX512 else 6  # two sums for each row must fit in the registers

_CACHE_LINE = 64
_INT, _WORD, _BYTES = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()
_VECTOR, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), PANEL)
# LLVM joins this with the addition where the CPU has VNNI.
_PAIRWISE = (
    "llvm.x86.avx512.pmaddw.d.512"
    if _HAS_AVX512
    else "llvm.x86.avx2.pmadd.wd" * ("+avx2" in _FEATURES)
)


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
    scales: Any,  # for int8: [PANEL], float32
) -> None:
    _tile(
        a, a_stride, panel, panel_stride, out, out_stride,
        rows, depth, add, upcoming, upcoming_stride, scales,
    )  # fmt: skip


@intrinsic
def _tile(
    _: Any, a: Any, a_stride: Any, panel: Any, panel_stride: Any, out: Any, out_stride: Any,
    rows: Any, depth: Any, add: Any, upcoming: Any, upcoming_stride: Any, scales: Any,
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
    return types.void(a, n, panel, n, out, n, n, n, types.boolean, upcoming, n, scales), emit


def _emit_loop(builder: Any, storage: Any, rows: int, args: Any) -> None:
    a, a_stride, panel, panel_stride, out, out_stride, _, depth, add, upcoming, pace, scales = args
    prefetch = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), [_BYTES, _WORD, _WORD, _WORD])
    panel_row_bytes = PANEL * (4 if storage == types.float32 else 2)
    is_integer = storage == types.int16
    vector, multiply_add = (_WORDS, _add_pairs) if is_integer else (_VECTOR, _add_products)
    sums = [[cgutils.alloca_once_value(builder, vector(0)) for _ in "lr"] for _ in range(rows)]
    a_rows = [builder.gep(a, [builder.mul(a_stride, _INT(row))]) for row in range(rows)]

    with cgutils.for_range(builder, depth) as loop:
        ahead = builder.gep(builder.bitcast(upcoming, _BYTES), [builder.mul(loop.index, pace)])
        for offset in range(0, panel_row_bytes, _CACHE_LINE):
            read, into_l2, data = _WORD(0), _WORD(2), _WORD(1)
            builder.call(prefetch, [builder.gep(ahead, [_INT(offset)]), read, into_l2, data])
        panel_row = builder.gep(panel, [builder.mul(loop.index, panel_stride)])
        columns = _widen(builder, storage, panel_row)
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            spread = _spread(builder, builder.gep(a_row, [loop.index]), vector)
            for total, half in zip(row_sums, columns, strict=True):
                builder.store(multiply_add(builder, spread, half, builder.load(total)), total)
        body = builder.block
    _forbid_unrolling(body.terminator)

    results: list[tuple[Any, Any]] = []
    for row, (a_row, row_sums) in enumerate(zip(a_rows, sums, strict=True)):
        targets = _halves(builder, builder.gep(out, [builder.mul(out_stride, _INT(row))]), _VECTOR)
        totals = [builder.load(total) for total in row_sums]
        results += zip(
            targets, _scaled(builder, totals, a_row, scales) if is_integer else totals, strict=True
        )
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for target, total in results:
                builder.store(builder.fadd(total, builder.load(target, align=4)), target, align=4)
        with replacing:
            for target, total in results:
                builder.store(total, target, align=4)


def _forbid_unrolling(back_edge: Any) -> None:
    """LLVM starts an unrolled loop's loads so early that the sums no longer fit the registers."""
    module = back_edge.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = loop, hint  # LLVM knows a loop's metadata by its reference to itself
    back_edge.set_metadata("llvm.loop", loop)


def _spread(builder: Any, pointer: Any, vector: Any) -> Any:
    scalar = builder.load(builder.bitcast(pointer, vector.element.as_pointer()))
    first = builder.insert_element(vector(0), scalar, _WORD(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def _add_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    fma = _declare(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, [_VECTOR] * 3)
    return builder.call(fma, [left, right, total])


def _add_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Multiply int16s, and add each two neighbours into a word."""
    pairs = builder.bitcast(left, _SHORTS), right
    if _PAIRWISE:
        return builder.add(
            total, builder.call(_declare(builder, _PAIRWISE, _WORDS, [_SHORTS] * 2), pairs)
        )
    products = builder.mul(*(builder.sext(x, ir.VectorType(_WORD, PANEL)) for x in pairs))
    even, odd = (
        builder.shuffle_vector(products, products, _WORDS([*range(at, PANEL, 2)])) for at in (0, 1)
    )
    return builder.add(total, builder.add(even, odd))


def _scaled(builder: Any, totals: list[Any], a_row: Any, scales: Any) -> list[Any]:
    own = _spread(builder, builder.gep(a_row, [_INT(-1)]), _VECTOR)
    factors = (builder.load(half, align=4) for half in _halves(builder, scales, _VECTOR))
    in_order = ("nsz",)  # numba lets LLVM reorder any operation that has no flags
    return [
        builder.fmul(
            builder.fmul(builder.sitofp(total, _VECTOR), own, flags=in_order),
            factor,
            flags=in_order,
        )
        for total, factor in zip(totals, factors, strict=True)
    ]


def _widen(builder: Any, storage: Any, row: Any) -> list[Any]:
    if storage == types.float32:
        return [builder.load(half, align=4) for half in _halves(builder, row, _VECTOR)]
    if storage == types.uint16:
        halves = _halves(builder, row, ir.VectorType(ir.HalfType(), LANES))
        return [builder.fpext(builder.load(half, align=2), _VECTOR) for half in halves]
    if storage == types.int16:
        halves = _halves(builder, row, ir.VectorType(ir.IntType(8), PANEL))
        return [builder.sext(builder.load(half, align=2), _SHORTS) for half in halves]
    pairs = builder.load(builder.bitcast(row, _WORDS.as_pointer()), align=4)
    halves = [builder.shl(pairs, _WORDS(16)), builder.and_(pairs, _WORDS(-(1 << 16)))]
    return [builder.bitcast(half, _VECTOR) for half in halves]


def _halves(builder: Any, pointer: Any, vector: Any) -> list[Any]:
    first = builder.bitcast(pointer, vector.as_pointer())
    return [first, builder.gep(first, [_INT(1)])]


def _declare(builder: Any, name: str, result: Any, parameters: list[Any]) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
