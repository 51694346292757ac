"""Lets threads work through a series of steps in one parallel region, since one per step is slow.

A step has several parts, and begins once the previous step is done. Any thread can claim any part,
and holds none while it waits. So a thread that starts late or is descheduled delays no other.
"""

from typing import Any

import numpy as np
from numba import types

from cluster.kernels.cpu import simd
from cluster.kernels.cpu.jit import kernel
from cluster.kernels.cpu.tile import INT32, INT64

_TAKEN, _DONE, _FAILED = 0, 8, 16  # Byte offsets of the counters of parts.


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
_increment = simd.operation(
    types.int64(types.int64),
    lambda b, address: b.atomic_rmw("add", _count_at(b, address), INT64(1), "release"),
)
_increment_if_equal = simd.operation(types.boolean(types.int64, types.int64), _emit_take)
_sched_yield = simd.operation(types.int32(), lambda b: simd.emit_call(b, "sched_yield", INT32))


@kernel()
def new_counters() -> Any:
    return np.zeros(3, np.int64)


@kernel()
def take(counters: Any, steps: int, parts: int) -> tuple[int, int]:
    """Wait for a runnable part and claim it. Return (step, part); step is `steps` at the end."""
    counts = np.int64(counters.ctypes.data)
    while True:
        taken = _read(counts + _TAKEN)
        step, part = taken // parts, taken % parts
        if step == steps or _read(counts + _FAILED):
            return steps, part
        if _read(counts + _DONE) < step * parts:
            _sched_yield()
        elif _increment_if_equal(counts + _TAKEN, taken):
            return step, part


@kernel()
def finish(counters: Any) -> None:
    _increment(np.int64(counters.ctypes.data) + _DONE)


@kernel()
def fail(counters: Any) -> None:
    """Record a failed allocation. An exception would end only its own thread, unreported."""
    _increment(np.int64(counters.ctypes.data) + _FAILED)


@kernel()
def raise_if_failed(counters: Any) -> None:
    if _read(np.int64(counters.ctypes.data) + _FAILED):
        raise MemoryError("a kernel found no memory to work in")


@kernel()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one part, when `count` items are split evenly into `parts`."""
    return count * part // parts, count * (part + 1) // parts
