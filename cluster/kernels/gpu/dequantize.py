"""Codes to floats, inside a kernel.

Values are put together from bits, because a GPU converts integers slowly, and FP8 not at all
before sm_89. Triton would do that one code at a time, which is slower than memory. So the one
step that it takes is also written in PTX, for two codes to a register.
"""

# Triton has no types, and reads a kernel's annotations as its own.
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
    """`(bits >> SHIFT & MASK) * FACTOR + onto`, which must fit in 16 bits or it spoils its pair.

    With a factor of 1, the sum is an exclusive or.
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
    # bfloat16 has too few bits for int8, and e5m2 is the top of a float16.
    HALF: tl.constexpr = tl.float16 == DTYPE or (KIND == "int8" or KIND == "e5m2")
    MANTISSA: tl.constexpr = 10 if HALF else 7
    BIAS: tl.constexpr = 15 if HALF else 127
    # From 2 ** MANTISSA, the lowest bits of a float count in ones.
    COUNTING: tl.constexpr = (BIAS + MANTISSA) << MANTISSA

    code, none = packed.to(tl.uint16), tl.full(packed.shape, 0, tl.uint16)
    if KIND == "int8":
        bits = _move(code, 0, 0xFF, 1, none + (COUNTING + 128))
    elif KIND == "int4":
        bits = _move(code, SHIFT, 0xF, 1, none + COUNTING)
    elif KIND == "e5m2":
        bits = _move(code, 0, 0xFF, 1 << 8, none)
    elif KIND == "e4m3":
        sign = _move(code, 0, 0x80, 1 << 8, none)
        bits = _move(code, 0, 0x7F, 1 << (MANTISSA - 3), sign)
        # Only NaN carries when it is counted up. That carry fills the rest of the exponent.
        bits = _move(_move(code, 0, 0x7F, 2, none + 2), 0, 0x100, 0x40 if HALF else 0x78, bits)
    else:
        sign = _move(code, SHIFT, 0x8, 1 << 12, none)
        bits = _move(code, SHIFT, 0x7, 1 << (MANTISSA - 1), sign)

    if HALF:
        values = bits.to(tl.float16, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        values = bits.to(tl.bfloat16, bitcast=True)
    else:  # Not by way of bfloat16, whose subnormals the interpreter converts wrongly.
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    if KIND == "int8":
        values -= 2**MANTISSA + 128
    elif KIND == "int4":
        values -= 2**MANTISSA
    elif KIND != "e5m2":  # Makes up for the code's smaller bias, for subnormal codes too.
        values *= 2.0 ** (BIAS - (7 if KIND == "e4m3" else 1))
    return values.to(DTYPE)
