"""Routines: kernels that are called by their address, such as the product for one weight format.

So each is compiled only if a model uses it, and only once for all the kernels that call it.
"""

from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import Context
from numba.extending import intrinsic

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import cached
from cluster.kernels.cpu.base.tile import INT64

# A matrix, as passed to a kernel. The first eight fields are addresses, or 0 for none.
# With `prepare`, `routine` takes the rows that this makes of floats, each within `row_bytes`.
# Matrices with the same `prepare` and `depth` can share them.
_FIELDS = (
    "routine prepare weights bias gains scales zeros passes panels depth group scale_kind row_bytes"
)
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS.split()])


def compile_routine(function: Callable[..., int], name: str, record: np.dtype = MATRIX) -> CFunc:
    """Return a cfunc of a record and seven numbers. Its `address` is valid while it is alive.

    A matrix's numbers are the rows, the first and the last panel to fill, then the address and row
    stride of x and of out. Its `prepare` takes columns of x for panels, cut at multiples of 256.
    A routine returns 1. Numba returns 0 instead if an allocation fails.
    """
    function.__qualname__ = name  # Otherwise all formats would share one cache file and symbol.
    signature = types.int64(numba.from_dtype(record), *[types.int64] * 7)
    with global_compiler_lock, cached():
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)


def record_reader(dtype: np.dtype) -> Callable[[int], np.record]:
    """A Numba function from an address to the record that is there."""
    pointer = ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()
    signature = numba.from_dtype(dtype)(types.int64)
    return simd.operation(signature, lambda builder, address: builder.inttoptr(address, pointer))


matrix_at, MATRIX_BYTES = record_reader(MATRIX), MATRIX.itemsize


@intrinsic
def address_of(context: Context, record: types.Record) -> simd.Typed:
    return simd.emitted(types.int64(record), lambda builder, value: builder.ptrtoint(value, INT64))


@intrinsic
def call_routine(
    context: Context, address: types.Integer, record: types.Type, rest: types.BaseTuple
) -> simd.Typed:
    """`record` may be given by its address."""

    def emit(builder: IRBuilder, address: Value, record: Value, rest: Value) -> Value:
        values = [record, *cgutils.unpack_tuple(builder, rest)]
        function_type = ir.FunctionType(INT64, [value.type for value in values])
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)

    numbers = types.UniTuple(types.int64, len(rest))
    return simd.emitted(types.int64(types.int64, record, numbers), emit)


def emitter(emit: Callable[..., None]) -> Callable[[str, tuple], None]:
    """A Numba function of a constant name and a tuple, from `emit(name, builder, *numbers)`."""

    def typed(context: Context, name: types.Literal, numbers: types.BaseTuple) -> simd.Typed:
        def emit_all(builder: IRBuilder, _: Value, values: Value) -> None:
            emit(name.literal_value, builder, *cgutils.unpack_tuple(builder, values))

        return simd.emitted(types.void(name, types.UniTuple(types.int64, len(numbers))), emit_all)

    return intrinsic(prefer_literal=True)(typed)
