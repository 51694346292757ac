"""A pool of threads that works through a series of steps, with no Python in between.

A step has a part for each thread, and begins once the last step is done. A thread claims its own
first, whose weights are in its NUMA domain, and then any that is left. It holds none while it
waits, and reads only the team's own memory. So a thread that starts late or is descheduled delays
no other, and a run ends without it, which OpenMP would not allow.
"""

import ctypes
import threading
import time
import weakref

import numpy as np
from llvmlite.ir import IRBuilder, Value, VoidType
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc

from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.jit import helper, kernel
from cluster.kernels.cpu.base.memory import aligned_floats
from cluster.kernels.cpu.base.routine import call_routine, record_reader
from cluster.kernels.cpu.base.tile import CACHE_LINE, INT32, INT64

_SPIN_NS = 200_000  # Longer than most waits in a run. After a run, the engine may need the core.

# Byte offsets on a team's board. The phase only grows: it is even during a step, and odd between
# runs. Each thread then has a bed, and each part a cache line with the phase of its last claim.
_PHASE, _DONE, _JOB, _BEDS = (CACHE_LINE * line for line in (0, 1, 2, 4))
_DISMISSED = 2**63 - 1
_FIELDS = "threads claims first last has_failed routine record a b c d e"
_job_at = record_reader(np.dtype([(name, np.int64) for name in _FIELDS.split()]))
# A bed has the phase that its thread is sleeping through, or 0, and the lock that it sleeps on.
_BED_BYTES, _LOCK = 16, 8


def _count_at(builder: IRBuilder, address: Value) -> Value:
    return builder.inttoptr(address, INT64.as_pointer())


def _emit_write(builder: IRBuilder, address: Value, count: Value) -> None:
    builder.store_atomic(count, _count_at(builder, address), "seq_cst", 8)


def _emit_swap(builder: IRBuilder, address: Value, seen: Value, new: Value) -> Value:
    swap = builder.cmpxchg(_count_at(builder, address), seen, new, "seq_cst")
    return builder.extract_value(swap, 1)


