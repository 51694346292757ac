"""Lets threads work through a series of steps in one parallel region, since one per step is slow.

A step has several parts, and begins once the previous step is done. A thread claims its own part
first, whose weights are in its NUMA domain, and then any that is left. It holds none while it
waits, so a thread that starts late or is descheduled delays no other.
"""

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import prange, types
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper, kernel
from cluster.kernels.cpu.base.routine import call_routine
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64

# Byte offsets of the counters, which begin at zero. Then each part has a cache line, which counts
# the steps for which it has been claimed.
_DONE, _FAILED = 0, 8


def _count_at(builder: IRBuilder, address: Value) -> Value:
    return builder.inttoptr(address, INT64.as_pointer())


def _emit_take(builder: IRBuilder, address: Value, seen: Value) -> Value:
    swap = builder.cmpxchg(
        _count_at(builder, address), seen, builder.add(seen, INT64(1)), "monotonic"
    )
    return builder.extract_value(swap, 1)


_read = simd.operation(
    types.int64(types.int64), lambda b, address: b.load_atomic(_count_at(b, address), "acquire", 8)
)
increment = simd.operation(  # Returns the count before.
    types.int64(types.int64),
    lambda b, address: b.atomic_rmw("add", _count_at(b, address), INT64(1), "release"),
)
_increment_if_equal = simd.operation(types.boolean(types.int64, types.int64), _emit_take)
_sched_yield = simd.operation(types.int32(), lambda b: simd.emit_call(b, "sched_yield", INT32))


def run(routine: CFunc, boxed: np.ndarray, threads: int, *numbers: int) -> None:
    """Each thread calls `routine` with the record, its own number, `threads` and five `numbers`."""
    launch = _run_alone if threads == 1 else _run_together
    if not launch(routine.address, boxed.ctypes.data, threads, *numbers):
        raise MemoryError("a kernel found no memory to work in")


@kernel()
def _run_alone(routine: int, record: int, _: int, a: int, b: int, c: int, d: int, e: int) -> int:
    return call_routine(routine, record, (0, 1, a, b, c, d, e))


@kernel(parallel=True)
def _run_together(
    routine: int, record: int, threads: int, a: int, b: int, c: int, d: int, e: int
) -> bool:
    done = 0
    for thread in prange(threads):
        done += call_routine(routine, record, (np.int64(thread), threads, a, b, c, d, e))
    return done == threads


@register_jitable
def counter_bytes(parts: int) -> int:
    return CACHE_LINE * (1 + parts)


@kernel()
def take(counters: int, steps: int, thread: int, parts: int) -> tuple[int, int]:
    """Wait for a runnable part and claim it. Return (step, part); step is `steps` at the end."""
    all_claimed = -1
    while True:
        step = _read(counters + _DONE) // parts
        if step == steps or _read(counters + _FAILED):
            return steps, thread
        if step == all_claimed:
            _sched_yield()
            continue
        for turn in range(parts):
            part = (thread + (turn // 2 if turn % 2 == 0 else parts - 1 - turn // 2)) % parts
            claims = counters + counter_bytes(part)
            if _read(claims) == step and _increment_if_equal(claims, step):
                return step, part
        all_claimed = step


@kernel()
def finish(counters: int, is_done: bool) -> None:
    """A part that is not done, for want of memory, ends the work for all."""
    increment(counters + (_DONE if is_done else _FAILED))


@helper()
def wait_for(counter: int, count: int) -> None:
    """Within a step, wait only for work that has been claimed, since that is sure to be running."""
    while _read(counter) < count:
        _sched_yield()


@helper()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one part, when `count` items are split evenly into `parts`."""
    return count * part // parts, count * (part + 1) // parts
