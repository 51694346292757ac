"""What a node has copied from others, on its disk: a file for each tensor, and the small files."""

import contextlib
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cluster.errors import ModelError, PipelineError

CHUNK_BYTES = 4 << 20
_SPARE_BYTES = 256 << 20  # Of the disk.


class PeerError(PipelineError):
    """That node cannot give the bytes. Another may."""


class Span(NamedTuple):
    filename: str
    offset: int
    nbytes: int


# A chunk, and the CRC-32 of what an interrupted copy left in its place, if anything.
Wanted = tuple[Span, int | None]
# For each chunk in turn: its CRC-32, and its bytes unless we have them.
Fetch = Callable[[Iterable[Wanted]], Iterable[tuple[int, bytes | None]]]


def answer(path: Path, chunk: Span, theirs: int | None) -> tuple[int, bytes | None]:
    """The other side of a `Fetch`."""
    with path.open("rb") as file:
        data = os.pread(file.fileno(), min(chunk.nbytes, CHUNK_BYTES), chunk.offset)
    return (crc32 := zlib.crc32(data)), None if crc32 == theirs else data


class Copies:
    """A file has its name only once it is whole and checked. Stages on one node share the files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, span: Span) -> Path:
        return self._folder / hashlib.sha256(repr(tuple(span)).encode()).hexdigest()[:32]

    def make_room(self, spans: Iterable[Span]) -> None:
        """Other models' copies are removed if need be, the least recently used first."""
        needed = sum(span.nbytes for span in spans if not self.path(span).exists())
        with self._writing():
            os.utime(self._folder)
            others = sorted(
                set(self._folder.parent.iterdir()) - {self._folder}, key=os.path.getmtime
            )
            while needed and (free := shutil.disk_usage(self._folder).free) < needed + _SPARE_BYTES:
                if not others:
                    raise ModelError(
                        f"its copy of the weights needs {needed + _SPARE_BYTES:,} bytes in "
                        f"{self._folder.parent}, which has {free:,} free: make room, or set "
                        "XDG_CACHE_HOME"
                    )
                shutil.rmtree(others.pop(0), ignore_errors=True)

    def copy(self, span: Span, fetch: Fetch, on_progress: Callable[[int], None]) -> Path:
        """Goes on from where an earlier copy stopped. `on_progress` is given the bytes done."""
        with self._writing():
            if (path := self.path(span)).exists():
                return path
            partial = path.with_suffix(".partial")
            with open(os.open(partial, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
                starts = range(0, span.nbytes, CHUNK_BYTES)

                def wanted(start: int) -> Wanted:
                    size = min(CHUNK_BYTES, span.nbytes - start)
                    have = os.pread(file.fileno(), size, start)
                    chunk = Span(span.filename, span.offset + start, size)
                    return chunk, zlib.crc32(have) if len(have) == size else None

                for start, (crc32, data) in zip(starts, fetch(map(wanted, starts)), strict=True):
                    size = min(CHUNK_BYTES, span.nbytes - start)
                    if data is not None:
                        if (len(data), zlib.crc32(data)) != (size, crc32):
                            raise PeerError(f"{span.filename} arrived damaged or truncated")
                        if os.pwrite(file.fileno(), data, start) < size:
                            raise ModelError(f"cannot write {partial}: the disk is full")
                    on_progress(start + size)
                os.fsync(file.fileno())
            return partial.rename(path)

    def keep_small_files(self, target: Path, copied: dict[str, Path]) -> None:
        """Gather them under their own names, as one step."""
        with self._writing():
            if target.exists():
                return
            for name, path in copied.items():
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise PeerError(f"{name!r:.100} is not the name of a model's file")
                (place := target.with_suffix(".partial") / name).parent.mkdir(
                    exist_ok=True, parents=True
                )
                shutil.copyfile(path, place)
            target.with_suffix(".partial").rename(target)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                yield
        except OSError as error:
            raise ModelError(f"cannot write in {self._folder}: {error.strerror}") from error
