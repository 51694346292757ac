"""For how long the running step has had no excuse for not ending."""

import contextlib
import resource
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import psutil

_T = TypeVar("_T")
_P = ParamSpec("_P")
_MOST_GAP_S = 3  # Between two readings. In a longer one, the whole process stood still.


class _Reading(NamedTuple):
    step: int
    progress: tuple[float, ...]  # It changes while weights are paged in, or a child compiles.
    charged_s: float  # The clock, less the time that the thread has waited for a core.


class StepWatch(Executor):
    """Steps reach the compute thread through this. Its other work has no predicted time."""

    def __init__(self, compute: Executor) -> None:
        self._compute, self._lock = compute, threading.Lock()
        self._thread_id = compute.submit(threading.get_native_id).result()
        self._steps = self._running = self._seen = 0
        self._last: _Reading | None = None
        self._stalled_s = 0.0

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        def step() -> _T:
            self._running = self._steps = self._steps + 1
            try:
                return fn(*args, **kwargs)
            finally:
                self._running = 0

        return self._compute.submit(step)

    def stalled_s(self) -> float:
        """Call this every second or so."""
        with self._lock:
            step, last = self._running, self._last
            is_long, self._seen = step and step == self._seen, step
            self._last = now = self._read(step) if is_long else None
            if now and last and (now.step, now.progress) == (last.step, last.progress):
                self._stalled_s += min(_MOST_GAP_S, now.charged_s - last.charged_s)
            else:
                self._stalled_s = 0.0
            return self._stalled_s

    def _read(self, step: int) -> _Reading:
        usage, children_s, queued_ns = resource.getrusage(resource.RUSAGE_SELF), 0.0, 0
        with contextlib.suppress(psutil.Error):
            children_s = sum(child.cpu_times().user for child in psutil.Process().children())
        with contextlib.suppress(OSError):  # Only Linux has it.
            stats = Path(f"/proc/self/task/{self._thread_id}/schedstat").read_text()
            queued_ns = int(stats.split()[1])
        progress = usage.ru_majflt, usage.ru_inblock, children_s
        return _Reading(step, progress, time.monotonic() - queued_ns / 1e9)
