"""The weights that a node has copied from others, on its disk: a file for each tensor."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from cluster.checkpoint.identity import Identity
from cluster.checkpoint.tensor_file import Form, read_header
from cluster.disk import caches, digests
from cluster.disk.memo import Stamp, Version
from cluster.errors import ModelError, PipelineError, os_errors_as

CHUNK_BYTES = 4 << 20
SPARE_BYTES = 256 << 20  # Of the disk, after a stage's copies.
_RESERVE_SHARE, _MOST_RESERVE_BYTES = 0.1, 20 * 10**9  # After copies that no stage needs yet.
_IN_USE_S = 600  # A served model's copies are marked as used more often than this.
_KEPT_HEADERS = 2048

# Each tensor's form and offset in a safetensors file.
Header = dict[str, tuple[Form, int]]


class PeerError(PipelineError):
    """That node cannot give the bytes. Another may."""


class Span(NamedTuple):
    filename: str
    offset: int
    nbytes: int

    @property
    def name(self) -> str:
        """Of its copy."""
        return digests.of_values(*self)

    def chunks(self, size: int) -> Iterator["Span"]:
        for start in range(0, self.nbytes, size):
            yield Span(self.filename, self.offset + start, min(size, self.nbytes - start))


# A chunk, and the CRC-32 of what an interrupted copy left in its place, if anything.
Wanted = tuple[Span, int | None]
# For each chunk in turn: its CRC-32, and its bytes unless we have them.
Fetch = Callable[[Iterable[Wanted]], Iterable[tuple[int, bytes | bytearray | None]]]


def answer(version: Version, chunk: Span, theirs: int | None) -> tuple[int, bytes | None]:
    """The other side of a `Fetch`."""
    with version.open() as file:
        data = os.pread(file.fileno(), min(chunk.nbytes, CHUNK_BYTES), chunk.offset)
    return (crc32 := zlib.crc32(data)), None if crc32 == theirs else data


def _receive(
    span: Span, path: Path, fetch: Fetch, on_progress: Callable[[int], None], chunk_bytes: int
) -> str:
    """Only chunks that `path` lacks are sent. Returns the file's digest."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:

        def wanted(chunk: Span) -> Wanted:
            have = os.pread(file.fileno(), chunk.nbytes, chunk.offset - span.offset)
            return chunk, zlib.crc32(have) if len(have) == chunk.nbytes else None

        answers = fetch(map(wanted, span.chunks(chunk_bytes)))
        for (_, offset, size), (crc32, data) in zip(span.chunks(chunk_bytes), answers, strict=True):
            if data is not None:
                if (len(data), zlib.crc32(data)) != (size, crc32):
                    raise PeerError(f"{span.filename} arrived damaged or truncated")
                if os.pwrite(file.fileno(), data, offset - span.offset) < size:
                    raise ModelError(f"cannot write {path}: the disk is full")
            on_progress(offset - span.offset + size)
        file.truncate(span.nbytes)
        os.fsync(file.fileno())
        return digests.of_file(file.fileno())


class Room(NamedTuple):
    free_bytes: int  # With what the copies of models that are no longer served take.
    reserve_bytes: int  # Copies that no stage needs yet leave this free.


