"""How a product finds the code for its kind of weights: a matrix carries that code's address.

So a kind is compiled only if a model has it, and once for all the kernels that multiply.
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

# What a kernel knows of a matrix. The first five are addresses, or 0 for none.
_FIELDS = "routine weights bias scales zeros panels depth group scale_kind"
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS.split()])

# After the matrix: rows, the first and the last panel to fill, then the address and the step
# of x and of out. It gives 1, which Numba turns into 0 if an allocation fails.
_SIGNATURE = types.int64(numba.from_dtype(MATRIX), *[types.int64] * 7)


def compile_routine(function: Callable[..., int], name: str) -> Any:
    """Gives an object whose `address` is good for as long as it lives."""
    function.__qualname__ = name  # Or all kinds would share a cache file, and a symbol.
    with global_compiler_lock, cached():
        return numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(function)


@intrinsic
def call_routine(context: Any, address: Any, matrix: Any, rest: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        values = [args[1], *(builder.extract_value(args[2], i) for i in range(len(rest)))]
        form = ir.FunctionType(INT64, [args[1].type, *[INT64] * len(rest)])
        return builder.call(builder.inttoptr(args[0], form.as_pointer()), values)

    return types.int64(types.int64, matrix, types.UniTuple(types.int64, len(rest))), generate
