"""What codecs' Triton functions are made of. Only the GPU's kernels import this.

Floats are assembled with bit operations, because a GPU converts integers slowly, and FP8 not at all
before sm_89. Triton would do that one code at a time, which cannot keep up with memory. So the one
primitive, `move`, is also written in PTX, which handles two codes per register.
"""

from collections.abc import Callable
from types import FunctionType

import triton
import triton.language as tl

_IN_PTX = tl.constexpr(not triton.knobs.runtime.interpret)


def jitted(function: Callable[..., tl.tensor]) -> triton.JITFunction:
    """A codec's file names these only for type checkers, so that it needs no Triton."""
    names = function.__globals__ | {"tl": tl, "move": move, "as_floats": as_floats}
    names["plane_codes"] = plane_codes
    return triton.jit(FunctionType(function.__code__, names))


@triton.constexpr_function
def _move_ptx(shift: int, mask: int, factor: int) -> str:
    join = "xor.b32 $0, t, $2;" if factor == 1 else f"mad.lo.u32 $0, t, {factor}, $2;"
    return f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; and.b32 t, t, {mask * 0x10001}; {join} }}"


@triton.jit
def move(bits, SHIFT: tl.constexpr, MASK: tl.constexpr, FACTOR: tl.constexpr, onto):
    """`(bits >> SHIFT & MASK) * FACTOR + onto`. Past 16 bits it would corrupt the paired code.

    With a factor of 1, the addition is an XOR.
    """
    bits, onto = bits.to(tl.uint16), tl.full(bits.shape, 0, tl.uint16) + onto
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
def as_floats(bits, HALF: tl.constexpr, DTYPE: tl.constexpr):
    """The bits are those of a float16 if `HALF`, and else of a bfloat16."""
    if HALF:
        values = bits.to(tl.float16, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        values = bits.to(tl.bfloat16, bitcast=True)
    else:  # Not through bfloat16, whose subnormals the interpreter converts wrongly.
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def plane_codes(CODEC: tl.constexpr, lanes, k, mask):
    """The codes of a `Planes`."""
    packs, inside, codes = lanes + k // CODEC.span * CODEC.pack_bytes, k % CODEC.span, 0
    for index in tl.static_range(len(CODEC.planes)):
        codes = codes | _plane(CODEC.planes[index], packs, inside, mask)
    return codes


@triton.jit
def _plane(PLANE: tl.constexpr, packs, k, mask):
    run, item = k // PLANE.weights * PLANE.run, k % PLANE.weights // PLANE.per
    byte = tl.load(packs + (PLANE.start + run + item % PLANE.run), mask, 0).to(tl.int32)
    return (byte >> item // PLANE.run * PLANE.bits & (1 << PLANE.bits) - 1) << PLANE.position
