"""The weights that a node has copied from others, on its disk: a file for each tensor."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cluster.disk import caches, digests
from cluster.disk.memo import Stamp, Version
from cluster.errors import ModelError, PipelineError, os_errors_as

CHUNK_BYTES = 4 << 20
_SPARE_BYTES = 256 << 20  # Of the disk.


class PeerError(PipelineError):
    """That node cannot give the bytes. Another may."""


class Span(NamedTuple):
    filename: str
    offset: int
    nbytes: int

    def chunks(self) -> Iterator["Span"]:
        for start in range(0, self.nbytes, CHUNK_BYTES):
            yield Span(self.filename, self.offset + start, min(CHUNK_BYTES, self.nbytes - start))


# A chunk, and the CRC-32 of what an interrupted copy left in its place, if anything.
Wanted = tuple[Span, int | None]
# For each chunk in turn: its CRC-32, and its bytes unless we have them.
Fetch = Callable[[Iterable[Wanted]], Iterable[tuple[int, bytes | None]]]


def answer(version: Version, chunk: Span, theirs: int | None) -> tuple[int, bytes | None]:
    """The other side of a `Fetch`."""
    with version.open() as file:
        data = os.pread(file.fileno(), min(chunk.nbytes, CHUNK_BYTES), chunk.offset)
    return (crc32 := zlib.crc32(data)), None if crc32 == theirs else data


def receive(span: Span, path: Path, fetch: Fetch, on_progress: Callable[[int], None]) -> str:
    """Only chunks that `path` lacks are sent. Returns the file's digest."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:

        def wanted(chunk: Span) -> Wanted:
            have = os.pread(file.fileno(), chunk.nbytes, chunk.offset - span.offset)
            return chunk, zlib.crc32(have) if len(have) == chunk.nbytes else None

        answers = fetch(map(wanted, span.chunks()))
        for (_, offset, size), (crc32, data) in zip(span.chunks(), answers, strict=True):
            if data is not None:
                if (len(data), zlib.crc32(data)) != (size, crc32):
                    raise PeerError(f"{span.filename} arrived damaged or truncated")
                if os.pwrite(file.fileno(), data, offset - span.offset) < size:
                    raise ModelError(f"cannot write {path}: the disk is full")
            on_progress(offset - span.offset + size)
        file.truncate(span.nbytes)
        os.fsync(file.fileno())
        return digests.of_file(file.fileno())


class Copies:
    """Of one model. Stages on one node share the files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, span: Span) -> Path:
        return self._folder / digests.of_values(*span)

    def get(self, span: Span) -> Version | None:
        """None unless the copy is there, and no byte of it has changed since it was made."""
        if digest := caches.read((path := self.path(span)).with_suffix(".digest")):
            with contextlib.suppress(ModelError), Version(path).open() as file:
                if digests.of_file(file.fileno()) == digest.decode():
                    caches.mark_used(self._folder)
                    return Version(path, Stamp.of(file))
        return None

    def make_room(self, spans: Iterable[Span]) -> None:
        """Other models' copies are removed if need be."""
        needed = sum(span.nbytes for span in spans if not self.path(span).exists()) + _SPARE_BYTES
        with self._writing():
            caches.mark_used(self._folder)
            others, disk = set(self._folder.parent.iterdir()), shutil.disk_usage(self._folder)
            if not caches.evict(others - {self._folder}, needed - disk.free):
                raise ModelError(
                    f"its copy of the weights needs {needed:,} bytes in {self._folder.parent}, "
                    f"which has {disk.free:,} free: make room, or set XDG_CACHE_HOME"
                )

    def copy(self, span: Span, fetch: Fetch, on_progress: Callable[[int], None]) -> Version:
        """Goes on from a copy that stopped or was damaged. `on_progress` gets the bytes done."""
        with self._writing():
            if found := self.get(span):  # Another stage was first.
                return found
            unfinished = (path := self.path(span)).with_suffix(".partial")
            with contextlib.suppress(FileNotFoundError):
                path.rename(unfinished)
            digest = receive(span, unfinished, fetch, on_progress)
            caches.write(path.with_suffix(".digest"), digest.encode())
            return Version(unfinished.rename(path))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with os_errors_as(ModelError, f"cannot write in {self._folder}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                yield
