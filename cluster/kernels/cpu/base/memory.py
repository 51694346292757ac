"""Memory for weights and the KV cache, mapped directly from the operating system."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
_SLAB_BYTES = 64 << 20


def _map(size: int, is_huge: bool = True) -> mmap.mmap:
    """Huge pages are faster to read in order."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE if is_huge else mmap.MADV_NOHUGEPAGE)
    return memory


def lazy_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Page-aligned float32 zeros that use no physical memory until they are written."""
    return np.frombuffer(_map(4 * math.prod(shape)), np.float32).reshape(shape)


class Arena:
    """Packs small arrays together. A vector that is read past the end of one is still mapped."""

    def __init__(self) -> None:
        self._slab, self._used, self.is_huge = _map(1), 1, True
        # If set, it is asked for each array's bytes instead, and they may be filled already.
        self.source: Callable[[int], np.ndarray] | None = None

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return (self.source or self.take)(size).view(dtype).reshape(shape)

    def take(self, size: int) -> np.ndarray:
        if size > _SLAB_BYTES // 4:
            return np.frombuffer(_map(size + ALIGNMENT, self.is_huge), np.uint8, size)
        if self._used + size + ALIGNMENT > len(self._slab):
            self._slab, self._used = _map(_SLAB_BYTES, self.is_huge), 0
        taken = np.frombuffer(self._slab, np.uint8, size, self._used)
        # Free each array's pages separately, since a layer can move to another node while others in
        # its slab stay.
        weakref.finalize(taken, _release_pages, self._slab, self._used, size).atexit = False
        self._used += size + -size % ALIGNMENT
        return taken


def _release_pages(slab: mmap.mmap, start: int, size: int) -> None:
    first, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        # Disable huge pages here first, or Linux would refill the freed range to form one.
        with contextlib.suppress(AttributeError, OSError):
            slab.madvise(mmap.MADV_NOHUGEPAGE, first, end - first)
        slab.madvise(mmap.MADV_DONTNEED, first, end - first)


def trim_heap() -> None:
    """Give freed memory back to the system."""
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it, or needs it.
        ctypes.CDLL(None).malloc_trim(0)


def aligned_floats(count: int) -> np.ndarray:
    """Not cleared. A vector that straddles two cache lines takes twice as long to load or store."""
    memory = np.empty(count + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:count]
