"""A float32 vector type for Numba, as wide as this processor's registers.

With explicit vectors, neither speed nor summation order depends on LLVM's auto-vectoriser.
"""

import math
import operator
import platform
from collections.abc import Callable

import numba
import numpy as np
from llvmlite import binding, ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in FEATURES else 8
WIDENS_FLOAT16 = "+f16c" in FEATURES or "+neon" in FEATURES or platform.machine() == "arm64"
_NAMES = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+avx": "AVX", "+sse2": "SSE2", "+neon": "NEON"}
NAME = next((name for flag, name in _NAMES.items() if flag in FEATURES.split(",")), "no vectors")

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
Emit = Callable[..., Value | None]
Typed = tuple[Signature, Emit]


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


_VECTOR = VectorType()
_POINTER = types.CPointer(types.float32)


def emit_call(builder: IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_multiply_add(builder: IRBuilder, a: Value, b: Value, c: Value) -> Value:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def emit_splat(builder: IRBuilder, scalar: Value) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(0))


def emitted(signature: Signature, emit: Emit) -> Typed:
    """What an intrinsic returns, from `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def operation(signature: Signature, emit: Emit) -> Callable:
    """Make a Numba function of a fixed signature from `emit(builder, *arguments)`."""
    typed = emitted(signature, emit)
    by_arity: dict[int, Callable[..., Typed]] = {
        0: lambda context: typed,
        1: lambda context, a: typed,
        2: lambda context, a, b: typed,
        3: lambda context, a, b, c: typed,
    }
    return intrinsic(by_arity[len(signature.args)])


def _at(builder: IRBuilder, pointer: Value, index: Value) -> Value:
    return builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer())


def _emit_store(builder: IRBuilder, pointer: Value, index: Value, vector: Value) -> None:
    builder.store(vector, _at(builder, pointer, index), align=4)


def _emit_load_first(builder: IRBuilder, pointer: Value, index: Value, count: Value) -> Value:
    """Lanes from `count` on are zero, and their memory is not touched."""
    limit = emit_splat(builder, builder.trunc(count, WORDS.element))
    wanted = builder.icmp_signed("<", ir.Constant(WORDS, list(range(LANES))), limit)
    terms = _at(builder, pointer, index), WORDS.element(4), wanted, FLOATS(0.0)
    return emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *terms)


def _emit_maximum(builder: IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_fold(builder: IRBuilder, vector: Value, combine: Emit) -> Value:
    for step in (2**i for i in range(LANES.bit_length() - 1)):
        partners = ir.Constant(WORDS, [lane ^ step for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, ir.IntType(32)(0))


def _emit_exp(builder: IRBuilder, x: Value) -> Value:
    """e^x = 2^n e^r with a small r. Exactly 0 far below zero, capped above, NaN for NaN."""
    ceiling = FLOATS(88.0)
    x = builder.select(builder.fcmp_ordered(">", x, ceiling), ceiling, x)
    # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    rounder = FLOATS(1.5 * 2**23)
    shifted = emit_multiply_add(builder, x, FLOATS(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    ln2_high = 355 / 512  # Has so few bits that its product with n is exact.
    r = emit_multiply_add(builder, n, FLOATS(-ln2_high), x)
    r = emit_multiply_add(builder, n, FLOATS(ln2_high - math.log(2)), r)
    series = FLOATS(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_multiply_add(builder, series, r, FLOATS(1 / math.factorial(power)))
    exponent = builder.add(builder.bitcast(shifted, WORDS), WORDS(127))
    two_to_n = builder.bitcast(builder.shl(exponent, WORDS(23)), FLOATS)
    # The cutoff is well above the denormal numbers, which are slow to multiply.
    negligible = builder.fcmp_ordered("<", x, FLOATS(-60.0))
    return builder.select(negligible, FLOATS(0.0), builder.fmul(series, two_to_n))


floats_at = operation(
    _POINTER(types.int64), lambda b, address: b.inttoptr(address, ir.FloatType().as_pointer())
)
integers_at = operation(
    types.CPointer(types.int64)(types.int64),
    lambda b, address: b.inttoptr(address, ir.IntType(64).as_pointer()),
)
load = operation(_VECTOR(_POINTER, types.int64), lambda b, p, i: b.load(_at(b, p, i), align=4))
load_first = operation(_VECTOR(_POINTER, types.int64, types.int64), _emit_load_first)
store = operation(types.void(_POINTER, types.int64, _VECTOR), _emit_store)
splat = operation(_VECTOR(types.float32), emit_splat)
exp = operation(_VECTOR(_VECTOR), _emit_exp)
# If either operand is NaN, these two give the second.
maximum = operation(_VECTOR(_VECTOR, _VECTOR), _emit_maximum)
minimum = operation(
    _VECTOR(_VECTOR, _VECTOR), lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y)
)
lane_sum = operation(types.float32(_VECTOR), lambda b, v: _emit_fold(b, v, b.fadd))
lane_maximum = operation(
    types.float32(_VECTOR), lambda b, v: _emit_fold(b, v, lambda x, y: _emit_maximum(b, x, y))
)


@numba.njit(inline="always")
def floats_of(rows: np.ndarray, row: int, column: int) -> types.CPointer:
    """A pointer into a matrix, without a slice's reference counting and negative-index checks."""
    return floats_at(np.int64(rows.ctypes.data) + row * rows.strides[0] + 4 * column)


@numba.njit(inline="always")
def row_at(rows: np.ndarray, row: int) -> tuple[np.int64, int]:
    """A row's address, and the row stride in bytes."""
    return np.int64(rows.ctypes.data) + row * rows.strides[0], rows.strides[0]


@numba.njit(inline="always")
def rows_at(address: int, rows: int, columns: int) -> tuple[np.ndarray, int]:
    """The matrix of floats that is there, and the address after it."""
    return numba.carray(floats_at(address), (rows, columns)), address + 4 * rows * columns


@numba.njit(inline="always")
def aligned_bytes(count: int) -> tuple[np.ndarray, np.int64]:
    """An array to `keep`, and the address of that many bytes in it, which begin a cache line."""
    memory = np.empty(count + 64, np.uint8)
    return memory, np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % 64


@intrinsic
def keep(context: Context, array: types.Array) -> Typed:
    """Numba frees an array after its last use, even while its address is still in use."""
    return emitted(types.void(array), lambda builder, value: None)


def _define_operator(python_operator: Callable, instruction: str) -> None:
    apply = operation(_VECTOR(_VECTOR, _VECTOR), lambda b, x, y: getattr(b, instruction)(x, y))
    overload(python_operator)(
        lambda x, y: (lambda x, y: apply(x, y)) if x == y == _VECTOR else None
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
