"""Routines: kernels that are called by their address, such as the product for one weight format.

So each is compiled only if a model uses it, and only once for all the kernels that call it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from cluster.kernels.cpu.base.jit import cached
from cluster.kernels.cpu.base.tile import INT64

# A matrix, as passed to a kernel. The first seven fields are addresses, or 0 for none.
_FIELDS = "routine weights bias gains scales zeros passes panels depth group scale_kind"
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS.split()])


def compile_routine(function: Callable[..., int], name: str, record: np.dtype = MATRIX) -> Any:
    """Return a cfunc of a record and seven numbers. Its `address` is valid while it is alive.

    A matrix's numbers are the rows, the first and the last panel to fill, then the address and row
    stride of x and of out. A routine returns 1. Numba returns 0 instead if an allocation fails.
    """
    function.__qualname__ = name  # Otherwise all formats would share one cache file and symbol.
    signature = types.int64(numba.from_dtype(record), *[types.int64] * 7)
    with global_compiler_lock, cached():
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)


def record_reader(dtype: np.dtype) -> Any:
    """A Numba function from an address to the record that is there."""
    record_type = numba.from_dtype(dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(record_type))

    return intrinsic(lambda context, address: (record_type(types.int64), generate))


matrix_at, MATRIX_BYTES = record_reader(MATRIX), MATRIX.itemsize


@intrinsic
def address_of(context: Any, record: Any) -> Any:
    return types.int64(record), lambda context, builder, _, args: builder.ptrtoint(args[0], INT64)


@intrinsic
def call_routine(context: Any, address: Any, record: Any, rest: Any) -> Any:
    """`record` may be given by its address."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        values = [args[1], *(builder.extract_value(args[2], i) for i in range(len(rest)))]
        function_type = ir.FunctionType(INT64, [args[1].type, *[INT64] * len(rest)])
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.int64(types.int64, record, types.UniTuple(types.int64, len(rest))), generate
