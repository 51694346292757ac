"""Convert quantized codes to floats inside a Triton kernel.

Floats are assembled with bit operations, because a GPU converts integers slowly, and FP8 not at all
before sm_89. Triton would do that one code at a time, which cannot keep up with memory. So the one
primitive, `_move`, is also written in PTX, which handles two codes per register.
"""

# Triton has no type stubs, and interprets a kernel's annotations itself.
# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"

import triton
import triton.language as tl

from cluster.kernels.gpu.interpreter import INTERPRETED

_IN_PTX = tl.constexpr(not INTERPRETED)


@triton.constexpr_function
def _move_ptx(shift: int, mask: int, factor: int) -> str:
    join = "xor.b32 $0, t, $2;" if factor == 1 else f"mad.lo.u32 $0, t, {factor}, $2;"
    return f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; and.b32 t, t, {mask * 0x10001}; {join} }}"


@triton.jit
def _move(bits, SHIFT: tl.constexpr, MASK: tl.constexpr, FACTOR: tl.constexpr, onto):
    """`(bits >> SHIFT & MASK) * FACTOR + onto`. Past 16 bits it would corrupt the paired code.

    With a factor of 1, the addition is an XOR.
    """
    if _IN_PTX:
        moved = tl.inline_asm_elementwise(
            _move_ptx(SHIFT, MASK, FACTOR), "=r,r,r", [bits, onto], tl.uint16, is_pure=True, pack=2
        )
    elif FACTOR == 1:
        moved = (bits >> SHIFT & MASK) ^ onto
    else:
        moved = (bits >> SHIFT & MASK) * FACTOR + onto
    return moved


@triton.jit
def widen(packed, SHIFT: tl.constexpr, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """The exact values of the codes in these bytes. A 4-bit code begins at bit `SHIFT`."""
    # bfloat16 has too few mantissa bits for int8, and e5m2 is the top byte of a float16.
    HALF: tl.constexpr = tl.float16 == DTYPE or (KIND == "int8" or KIND == "e5m2")
    MANTISSA: tl.constexpr = 10 if HALF else 7
    BIAS: tl.constexpr = 15 if HALF else 127
    # The bits of the float 2 ** MANTISSA, whose lowest mantissa bit is worth exactly 1.
    INTEGER_BASE: tl.constexpr = (BIAS + MANTISSA) << MANTISSA

    code, zero = packed.to(tl.uint16), tl.full(packed.shape, 0, tl.uint16)
    if KIND == "int8":
        bits = _move(code, 0, 0xFF, 1, zero + (INTEGER_BASE + 128))
    elif KIND == "int4":
        bits = _move(code, SHIFT, 0xF, 1, zero + INTEGER_BASE)
    elif KIND == "e5m2":
        bits = _move(code, 0, 0xFF, 1 << 8, zero)
    elif KIND == "e4m3":
        sign = _move(code, 0, 0x80, 1 << 8, zero)
        bits = _move(code, 0, 0x7F, 1 << (MANTISSA - 3), sign)
        # Adding 1 carries only for the NaN code. That carry fills the rest of the exponent.
        bits = _move(_move(code, 0, 0x7F, 2, zero + 2), 0, 0x100, 0x40 if HALF else 0x78, bits)
    else:
        sign = _move(code, SHIFT, 0x8, 1 << 12, zero)
        bits = _move(code, SHIFT, 0x7, 1 << (MANTISSA - 1), sign)

    if HALF:
        values = bits.to(tl.float16, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        values = bits.to(tl.bfloat16, bitcast=True)
    else:  # Not through bfloat16, whose subnormals the interpreter converts wrongly.
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    if KIND == "int8":
        values -= 2**MANTISSA + 128
    elif KIND == "int4":
        values -= 2**MANTISSA
    elif KIND != "e5m2":  # Correct for the code's smaller exponent bias, subnormals included.
        values *= 2.0 ** (BIAS - (7 if KIND == "e4m3" else 1))
    return values.to(DTYPE)
