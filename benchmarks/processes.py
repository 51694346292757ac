"""Hold a server's processes still, and read what they use. Linux only."""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil


class ThreadTime(NamedTuple):
    running_s: float
    queued_s: float  # Ready to run, while others had the cores.


class Usage(NamedTuple):
    """CPU time by process id and, within each process, by thread id."""

    wall_s: float
    process_s: dict[int, float]
    threads: dict[int, dict[int, ThreadTime]]

    @classmethod
    def now(cls, processes: Sequence[psutil.Process]) -> "Usage":
        totals, threads = {}, {}
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                times = process.cpu_times()
                totals[process.pid] = times.user + times.system
                threads[process.pid] = dict(_thread_times(process.pid))
        return cls(time.perf_counter(), totals, threads)

    def since(self, then: "Usage") -> "Usage":
        def gain(pid: int, tid: int) -> ThreadTime:
            new, old = self.threads[pid][tid], then.threads.get(pid, {}).get(tid, ThreadTime(0, 0))
            return ThreadTime(new.running_s - old.running_s, new.queued_s - old.queued_s)

        return Usage(
            self.wall_s - then.wall_s,
            {pid: spent - then.process_s.get(pid, 0) for pid, spent in self.process_s.items()},
            {pid: {tid: gain(pid, tid) for tid in tids} for pid, tids in self.threads.items()},
        )

    def busiest_thread_s(self, pid: int) -> float:
        """In a worker, that is the one that runs its steps."""
        return max(thread.running_s for thread in self.threads[pid].values())

    @property
    def cores(self) -> float:
        return sum(self.process_s.values()) / self.wall_s


def descendants() -> list[psutil.Process]:
    """A server that this process has launched, with its private Ray."""
    return psutil.Process().children(recursive=True)


def titles(processes: Sequence[psutil.Process]) -> dict[int, str]:
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process.pid] = " ".join(process.cmdline())
    return found


@contextlib.contextmanager
def frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    def send(number: int) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)


def peak_bytes(pid: int | str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _thread_times(pid: int) -> Iterator[tuple[int, ThreadTime]]:
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            running_ns, queued_ns, _ = map(int, path.read_text().split())
            yield int(path.parent.name), ThreadTime(running_ns / 1e9, queued_ns / 1e9)
