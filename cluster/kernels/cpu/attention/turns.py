"""Lets threads claim tasks one by one, and add their results to a common one in a fixed order.

A task waits only for tasks that were claimed before it, so the earliest is always running.
"""

from llvmlite.ir import IRBuilder, Value
from numba import types

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper
from cluster.kernels.cpu.base.tile import INT32, INT64, pointer


def _emit_advance(builder: IRBuilder, address: Value) -> Value:
    return builder.atomic_rmw("add", pointer(builder, address, INT64), INT64(1), "release")


advance = simd.operation(types.int64(types.int64), _emit_advance)  # Returns the count before.
_read = simd.operation(
    types.int64(types.int64), lambda b, at: b.load_atomic(pointer(b, at, INT64), "acquire", 8)
)
_sched_yield = simd.operation(types.int32(), lambda b: simd.emit_call(b, "sched_yield", INT32))


@helper()
def wait_for(counter: int, count: int) -> None:
    while _read(counter) < count:
        _sched_yield()
