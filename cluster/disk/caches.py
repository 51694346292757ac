"""The cache folders. Whatever is in them may be lost or damaged at any time, and is then a miss."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from cluster.disk import digests


def folder(kind: str) -> Path:
    import platformdirs  # Here, so that a stage runs on a machine without it.

    return Path(platformdirs.user_cache_dir("stagecoach"), kind)


def seal(path: Path, *pieces: bytes | memoryview) -> bytes:
    """What follows those bytes in that file. It fits no file of another name."""
    return digests.of_bytes(os.fsencode(path.name), *pieces)


def write(path: Path, data: bytes) -> None:
    """For `read`. A cache that cannot be written only stays empty."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (unfinished := Path(scratch, "file")).write_bytes(data + seal(path, data))
            unfinished.replace(path)


def read(path: Path) -> bytes | None:
    """None unless the file is exactly as `write` left it."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[-digests.DIGEST_BYTES :] == seal(path, data := stored[: -digests.DIGEST_BYTES]):
            mark_used(path)
            return data
    return None


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def size_of(entry: Path) -> int:
    with contextlib.suppress(OSError):  # Another process may be evicting it.
        return sum(map(size_of, entry.iterdir())) if entry.is_dir() else entry.stat().st_size
    return 0


def evict(entries: Iterable[Path], excess: float, weigh: Callable[[Path], int] = size_of) -> bool:
    """Remove files or folders that weigh `excess`, the least recently used first.

    If all of them together weigh less, it removes none and returns False.
    """
    doomed = []
    for entry in sorted(entries, key=last_used) if excess > 0 else ():
        doomed.append(entry)
        if (excess := excess - weigh(entry)) <= 0:
            break
    for entry in doomed if excess <= 0 else ():
        with contextlib.suppress(OSError):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return excess <= 0


def keep_latest(entries: Iterable[Path], count: int) -> None:
    entries = list(entries)
    evict(entries, len(entries) - count, lambda _: 1)


def last_used(entry: Path) -> int:
    with contextlib.suppress(OSError):
        return entry.stat().st_mtime_ns
    return 0