def _emit_clock(builder: IRBuilder) -> Value:
    now = cgutils.alloca_once(builder, INT64, 2)
    simd.emit_call(builder, "clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), now)
    seconds, rest = (builder.load(builder.gep(now, [INT32(i)])) for i in range(2))
    return builder.add(builder.mul(seconds, INT64(10**9)), rest)


def _emit_release(builder: IRBuilder, lock: Value) -> None:
    simd.emit_call(builder, "PyThread_release_lock", VoidType(), lock)


_INT = types.int64
_read = simd.operation(_INT(_INT), lambda b, at: b.load_atomic(_count_at(b, at), "seq_cst", 8))
_write = simd.operation(types.void(_INT, _INT), _emit_write)
increment = simd.operation(  # Returns the count before.
    _INT(_INT), lambda b, at: b.atomic_rmw("add", _count_at(b, at), INT64(1), "seq_cst")
)
_swap = simd.operation(types.boolean(_INT, _INT, _INT), _emit_swap)
_clock_ns = simd.operation(_INT(), _emit_clock)
_sched_yield = simd.operation(types.int32(), lambda b: simd.emit_call(b, "sched_yield", INT32))
# Python's locks need no GIL, and are the same on every system.
_acquire = simd.operation(
    types.int32(_INT),
    lambda b, lock: simd.emit_call(b, "PyThread_acquire_lock", INT32, lock, INT32(1)),
)
_release = simd.operation(types.void(_INT), _emit_release)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


@helper()
def _wake(board: int, phase: int) -> None:
    for thread in range(_job_at(board + _JOB).threads):
        bed = board + _BEDS + thread * _BED_BYTES
        slept = _read(bed)
        if slept and slept < phase and _swap(bed, slept, 0):
            _release(_read(bed + _LOCK))


@helper()
def _begin(board: int, phase: int) -> None:
    _write(board + _PHASE, phase)
    _wake(board, phase)


@helper()
def _next_phase(board: int, thread: int, phase: int) -> int:
    """It spins and then sleeps. On a busy machine, to yield would give away a whole time slice."""
    bed, until = board + _BEDS + thread * _BED_BYTES, _clock_ns() + _SPIN_NS
    while _read(board + _PHASE) == phase:
        if _clock_ns() > until:
            _write(bed, phase)
            if _read(board + _PHASE) == phase or not _swap(bed, phase, 0):
                _acquire(_read(bed + _LOCK))
                _wake(board, _read(board + _PHASE))  # One thread alone is slow to wake many.
    return _read(board + _PHASE)


@helper()
def _take_parts(board: int, thread: int, phase: int) -> None:
    """Its own, and then the nearest. A phase that has passed has none left."""
    job = _job_at(board + _JOB)
    parts = job.threads
    for turn in range(parts):
        part = (thread + (turn // 2 if turn % 2 == 0 else parts - 1 - turn // 2)) % parts
        claim = job.claims + part * CACHE_LINE
        last = _read(claim)
        if last >= phase or not _swap(claim, last, phase):
            continue
        numbers = part, parts, job.a + (phase - job.first) // 2, job.b, job.c, job.d, job.e
        if not (job.has_failed or call_routine(job.routine, job.record, numbers)):
            job.has_failed = 1
        if increment(board + _DONE) == parts - 1:
            _write(board + _DONE, 0)
            _begin(board, phase + 1 + (phase < job.last))
            return


@kernel()
def _serve(board: int, thread: int) -> None:
    phase = np.int64(1)
    while phase != _DISMISSED:
        if phase % 2 == 0:
            _take_parts(board, thread, phase)
        phase = _next_phase(board, thread, phase)


@kernel()
def _lead(
    board: int, steps: int, routine: int, record: int, a: int, b: int, c: int, d: int, e: int
) -> bool:
    job, phase, thread = _job_at(board + _JOB), _read(board + _PHASE) + 1, np.int64(0)
    job.first, job.last, job.has_failed = phase, phase + 2 * (steps - 1), 0
    job.routine, job.record, job.a, job.b, job.c, job.d, job.e = routine, record, a, b, c, d, e
    _begin(board, phase)
    while phase % 2 == 0:
        _take_parts(board, thread, phase)
        phase = _next_phase(board, thread, phase)
    return not job.has_failed


@kernel()
def _open(board: int, threads: int, claims: int) -> None:
    job = _job_at(board + _JOB)
    job.threads, job.claims = threads, claims
    for thread in range(threads):  # A lock is released only to wake its thread.
        _acquire(_read(board + _BEDS + thread * _BED_BYTES + _LOCK))
    _write(board + _PHASE, 1)


@kernel()
def _dismiss(board: int) -> None:
    _begin(board, np.int64(_DISMISSED))


class _Team:
    """The threads that help one calling thread, for as long as that lasts."""

    def __init__(self, threads: int) -> None:
        claims = _BEDS + threads * CACHE_LINE
        words = aligned_floats((claims + threads * CACHE_LINE) // 4).view(np.int64)
        words.fill(0)
        locks = [_new_lock() for _ in range(threads)]
        words[(_BEDS + _LOCK) // 8 :: _BED_BYTES // 8][:threads] = locks
        for lock in locks:
            weakref.finalize(words, _free_lock, lock).atexit = False
        self.board = words.ctypes.data
        _open(self.board, threads, self.board + claims)
        _serve.compile((_INT, _INT))  # Once and here, and not in a helper or a finalizer.
        _dismiss.compile((_INT,))
        weakref.finalize(self, lambda: _dismiss(words.ctypes.data)).atexit = False
        self.helpers = [
            threading.Thread(None, lambda i: _serve(words.ctypes.data, i), "team", [i], daemon=True)
            for i in range(1, threads)
        ]
        for one in self.helpers:
            one.start()


class _Teams(threading.local):
    def __init__(self) -> None:
        self._by_size = dict[int, _Team]()

    def of(self, threads: int) -> _Team:
        if threads not in self._by_size:
            self._by_size[threads] = _Team(threads)
        return self._by_size[threads]


_teams = _Teams()


def run(routine: CFunc, boxed: np.ndarray, threads: int, *numbers: int, steps: int = 1) -> None:
    """Call `routine` for each part, with the record, the part, `threads` and five `numbers`.

    The first of those grows by one with each step.
    """
    board = _teams.of(threads).board
    if steps and not _lead(board, steps, routine.address, boxed.ctypes.data, *numbers):
        raise MemoryError("a kernel found no memory to work in")


def thread_ids(threads: int) -> list[int]:
    """The system's, of the calling thread and those that help it."""
    return [threading.get_native_id(), *(one.native_id or 0 for one in _teams.of(threads).helpers)]


@helper()
def wait_for(counter: int, count: int) -> None:
    """Within a step, wait only for work that has been claimed, since that is sure to be running."""
    if _read(counter) < count:
        until = _clock_ns() + _SPIN_NS
        while _read(counter) < count:
            if _clock_ns() > until:
                _sched_yield()


@helper()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one part, when `count` items are split evenly into `parts`."""
    return count * part // parts, count * (part + 1) // parts
