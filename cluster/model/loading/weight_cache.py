"""Packed weights on a CPU node's disk. A stage reads them in place of packing, or pages them.

A file has the arrays of one matrix, or of one stack of experts, in the order of their allocation.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import platformdirs
import torch
import transformers
from filelock import FileLock

import cluster
from cluster.checkpoint.source import ModelSource
from cluster.errors import ModelError, one_line
from cluster.kernels.cpu.memory import Arena

LEAST_BYTES = 1 << 16  # A smaller matrix is packed sooner than its file is opened.
_FREE_SHARE = 0.1  # Of the disk, which the cache leaves to others.
_ALIGNMENT = 64

# Makes a weight. Its argument is whether the arrays that it allocates have yet to be written.
Load = Callable[[bool], Any]


def folder() -> Path:
    return Path(platformdirs.user_cache_dir("stagecoach"), "weights")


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
        self._identity = repr((_identity_of(source), settings, _packing_version()))
        self._most_bytes, self.resident_bytes = most_bytes, resident_bytes
        self._unsaved: list[tuple[Path, list[np.ndarray]]] = []

    def load(self, key: object, arena: Arena, load: Load, is_paged: bool) -> Any:
        path = folder() / hashlib.sha256(f"{self._identity}{key!r}".encode()).hexdigest()[:40]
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


def _stored(path: Path, arena: Arena, load: Load, is_paged: bool) -> Any:
    """None unless its file is there, and whole."""
    with contextlib.suppress(OSError, EOFError), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        # Torch's mapping keeps no descriptor open, and a stage may have thousands.
        mapped = torch.from_file(str(path), False, size, dtype=torch.uint8) if is_paged else None

        def take(count: int) -> np.ndarray:
            if (start := file.tell()) + count > size:
                raise EOFError
            array = _read(file, arena.take(count)) if mapped is None else mapped.numpy()[start:]
            file.seek(start + _padded(count))
            return array[:count]

        with _allocating(arena, take):
            weight = load(False)
        with contextlib.suppress(OSError):
            path.touch()
        return weight if file.tell() == size else None
    return None


def _read(file: BinaryIO, array: np.ndarray) -> np.ndarray:
    rest = array.data
    while rest:
        if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
            raise EOFError
        rest = rest[count:]
    return array


def _write(path: Path, arrays: Sequence[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with (unfinished := Path(scratch, "file")).open("wb") as file:
            for array in arrays:
                file.writelines([array.data, bytes(-len(array) % _ALIGNMENT)])
            file.flush()
            os.fsync(file.fileno())  # Or a crash could leave zeros under its name.
        unfinished.replace(path)


def _make_room(size: int, most_bytes: int) -> bool:
    files = [(path.stat(), path) for path in folder().rglob("*") if path.is_file()]
    used, disk = sum(stat.st_size for stat, _ in files), shutil.disk_usage(folder())
    excess = max(used + size - most_bytes, size + _FREE_SHARE * disk.total - disk.free)
    if excess > used:
        return False
    for stat, path in sorted(files, key=lambda pair: pair[0].st_mtime):
        if excess > 0:
            path.unlink()
            excess -= stat.st_size
    return True


@contextlib.contextmanager
def _allocating(arena: Arena, source: Callable[[int], np.ndarray]) -> Iterator[None]:
    arena.source = source
    try:
        yield
    finally:
        arena.source = None


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _identity_of(source: ModelSource) -> object:
    if source.commit:
        return source.name, source.commit, source.gguf
    root = source.folder().resolve()
    files = (
        path for kind in ("*.safetensors", "*.json", "*/*.safetensors") for path in root.glob(kind)
    )
    stats = ((str(path), path.stat()) for path in sorted(files) if path.exists())
    own = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return own, source.stamp  # The weights may be another node's.


@cache
def _packing_version() -> str:
    """The layout depends on this code, on Transformers' conversions and on the processor."""
    from cluster.kernels.cpu import (
        simd,
    )  # Every worker imports this file, and a GPU's has no Numba.

    root, digest = Path(cluster.__file__).parent, hashlib.sha256()
    for pattern in "quantization.py", "checkpoint/**/*.py", "kernels/cpu/*.py", "model/**/*.py":
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {transformers.__version__} {simd.FEATURES}"
