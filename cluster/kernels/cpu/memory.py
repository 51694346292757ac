"""Memory for weights and KV, straight from the operating system."""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

_SLAB_BYTES = 64 << 20


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def lazy_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Page-aligned float32 zeros that cost nothing until they are written."""
    return np.frombuffer(_map(4 * math.prod(shape)), np.float32).reshape(shape)


class Arena:
    """Lays small arrays end to end on huge pages, which are quicker to stream through."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            slab = _map(max(size, _SLAB_BYTES))
            with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(slab, np.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).reshape(shape)
