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
    names |= {"plane_fields": plane_fields, "as_bytes": as_bytes}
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
def plane_fields(CODEC: tl.constexpr, PLANE: tl.constexpr, lanes, first, offsets, mask):
    """For the four weights at each `first + offsets`: the field that they share, or a word of four.

    `first` is a multiple of the offsets' range, so their places add up. Then most are constants.
    """
    start, shift = _place(CODEC, PLANE, first)
    offset, more = _place(CODEC, PLANE, offsets)
    place, MASK = lanes + offset + (start + PLANE.start), (1 << PLANE.bits) - 1
    if PLANE.per == 1:
        place, MASK = place.to(tl.pointer_type(tl.int32)), MASK * 0x01010101
    return tl.load(place, mask, 0).to(tl.int32) >> shift + more & MASK


@triton.jit
def _place(CODEC: tl.constexpr, PLANE: tl.constexpr, k):
    """A field's byte, after its plane's start, and its lowest bit."""
    k = tl.cast(k, tl.uint32)  # Signed division takes more instructions.
    item = k % PLANE.weights // PLANE.per
    run = k // CODEC.span * CODEC.pack_bytes + k % CODEC.span // PLANE.weights * PLANE.run
    return (run + item % PLANE.run).to(tl.int32), (item // PLANE.run * PLANE.bits).to(tl.int32)


@triton.jit
def as_bytes(words):
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))
