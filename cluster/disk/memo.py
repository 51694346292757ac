"""What a file holds. A large one is read once, and its digest is remembered until it changes."""

import contextlib
import os
import time
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from cluster.disk import caches, digests
from cluster.disk.digests import Algorithm, OnProgress
from cluster.errors import ModelError, os_errors_as
from cluster.scratch import scratch_folder

LEAST_BYTES = 4 << 20  # A smaller file is read sooner than its digest is looked up.
_KEPT = 4096
_SAMPLE_BYTES = 4096
_TICK_S, _COARSE_TICK_S = 0.02, 2  # Of a file system's clock.
_POLL_S = 0.2


class Content(NamedTuple):
    size: int
    digest: str
    algorithm: Algorithm = "xxh3"


class Stamp(NamedTuple):
    """Any write changes `changed_ns`, which no program can set back, unlike `modified_ns`."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Stamp":
        found = os.fstat(file.fileno())
        return cls(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Version(NamedTuple):
    """A file as it was at one time. Without a stamp, as it is when it is read."""

    path: Path
    stamp: Stamp | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """Use nothing that was read until this has ended without an error."""
        with os_errors_as(ModelError, f"cannot read {self.path}"), self.path.open("rb") as file:
            stamp = self.stamp or Stamp.of(file)
            yield file
            if Stamp.of(file) != stamp:
                raise ModelError(f"{self.path} was changed while it was being read")


def key_of(path: Path) -> str:
    """It changes whenever the file does, and takes no time to find."""
    with Version(path).open() as file:
        return _key(path, file)


def content_of(
    path: Path, algorithm: Algorithm = "xxh3", on_progress: OnProgress = lambda *_: None
) -> tuple[Content, Version]:
    """`on_progress` is called only if the file must be read."""
    with Version(path).open() as file:
        stamp = Stamp.of(file)
        if stamp.size < LEAST_BYTES:
            _settle(stamp)
            digest = digests.of_file(file.fileno(), algorithm, on_progress)
        else:
            digest = _remembered(Version(path, stamp), file, algorithm, on_progress)
    return Content(stamp.size, digest, algorithm), Version(path, stamp)


def verified(path: Path, expected: Content, on_progress: OnProgress = lambda *_: None) -> Version:
    with Version(path).open() as file:
        if (size := Stamp.of(file).size) != expected.size:
            raise ModelError(
                f"{path} is truncated or altered: it has {size} bytes, not {expected.size}"
            )
    found, version = content_of(path, expected.algorithm, on_progress)
    if found != expected:
        raise ModelError(f"{path} was altered: its checksum is not the one recorded")
    return version


def remember(path: Path, file: BinaryIO, algorithm: Algorithm, digest: str) -> None:
    """For a file that the caller has just written and read back."""
    os.fsync(file.fileno())
    _settle(Stamp.of(file))
    caches.write(caches.folder("digests") / f"{_key(path, file)}-{algorithm}", digest.encode())


def _key(path: Path, file: BinaryIO) -> str:
    # FAT and some images keep no time of change. There, samples tell one model from another.
    stamp = Stamp.of(file)
    starts = 0, stamp.size // 2, max(0, stamp.size - _SAMPLE_BYTES)
    samples = [os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts]
    return digests.of_values(os.path.realpath(path), tuple(stamp), samples)


def _remembered(
    version: Version, file: BinaryIO, algorithm: Algorithm, on_progress: OnProgress
) -> str:
    assert version.stamp
    name = f"{_key(version.path, file)}-{algorithm}"
    if known := caches.read(caches.folder("digests") / name):
        return known.decode()
    entry = _writable_folder() / name
    with _alone(entry.with_suffix(".lock"), on_progress):
        if known := caches.read(entry):
            return known.decode()
        _settle(version.stamp)
        with contextlib.suppress(OSError):  # Or a power cut could lose the data alone.
            os.fsync(file.fileno())
        digest = digests.of_file(file.fileno(), algorithm, on_progress)
        if Stamp.of(file) == version.stamp:
            caches.write(entry, digest.encode())
    caches.keep_latest(entry.parent.iterdir(), _KEPT)
    return digest


def _settle(stamp: Stamp) -> None:
    """A write in the same tick as the last one would leave the stamp as it is."""
    tick_s = _TICK_S if stamp.changed_ns % 10**9 else _COARSE_TICK_S
    if 0 < (left_s := stamp.changed_ns / 1e9 + tick_s - time.time()) <= tick_s:
        time.sleep(left_s)


def _writable_folder() -> Path:
    with contextlib.suppress(OSError):
        (folder := caches.folder("digests")).mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    (folder := scratch_folder() / "digests").mkdir(exist_ok=True)
    return folder


@contextlib.contextmanager
def _alone(path: Path, on_progress: OnProgress) -> Iterator[None]:
    """A node's stages start together, and one of them reads the file for all."""
    lock = FileLock(path)
    with contextlib.suppress(OSError):  # On a full disk, each reads it.
        while not lock.is_locked:
            try:
                lock.acquire(_POLL_S)
            except Timeout:
                on_progress(0, 0)
    try:
        yield
    finally:
        lock.release()
