"""The limits that Linux's control groups set on this process. Ray reads only the root group's."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The limit, the use, and the page cache within that use, in versions 2 and 1.
_Files = tuple[str, str, tuple[str, str]]
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
_THROTTLING_FILES = "memory.high", *_MEMORY_FILES[0][1:]  # Above it, a process all but stops.


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


def free_memory() -> float:
    """In bytes, under the tightest limit. Infinite if there is none."""
    limits = [*_MEMORY_FILES, _THROTTLING_FILES]
    found = (memory for group in _groups("memory") for memory in _memory(group, limits))
    return min((memory.free_bytes for memory in found), default=math.inf)


def root_memory() -> Memory | None:
    """Under the root group's limit, which is a container's."""
    groups = _ROOT, _ROOT / "memory"
    return next((memory for group in groups for memory in _memory(group, _MEMORY_FILES)), None)


def usable_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(count or 1, cores()))


def cores() -> float:
    """Under the tightest quota, rounded up. Infinite if there is none."""
    most = math.inf
    for group in _groups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [word for name in names for word in _words(group / name)]
        if len(words) == 2 and words[0].isdecimal():
            most = min(most, math.ceil(int(words[0]) / int(words[1])))
    return most


def _memory(group: Path, limits: Sequence[_Files]) -> Iterator[Memory]:
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], words[1::2], strict=False))
    for limit_file, used_file, caches in limits:
        limit, used = _words(group / limit_file), _words(group / used_file)
        if limit and used and limit[0].isdecimal():
            cached = sum(int(stats.get(name, 0)) for name in caches)
            yield Memory(int(limit[0]), max(0, int(limit[0]) - int(used[0]) + cached))


def _groups(controller: str) -> Iterator[Path]:
    """Ours and each above it. In a container, only some of these paths exist."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (_ROOT / controllers / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
