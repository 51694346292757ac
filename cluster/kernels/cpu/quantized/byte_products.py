"""Sums of four byte products in each 32-bit lane, by the best instruction that there is.

Every form is exact, so processors of all kinds give the same integers.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.simd import LANES, WORDS

BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_HAS = set(simd.FEATURES.split(","))

if "+avx512vnni" in _HAS or (LANES == 8 and "+avxvnni" in _HAS):
    FORM = "VNNI"
elif "+avx512bw" in _HAS or (LANES == 8 and "+avx2" in _HAS):
    FORM = "pairs of bytes"
else:
    FORM = "widened bytes"
# VNNI's first operand is unsigned, so int8 codes are given to it with this added.
INT8_OFFSET = 128 * (FORM == "VNNI")
COUNT = SHORTS if FORM == "pairs of bytes" else WORDS  # What a count's words are made of.
Operand = tuple[Value, Value | None]  # Unsigned codes, and any signs that they have lost.


def operand(builder: IRBuilder, codes: Value, is_signed: bool) -> Operand:
    """What `add_products` needs of a vector of codes. It serves for every row."""
    if is_signed and FORM == "VNNI":
        return builder.xor(codes, WORDS(-0x7F7F7F80)), None
    if is_signed and FORM == "pairs of bytes":  # Magnitudes, since greater sums would saturate.
        signed = builder.bitcast(codes, BYTES)
        is_negative = builder.icmp_signed("<", signed, ir.Constant(BYTES, None))
        return builder.select(is_negative, builder.neg(signed), signed), signed
    return codes, None


def looked_up(builder: IRBuilder, table: list[int], nibbles: Value) -> Value:
    """Replace each byte, which is below 16, with that entry of `table`."""
    nibbles = builder.bitcast(nibbles, BYTES)
    if FORM != "widened bytes":
        name = "llvm.x86.avx2.pshuf.b" if LANES == 8 else "llvm.x86.avx512.pshuf.b.512"
        found = simd.emit_call(
            builder, name, BYTES, ir.Constant(BYTES, table * (LANES // 4)), nibbles
        )
        return builder.bitcast(found, WORDS)
    found = ir.Constant(BYTES, None)
    for pair in enumerate(table):
        index, entry = (ir.Constant(BYTES, [number] * BYTES.count) for number in pair)
        found = builder.select(builder.icmp_unsigned("==", nibbles, index), entry, found)
    return builder.bitcast(found, WORDS)


def add_products(builder: IRBuilder, count: Value, weights: Operand, inputs: Value) -> Value:
    """`inputs` are signed, and none is -128. A count is good for `run_lines`, until `widened`."""
    codes, signs = weights
    if FORM == "VNNI":
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return simd.emit_call(builder, name, WORDS, count, codes, inputs)
    codes, inputs = builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES)
    if FORM == "widened bytes":
        return builder.add(count, _dot(builder, codes, inputs))
    if signs is not None and LANES == 8:
        inputs = simd.emit_call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, signs)
    elif signs is not None:
        is_negative = builder.icmp_signed("<", signs, ir.Constant(BYTES, None))
        inputs = builder.select(is_negative, builder.neg(inputs), inputs)
    total = builder.add(builder.bitcast(count, SHORTS), _pairs(builder, codes, inputs))
    return in_order(builder, builder.bitcast(total, WORDS))


def run_lines(magnitude: int) -> int:
    """How many lines, up to 32, one count can take of codes that are so far from their zero.

    A count may wrap on the way, if it begins from what takes the zero out again.
    """
    fit = 4 * ((2**15 - 1) // (2 * magnitude * 127)) if FORM == "pairs of bytes" else 32
    return min(32, 1 << fit.bit_length() - 1)


def multiplier(builder: IRBuilder, numbers: Value) -> Value:
    """What `widened` takes, from words that would fit in 16 bits."""
    return paired(builder, numbers, numbers) if FORM == "pairs of bytes" else numbers


def widened(builder: IRBuilder, count: Value, times: Value | None = None) -> Value:
    """A count as 32-bit integers, perhaps times a `multiplier`."""
    if FORM == "pairs of bytes":
        return short_products(builder, count, WORDS(0x10001) if times is None else times)
    return count if times is None else builder.mul(count, times)


def paired(builder: IRBuilder, low: Value, high: Value) -> Value:
    return builder.or_(builder.and_(low, WORDS(0xFFFF)), builder.shl(high, WORDS(16)))


def short_products(builder: IRBuilder, a: Value, b: Value) -> Value:
    """The sum of the two products of each word's signed halves."""
    a, b = builder.bitcast(a, SHORTS), builder.bitcast(b, SHORTS)
    if FORM == "widened bytes":
        return _dot(builder, a, b)
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return simd.emit_call(builder, name, WORDS, a, b)


def add_short_products(builder: IRBuilder, total: Value, a: Value, b: Value) -> Value:
    if FORM == "VNNI":
        return simd.emit_call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, total, a, b)
    return builder.add(total, short_products(builder, a, b))


def _dot(builder: IRBuilder, a: Value, b: Value) -> Value:
    wide, total = ir.VectorType(ir.IntType(32), a.type.count), WORDS(0)
    products, step = builder.mul(builder.sext(a, wide), builder.sext(b, wide)), wide.count // LANES
    for first in range(step):
        lanes = ir.Constant(WORDS, list(range(first, wide.count, step)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total


def in_order(builder: IRBuilder, total: Value) -> Value:
    """Otherwise LLVM regroups the additions, and spills the products that wait for theirs."""
    if FORM == "widened bytes":
        return total
    signature = ir.FunctionType(total.type, [total.type])
    return builder.asm(signature, "", "=v,0", [total], side_effect=True)


def _pairs(builder: IRBuilder, codes: Value, inputs: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return simd.emit_call(builder, name, SHORTS, codes, inputs)
