"""Threads that work through steps together, where starting them for each would cost too much.

A step has several parts, and begins once the step before it is done. Any thread takes any part,
and holds none while it waits. So a thread that starts late or loses its core is not waited for.
"""

from typing import Any

import numpy as np
from numba import types

from cluster.kernels.cpu import simd
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.tile import INT32, INT64

_TAKEN, _DONE, _FAILED = 0, 8, 16  # The offsets of a tally's counts of parts.


def _count_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


def _emit_take(builder: Any, address: Any, seen: Any) -> Any:
    swap = builder.cmpxchg(
        _count_at(builder, address), seen, builder.add(seen, INT64(1)), "monotonic"
    )
    return builder.extract_value(swap, 1)


_read = simd.operation(
    types.int64(types.int64), lambda b, address: b.load_atomic(_count_at(b, address), "acquire", 8)
)
_raise = simd.operation(
    types.int64(types.int64),
    lambda b, address: b.atomic_rmw("add", _count_at(b, address), INT64(1), "release"),
)
_raise_from = simd.operation(types.boolean(types.int64, types.int64), _emit_take)
_give_way = simd.operation(types.int32(), lambda b: simd.emit_call(b, "sched_yield", INT32))


@kernel()
def new_tally() -> Any:
    return np.zeros(3, np.int64)


@kernel()
def take(tally: Any, steps: int, parts: int) -> tuple[int, int]:
    """Wait for a part that can begin. Give its step, or `steps` at the end, and its number."""
    counts = np.int64(tally.ctypes.data)
    while True:
        taken = _read(counts + _TAKEN)
        step, part = taken // parts, taken % parts
        if step == steps or _read(counts + _FAILED):
            return steps, part
        if _read(counts + _DONE) < step * parts:
            _give_way()
        elif _raise_from(counts + _TAKEN, taken):
            return step, part


@kernel()
def finish(tally: Any) -> None:
    _raise(np.int64(tally.ctypes.data) + _DONE)


@kernel()
def fail(tally: Any) -> None:
    """For want of memory. An exception would end one thread, and nobody would hear of it."""
    _raise(np.int64(tally.ctypes.data) + _FAILED)


@kernel()
def raise_if_failed(tally: Any) -> None:
    if _read(np.int64(tally.ctypes.data) + _FAILED):
        raise MemoryError("a kernel found no memory to work in")


@kernel()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Where a part of `count` things begins and ends."""
    return count * part // parts, count * (part + 1) // parts
