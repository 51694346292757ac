"""Packed weights on a CPU node's disk. A stage reads them in place of packing, or pages them.

A file has the arrays of one matrix, or of one stack of experts, in the order of their allocation.
Each is followed by its digest, and is checked before it is used.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import transformers
from filelock import FileLock

from cluster.checkpoint.pinning import identity_of
from cluster.checkpoint.source import ModelSource
from cluster.disk import caches, digests
from cluster.errors import ModelError, one_line
from cluster.kernels.cpu.base.memory import Arena

LEAST_BYTES = 1 << 16  # A smaller matrix is packed sooner than its file is opened.
_FREE_SHARE = 0.1  # Of the disk, which the cache leaves to others.
_ALIGNMENT = 64

_Weight = TypeVar("_Weight")
# Makes a weight. Its argument is whether the arrays that it allocates have yet to be written.
Load = Callable[[bool], _Weight]


class _DamageError(Exception):
    pass


def folder() -> Path:
    return caches.folder("weights")


class WeightCache:
    def __init__(
        self,
        source: ModelSource,
        settings: object,
        most_bytes: int,
        resident_bytes: int | None = None,
    ) -> None:
        """`settings` are those that change how weights are packed.

        Weights past the first `resident_bytes` are paged, whatever `most_bytes` is.
        """
        self._identity = identity_of(source).digest, settings, _packing_version()
        self._most_bytes, self.resident_bytes = most_bytes, resident_bytes
        self._unsaved: list[tuple[Path, list[np.ndarray]]] = []

    def load(self, key: object, arena: Arena, load: Load[_Weight], is_paged: bool) -> _Weight:
        path = folder() / digests.of_values(self._identity, key)
        if (self._most_bytes or is_paged) and (weight := _stored(path, arena, load, is_paged)):
            return weight
        arrays = list[np.ndarray]()

        def take(size: int) -> np.ndarray:
            arrays.append(arena.take(size))
            return arrays[-1]

        with _allocating(arena, take):
            weight = load(True)
        if sum(map(len, arrays)) < LEAST_BYTES:
            return weight
        if not is_paged:
            self._unsaved.append((path, arrays))
            return weight
        try:
            _write(path, arrays)
        except OSError as error:
            raise ModelError(f"cannot page weights from {folder()}: {one_line(error)}") from error
        return _stored(path, arena, load, is_paged) or weight

    def save(self, goes_on: Callable[[], bool]) -> None:
        """Write what was packed, if it all fits. Files that were used least lately make room."""
        unsaved, self._unsaved = self._unsaved[::-1], []
        size = sum(_padded(len(array)) for _, arrays in unsaved for array in arrays)
        if not 0 < size <= self._most_bytes:
            return
        with contextlib.suppress(OSError):  # Nothing depends on the cache.
            folder().mkdir(parents=True, exist_ok=True)
            with FileLock(folder().with_suffix(".lock")):
                has_room = _make_room(size, self._most_bytes)
                while has_room and unsaved and goes_on():
                    _write(*unsaved.pop())


def _stored(path: Path, arena: Arena, load: Load[_Weight], is_paged: bool) -> _Weight | None:
    """None unless its file is there, and as it was written."""
    with contextlib.suppress(OSError, _DamageError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # Torch's mapping keeps no descriptor open, and a stage may have thousands.
        mapped = torch.from_file(str(path), False, size, dtype=torch.uint8) if is_paged else None

        def take(count: int) -> np.ndarray:
            if (start := file.tell()) + _padded(count) > size:
                raise _DamageError
            array = arena.take(count) if mapped is None else mapped.numpy()[start:]
            if mapped is None and file.readinto(array.data) < count:
                raise _DamageError
            ending = _ending(path, start, array := array[:count])
            file.seek(start + count)
            if file.read(len(ending)) != ending:
                raise _DamageError
            return array

        with _allocating(arena, take):
            weight = load(False)
        caches.mark_used(path)
        return weight if file.tell() == size else None
    return None


def _ending(path: Path, start: int, array: np.ndarray) -> bytes:
    """What follows an array in its file."""
    seal = caches.seal(path, start.to_bytes(8), array.data)
    return seal.ljust(_padded(len(array)) - len(array), b"\0")


def _write(path: Path, arrays: Sequence[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with (unfinished := Path(scratch, "file")).open("wb") as file:
            for array in arrays:
                file.writelines([array.data, _ending(path, file.tell(), array)])
            file.flush()
            os.fsync(file.fileno())  # Or a whole stage's unwritten pages would pile up in memory.
        unfinished.replace(path)


def _make_room(size: int, most_bytes: int) -> bool:
    used, disk = caches.size_of(folder()), shutil.disk_usage(folder())
    excess = max(used + size - most_bytes, size + _FREE_SHARE * disk.total - disk.free)
    return caches.evict(folder().iterdir(), excess)


@contextlib.contextmanager
def _allocating(arena: Arena, source: Callable[[int], np.ndarray]) -> Iterator[None]:
    arena.source = source
    try:
        yield
    finally:
        arena.source = None


def _padded(size: int) -> int:
    size += digests.DIGEST_BYTES
    return size + -size % _ALIGNMENT


def _packing_version() -> str:
    """The layout depends on this code, on Transformers' conversions and on the processor."""
    from cluster.kernels.cpu.base import simd

    folders = "codecs", "checkpoint", "kernels/cpu", "model"
    code = digests.of_code("quantization.py", *(f"{folder}/**/*.py" for folder in folders))
    return f"{code} {transformers.__version__} {simd.FEATURES}"
