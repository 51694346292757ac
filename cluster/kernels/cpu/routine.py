"""Dispatch by weight format: each matrix record holds the address of its matmul routine.

So a format is compiled only if a model uses it, and only once for all the kernels that multiply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from cluster.kernels.cpu.jit import cached
from cluster.kernels.cpu.tile import INT64

# A matrix, as passed to a kernel. The first six fields are addresses, or 0 for none.
_FIELDS = "routine weights bias gains scales zeros panels depth group scale_kind"
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS.split()])

# Arguments after the matrix: rows, the first and the last panel to fill, then the address and row
# stride of x and of out. A routine returns 1. Numba returns 0 instead if an allocation fails.
_SIGNATURE = types.int64(numba.from_dtype(MATRIX), *[types.int64] * 7)


def compile_routine(function: Callable[..., int], name: str) -> Any:
    """Return a cfunc. Its `address` is valid only while the object is alive."""
    function.__qualname__ = name  # Otherwise all formats would share one cache file and symbol.
    with global_compiler_lock, cached():
        return numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(function)


@intrinsic
def call_routine(context: Any, address: Any, matrix: Any, rest: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        values = [args[1], *(builder.extract_value(args[2], i) for i in range(len(rest)))]
        function_type = ir.FunctionType(INT64, [args[1].type, *[INT64] * len(rest)])
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.int64(types.int64, matrix, types.UniTuple(types.int64, len(rest))), generate