class Copies:
    """Of one model. Stages on one node share the files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, identity: Identity) -> "Copies":
        return cls(caches.folder("copies") / identity.weights_digest)

    def path(self, span: Span) -> Path:
        return self.folder / span.name

    def names(self) -> set[str]:
        """Of the copies that nothing has written to since they were checked. None is read."""
        found = set()
        for digest in self.folder.glob("*.digest"):
            with contextlib.suppress(OSError):
                if digest.with_suffix("").stat().st_ctime_ns <= digest.stat().st_mtime_ns:
                    found.add(digest.stem)
        return found

    def get(self, span: Span) -> Version | None:
        """None unless the copy is there, and no byte of it has changed since it was made."""
        if digest := caches.read(note := (path := self.path(span)).with_suffix(".digest")):
            with contextlib.suppress(ModelError), Version(path).open() as file:
                if digests.of_file(file.fileno()) == digest.decode():
                    caches.mark_used(self.folder)
                    return Version(path, Stamp.of(file))
        with contextlib.suppress(OSError):
            os.utime(note, (0, 0))  # So that `names` leaves it out.
        return None

    def make_room(
        self, needed: Iterable[Span], missing: Iterable[Span], is_elsewhere: Callable[[], bool]
    ) -> None:
        """For a stage. If need be it removes the copies of models that are no longer served.

        Then go this model's that are not `needed`, if its files are elsewhere, and last any other.
        """
        nbytes = sum(span.nbytes for span in missing) + SPARE_BYTES
        with self._writing():
            caches.mark_used(self.folder)
            free = shutil.disk_usage(self.folder).free
            if caches.evict(self._unused(), nbytes - free):
                return
            kept = {"lock", *(span.name for span in needed)}
            own = {path for path in self.folder.iterdir() if path.stem not in kept}
            own = own if own and is_elsewhere() else set()
            choices = own.union(self._unused()), own | self._others()
            if not any(caches.evict(entries, nbytes - free) for entries in choices):
                raise ModelError(
                    f"its copy of the weights needs {nbytes:,} bytes in {self.folder.parent}, "
                    f"which has {free:,} free: make room, or set XDG_CACHE_HOME"
                )

    def room(self) -> Room:
        """It is 0 on a disk that cannot be written. It also marks the model as served."""
        try:
            free, reserve = self._disk()
        except ModelError:
            return Room(0, 0)
        return Room(free + sum(map(caches.size_of, self._unused())), reserve)

    def make_spare_room(self, span: Span) -> None:
        """For a copy that no stage needs yet. No served model loses anything to it."""
        free, reserve = self._disk()
        begun = caches.size_of(self.path(span).with_suffix(".partial"))
        if not caches.evict(self._unused(), span.nbytes - begun + reserve - free):
            raise ModelError(f"{self.folder.parent} has no room beyond its reserve")

    def copy(
        self, span: Span, fetch: Fetch, on_progress: Callable[[int], None], chunk_bytes: int
    ) -> Version:
        """Goes on from a copy that stopped or was damaged. `on_progress` gets the bytes done."""
        with self._writing():
            if found := self.get(span):  # Another stage was first.
                return found
            unfinished = (path := self.path(span)).with_suffix(".partial")
            with contextlib.suppress(FileNotFoundError):
                path.rename(unfinished)
            digest = _receive(span, unfinished, fetch, on_progress, chunk_bytes)
            unfinished.rename(path)
            caches.write(path.with_suffix(".digest"), digest.encode())
            return Version(path)

    def _disk(self) -> tuple[int, int]:
        with os_errors_as(ModelError, f"cannot write in {self.folder}"):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            caches.mark_used(self.folder)
            disk = shutil.disk_usage(self.folder)
        reserve = min(int(_RESERVE_SHARE * disk.total), _MOST_RESERVE_BYTES)
        return disk.free, max(reserve, SPARE_BYTES)

    def _others(self) -> set[Path]:
        return set(self.folder.parent.glob("*")) - {self.folder}

    def _unused(self) -> list[Path]:
        """This model's folder has just been marked, by the same clock as the others."""
        since_ns = caches.last_used(self.folder) - _IN_USE_S * 10**9
        return [folder for folder in self._others() if caches.last_used(folder) < since_ns]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with os_errors_as(ModelError, f"cannot write in {self.folder}"):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                yield


def header_of(file: Version) -> Header:
    return {name: (tensor.form, tensor.offset) for name, tensor in read_header(file).items()}


def header_name(identity: Identity, filename: str) -> str:
    return digests.of_values(identity.weights_digest, filename)


def header_names() -> set[str]:
    """Of those that this node has kept, of any model."""
    return {path.name for path in caches.folder("headers").glob("*")}


def kept_header(identity: Identity, filename: str) -> Header | None:
    stored = caches.read(caches.folder("headers") / header_name(identity, filename))
    return msgspec.msgpack.decode(stored, type=Header) if stored else None


def keep_header(identity: Identity, filename: str, header: Header) -> None:
    folder = caches.folder("headers")
    caches.write(folder / header_name(identity, filename), msgspec.msgpack.encode(header))
    caches.keep_latest(folder.glob("*"), _KEPT_HEADERS)
