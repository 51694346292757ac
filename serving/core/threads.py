"""Threads for a request's blocking work, which queues by its cost and ends with its request.

There is a lane for each size of job, so none delays a far smaller one. A job starts in the lane of
its estimated size, and moves to a slower one if it proves costlier, or for one costly step.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

_T = TypeVar("_T")

LARGE, HUGE = 1 << 16, 1 << 20  # In characters or tokens. An agent's history is between the two.
_SIZE_PER_CPU_S = 1 << 19  # About what a tokenizer gets through.
# The lanes bound those that run. A job keeps its thread while it waits for another lane.
_THREADS = ThreadPoolExecutor(1 << 16, "request")


class Abandoned(BaseException):
    """Nobody waits for this work. Not an `Exception`, so that no handler takes it for bad input."""


class _Lane:
    def __init__(self, places: int) -> None:
        self._free, self._lock = places, threading.Lock()
        self._waiting = deque[Future[None]]()

    def join(self) -> Future[None]:
        """A turn, which is done once it has a place. `leave` must follow."""
        with self._lock:
            self._waiting.append(turn := Future[None]())
            self._admit()
        return turn

    def leave(self, turn: Future[None]) -> None:
        with self._lock:
            self._free += not turn.cancel()
            self._admit()

    def _admit(self) -> None:
        while self._free and self._waiting:
            if (turn := self._waiting.popleft()).set_running_or_notify_cancel():
                self._free -= 1
                turn.set_result(None)


# Few places, since each job competes with every stream for the GIL, and with the stages for cores.
_LANES = [_Lane(places) for places in (4, 2, 1)]


def _level_of(size: float) -> int:
    return (size >= LARGE) + (size >= HUGE)


class _Job:
    def __init__(self, size: int) -> None:
        self.level, self.is_abandoned = _level_of(size), False
        self.turn = _LANES[self.level].join()
        self.began_s = 0.0  # By its thread's CPU time, and later by what its `costing` steps took.

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        token, self.began_s = _job.set(self), time.thread_time()
        try:
            return work(*args)
        finally:
            _job.reset(token)

    def move(self, level: int) -> None:
        """To the end of that lane's queue."""
        self.leave()
        self.level, self.turn = level, _LANES[level].join()
        with contextlib.suppress(CancelledError):
            if not self.is_abandoned:
                self.turn.result()
        if self.is_abandoned:
            raise Abandoned

    def leave(self) -> None:
        _LANES[self.level].leave(self.turn)


_job = ContextVar[_Job | None]("job", default=None)


async def in_thread(size: int, work: Callable[..., _T], *args: Any) -> _T:
    """`size` is roughly how many characters or tokens `work` handles."""
    job, running = _Job(size), None
    try:
        if not job.turn.done():
            await asyncio.wrap_future(job.turn)
        running = _THREADS.submit(job.run, work, *args)
        running.add_done_callback(lambda _: job.leave())
        return await asyncio.wrap_future(running)
    finally:
        job.is_abandoned = True
        job.turn.cancel()
        if not running:
            job.leave()


async def in_thread_if_large(size: int, work: Callable[..., _T], *args: Any) -> _T:
    return await in_thread(size, work, *args) if size >= LARGE else work(*args)


def checkpoint() -> None:
    """Call it in any long loop. It may raise `Abandoned`, or wait, so hold no lock meanwhile."""
    if not (job := _job.get()):
        return
    if job.is_abandoned:
        raise Abandoned
    if (level := _level_of((time.thread_time() - job.began_s) * _SIZE_PER_CPU_S)) > job.level:
        job.move(level)


@contextlib.contextmanager
def costing(size: int) -> Iterator[None]:
    """Around a step that has no checkpoints. The costly steps of different jobs take turns."""
    checkpoint()
    if not (job := _job.get()) or size < LARGE:
        yield
        return
    own_level = job.level
    job.move(max(own_level, _level_of(size)))
    start_s = time.thread_time()
    try:
        yield
    finally:
        job.began_s += time.thread_time() - start_s
        job.move(own_level)


def size_of(*values: Any) -> int:
    """About how many characters this JSON has. The walk stops at `LARGE`."""
    size, unseen = 0, list(values)
    while unseen and size < LARGE:
        value = unseen.pop()
        size += 16 + (len(value) if isinstance(value, str | list | tuple | dict) else 0)
        if isinstance(value, list | tuple | dict) and size < LARGE:
            unseen += value.values() if isinstance(value, dict) else value
    return size
