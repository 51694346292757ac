"""Products of bfloat16 pairs, for the processors that have them. Sums stay in float32."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import FLOATS, LANES, WORDS
from cluster.kernels.cpu.base.tile import INT32, PANEL, Tile, pointer
from cluster.kernels.cpu.dense.float_tile import HAS_PAIRS

PAIRED = 8  # A kind of rows is their bytes for each value, plus this if they are multiplied so.
_HALVES = ir.VectorType(ir.IntType(16), PANEL)
_VECTOR = simd.VectorType()


class PairTile(Tile):
    def multiply_add(self, value: Value, weights: Value, total: Value) -> Value:
        pairs = (self.builder.bitcast(one, WORDS) for one in (weights, value))
        return simd.emit_call(
            self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs
        )


def _emit_packed(builder: IRBuilder, first: Value, second: Value) -> Value:
    """Two vectors in bfloat16, as a word for each two neighbours."""
    if not HAS_PAIRS:  # It is never reached, and could not be compiled.
        return first
    rounded = simd.emit_call(
        builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first
    )
    return builder.bitcast(rounded, FLOATS)


packed = simd.operation(_VECTOR(_VECTOR, _VECTOR), _emit_packed)


def emit_load(builder: IRBuilder, itemsize: int, at: Value) -> Value:
    """`PANEL` values in float32 or bfloat16, as a word for each two neighbours."""
    if itemsize == 2:
        return builder.load(pointer(builder, at, WORDS), align=1)
    halves = (builder.load(pointer(builder, at, FLOATS, 4 * i), align=4) for i in (0, LANES))
    return builder.bitcast(_emit_packed(builder, *halves), WORDS)


def emit_zipped(builder: IRBuilder, lines: list[Value]) -> list[Value]:
    """From `emit_load` of two rows to a pair for each column."""
    first, second = (builder.bitcast(line, _HALVES) for line in lines)
    orders = ([half + i // 2 + i % 2 * PANEL for i in range(PANEL)] for half in (0, LANES))
    masks = (ir.Constant(ir.VectorType(INT32, PANEL), order) for order in orders)
    return [builder.shuffle_vector(first, second, mask) for mask in masks]
