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


def add_products(builder: IRBuilder, total: Value, weights: Operand, inputs: Value) -> Value:
    """`inputs` are signed, and none is -128."""
    codes, signs = weights
    if FORM == "VNNI":
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return simd.emit_call(builder, name, WORDS, total, codes, inputs)
    codes, inputs = builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES)
    if FORM == "widened bytes":
        wide = ir.VectorType(ir.IntType(32), BYTES.count)
        products = builder.mul(builder.sext(codes, wide), builder.sext(inputs, wide))
        for first in range(4):
            lanes = ir.Constant(WORDS, list(range(first, BYTES.count, 4)))
            total = builder.add(total, builder.shuffle_vector(products, products, lanes))
        return total
    if signs is not None and LANES == 8:
        inputs = simd.emit_call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, signs)
    elif signs is not None:
        is_negative = builder.icmp_signed("<", signs, ir.Constant(BYTES, None))
        inputs = builder.select(is_negative, builder.neg(inputs), inputs)
    return _in_order(builder, builder.add(total, widened(builder, _pairs(builder, codes, inputs))))


def short_steps(largest_code: int) -> int:
    """How many times `add_pairs` can add to one total. 0 where `add_products` is no slower."""
    return (2**15 - 1) // (2 * largest_code * 127) if FORM == "pairs of bytes" else 0


def add_pairs(builder: IRBuilder, total: Value, codes: Operand, inputs: Value) -> Value:
    """Half the instructions of `add_products`, for small unsigned codes. Sums stay in 16 bits."""
    pairs = _pairs(builder, builder.bitcast(codes[0], BYTES), builder.bitcast(inputs, BYTES))
    return _in_order(builder, builder.add(total, pairs))


def widened(builder: IRBuilder, pairs: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return simd.emit_call(builder, name, WORDS, pairs, ir.Constant(SHORTS, [1] * SHORTS.count))


def _in_order(builder: IRBuilder, total: Value) -> Value:
    """Otherwise LLVM regroups the additions, and spills the products that wait for theirs."""
    signature = ir.FunctionType(total.type, [total.type])
    return builder.asm(signature, "", "=v,0", [total], side_effect=True)


def _pairs(builder: IRBuilder, codes: Value, inputs: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return simd.emit_call(builder, name, SHORTS, codes, inputs)
