"""NUMA domains: each thread stays in one, and reads the panels that lie in its memory.

Linux puts a page in the domain of the thread that first touches it. Going by that needs no
privilege in a container, yields to a cpuset or to `numactl`, and spills from a domain that is full.
"""

import contextlib
import os
from collections.abc import Sequence, Set
from functools import cache
from itertools import accumulate, pairwise, product
from pathlib import Path

import numpy as np

from cluster.kernels.cpu.base import simd, team
from cluster.kernels.cpu.base.jit import helper

_NODES = Path("/sys/devices/system/node")


@cache
def topology() -> list[Set[int]]:
    """The cores that this process may use, by domain. Read once, before any thread is pinned."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Only Linux tells.
        allowed, folders = os.sched_getaffinity(os.getpid()), sorted(_NODES.glob("node[0-9]*"))
        found = (allowed & _cores((folder / "cpulist").read_text()) for folder in folders)
        return [cores for cores in found if cores]
    return []


def _cores(listed: str) -> set[int]:
    """From a list such as `0-3,8`."""
    spans = (span.split("-") for span in listed.replace(",", " ").split())
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}


class Domains:
    """A stage's threads in order, and so each matrix's panels, divided among the domains.

    Each domain gets its share of the threads, rounded down, and the rest run anywhere. So a node's
    stages never crowd a domain, though none knows of the others.
    """

    def __init__(self, threads: int) -> None:
        cores, everywhere = topology(), set[int]().union(*topology())
        counts = [threads * len(own) // len(everywhere) for own in cores]
        shares = zip([*cores, everywhere], [*counts, threads - sum(counts)], strict=True)
        self._shares = [(own, count) for own, count in shares if count]
        self.by_thread = [own for own, count in self._shares for _ in range(count)]
        self.are_several = len(self._shares) > 1
        self._bounds = np.array([threads, 0, *accumulate(count for _, count in self._shares)])
        self.address = self._bounds.ctypes.data * self.are_several  # For `peers`.

    def pin(self) -> None:
        """Keep each thread of the calling thread's team in its domain."""
        if len(topology()) > 1:  # Even if they are to run anywhere, since they outlast a stage.
            ids = team.thread_ids(len(self.by_thread))
            for cores, thread in zip(self.by_thread, ids, strict=True):
                _move_to(cores, thread)

    def place(self, arrays: Sequence[np.ndarray], panels: range, band: int) -> None:
        """Give pages to untouched arrays of `panels`. Threads divide each `band` of panels."""
        if not self.are_several:
            return
        edges = pairwise(band * self._bounds[1:] // len(self.by_thread))
        before, by_panel = os.sched_getaffinity(0), [a.reshape(len(panels), -1) for a in arrays]
        for (cores, _), (first, last) in zip(self._shares, edges, strict=True):
            _move_to(cores)
            for start, array in product(range(-(panels.start % band), len(panels), band), by_panel):
                _touch(array[max(0, start + first) : max(0, start + last)])
        _move_to(before)


def _touch(memory: np.ndarray) -> None:
    memory.fill(0)


def _move_to(cores: Set[int], thread: int = 0) -> None:
    with contextlib.suppress(OSError):  # The cpuset has changed since.
        os.sched_setaffinity(thread, cores)


@helper()
def peers(domains: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of the parts in `part`'s domain, for a `Domains.address`."""
    if not domains:
        return 0, parts
    bounds, index = simd.integers_at(domains), np.int64(2)
    while parts * bounds[index] // bounds[0] <= part:
        index += 1
    return parts * bounds[index - 1] // bounds[0], parts * bounds[index] // bounds[0]
