"""The limits that Linux's control groups set on this process. Ray reads only the root group's."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The limit, the use, and the page cache within that use, in versions 2 and 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory() -> float:
    """In bytes, under the tightest limit. Infinite if there is none."""
    free = math.inf
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stats = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, used_file, caches in _MEMORY_FILES:
            limit, used = _words(group / limit_file), _words(group / used_file)
            if limit and used and limit[0].isdecimal():
                cached = sum(int(stats.get(name, 0)) for name in caches)
                free = min(free, max(0, int(limit[0]) - int(used[0]) + cached))
    return free


def cores() -> float:
    """Under the tightest quota, rounded up. Infinite if there is none."""
    most = math.inf
    for group in _groups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [word for name in names for word in _words(group / name)]
        if len(words) == 2 and words[0].isdecimal():
            most = min(most, math.ceil(int(words[0]) / int(words[1])))
    return most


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
