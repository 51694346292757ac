"""Packed weights on a CPU node's disk. A stage reads them in place of packing, or pages them.

A file has the arrays of one matrix, or of one stack of experts, in the order of their allocation,
and then a digest for each section of them. Sections are read and checked apart, by many threads.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from filelock import FileLock

from cluster.checkpoint.pinning import identity_of
from cluster.checkpoint.source import ModelSource
from cluster.disk import caches, digests
from cluster.model.loading.verdicts import Verdicts
from cluster.model.spec import StageSpec

LEAST_BYTES = 1 << 16  # A smaller matrix is packed sooner than its file is opened.
_FREE_SHARE = 0.1  # Of the disk, which the cache leaves to others.
_PIECE_BYTES = 1 << 20  # It is still in the processor's cache when it is hashed.


class Span(NamedTuple):
    offset: int  # In the file.
    memory: np.ndarray


Section = Sequence[Span]


class CacheFile:
    def __init__(self, path: Path, size: int, sections: Sequence[Section]) -> None:
        """The arrays take `size` bytes of it."""
        self.path, self._size, self._sections = path, size, sections
        self.nbytes = size + len(sections) * digests.DIGEST_BYTES

    def read(self, index: int, is_mapped: bool = False) -> bool:
        """Fill a section's memory, unless it is mapped. False unless it is as it was written."""

        def filled(file: int) -> Iterator[np.ndarray]:
            for offset, memory in _pieces(self._sections[index]):
                if not is_mapped:
                    os.preadv(file, [memory.data], offset)
                yield memory

        with contextlib.suppress(OSError), self.path.open("rb", 0) as file:
            if os.fstat(file.fileno()).st_size == self.nbytes:
                at = self._size + index * digests.DIGEST_BYTES
                stored = os.pread(file.fileno(), digests.DIGEST_BYTES, at)
                return stored == self._seal(index, filled(file.fileno()))
        return False

    def write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            with (unfinished := Path(scratch, "file")).open("wb") as file:
                for index, section in enumerate(self._sections):
                    seal = self._seal(index, (piece.memory for piece in _pieces(section)))
                    ending = self._size + index * len(seal), np.frombuffer(seal, np.uint8)
                    for offset, memory in *section, ending:
                        file.seek(offset)
                        file.write(memory.data)
                    file.flush()
                    os.fsync(file.fileno())  # Or unwritten pages would pile up in memory.
            unfinished.replace(self.path)

    def _seal(self, index: int, pieces: Iterable[np.ndarray]) -> bytes:
        each = (digests.of_bytes(piece.data) for piece in pieces)
        return caches.seal(self.path, index.to_bytes(8), *each)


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
        self.most_bytes, self.resident_bytes = most_bytes, resident_bytes
        self._began_ns = time.time_ns()
        self.unsaved: list[CacheFile] = []

    def path(self, key: object) -> Path:
        return folder() / digests.of_values(self._identity, key)

    def verdicts(self, spec: StageSpec) -> Verdicts:
        """They are kept apart, and whatever the size of the weights."""
        _, *settings = spec
        return Verdicts(folder().with_name("trials") / self.path(settings).name)

    def save(self, goes_on: Callable[[], bool]) -> None:
        """Write what was packed, if it all fits. Files that were used least lately make room."""
        unsaved, self.unsaved = self.unsaved[::-1], []
        if not 0 < (size := sum(file.nbytes for file in unsaved)) <= self.most_bytes:
            return
        with contextlib.suppress(OSError):  # Nothing depends on the cache.
            folder().mkdir(parents=True, exist_ok=True)
            with FileLock(folder().with_suffix(".lock")):
                has_room = self._make_room(size)
                while has_room and unsaved and goes_on():
                    unsaved.pop().write()

    def _make_room(self, size: int) -> bool:
        """Stages that start together would otherwise evict each other's files at every start."""
        used, disk = caches.size_of(folder()), shutil.disk_usage(folder())
        excess = max(used + size - self.most_bytes, size + _FREE_SHARE * disk.total - disk.free)
        idle = (path for path in folder().iterdir() if caches.last_used(path) < self._began_ns)
        return caches.evict(idle, excess)


def has(path: Path) -> bool:
    """Asking counts as a use."""
    caches.mark_used(path)
    return os.path.exists(path)


def mapped(path: Path) -> np.ndarray:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError, RuntimeError):
        # Torch's mapping keeps no descriptor open, and a stage may have thousands.
        return torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
    return np.empty(0, np.uint8)


def _pieces(section: Section) -> Iterator[Span]:
    for offset, memory in section:
        for start in range(0, len(memory), _PIECE_BYTES):
            yield Span(offset + start, memory[start : start + _PIECE_BYTES])


def _packing_version() -> str:
    """The layout depends on this code, on Transformers' conversions and on the processor."""
    from cluster.kernels.cpu.base import simd

    libraries = transformers.__version__, torch.__version__
    return f"{digests.of_code('**/*.py')} {libraries} {simd.FEATURES}"
