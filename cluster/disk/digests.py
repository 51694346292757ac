"""Digests that name and check what is on disk. They guard against accidents, not forgery."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Literal

# Called with the bytes done and the total bytes.
OnProgress = Callable[[int, int], None]
# XXH3 outruns any disk. The Hub publishes SHA-256, and shard folders store CRC-32.
Algorithm = Literal["xxh3", "sha256", "crc32"]

DIGEST_BYTES = 16
# Pieces are hashed apart, and then blocks of them, so these sizes are part of every digest.
_BLOCK_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20  # It is still in the processor's cache when it is hashed.
_THREADS = 8


def of_bytes(*pieces: bytes | memoryview) -> bytes:
    import xxhash  # Here, so that a stage runs on a machine without it.

    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def of_values(*values: object) -> str:
    """A name for values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[: 2 * DIGEST_BYTES]


@cache
def of_code(*patterns: str) -> str:
    """Of those files of the `cluster` package."""
    root = Path(__file__).parents[1]
    return of_values(*(p.read_bytes() for pattern in patterns for p in sorted(root.glob(pattern))))


def of_file(
    descriptor: int, algorithm: Algorithm = "xxh3", on_progress: OnProgress = lambda *_: None
) -> str:
    """Reads every byte. The result is in hexadecimal."""
    size = os.fstat(descriptor).st_size
    if algorithm == "xxh3":
        return of_bytes(*_block_digests(descriptor, size, on_progress)).hex()
    sha256, crc32 = hashlib.sha256(), 0
    for start in range(0, size, _BLOCK_BYTES):
        for piece in _pieces(descriptor, size, start):
            if algorithm == "sha256":
                sha256.update(piece)
            else:
                crc32 = zlib.crc32(piece, crc32)
        on_progress(min(start + _BLOCK_BYTES, size), size)
    return sha256.hexdigest() if algorithm == "sha256" else f"{crc32:08x}"


def _block_digests(descriptor: int, size: int, on_progress: OnProgress) -> Iterator[bytes]:
    starts, threads = range(0, size, _BLOCK_BYTES), ThreadPoolExecutor(_THREADS, "digests")
    try:
        found = (threads.map if starts[1:] else map)(partial(_of_block, descriptor, size), starts)
        for start, digest in zip(starts, found, strict=True):
            on_progress(min(start + _BLOCK_BYTES, size), size)
            yield digest
    finally:
        threads.shutdown(cancel_futures=True)


def _of_block(descriptor: int, size: int, start: int) -> bytes:
    return of_bytes(*map(of_bytes, _pieces(descriptor, size, start)))


def _pieces(descriptor: int, size: int, start: int) -> Iterator[memoryview]:
    """Of one block. Each is overwritten by the next."""
    buffer = memoryview(bytearray(min(_PIECE_BYTES, size)))
    for at in range(start, min(start + _BLOCK_BYTES, size), _PIECE_BYTES):
        piece, filled = buffer[: size - at], 0
        while filled < len(piece):  # A network's file system may give less than was asked.
            if not (count := os.preadv(descriptor, [piece[filled:]], at + filled)):
                break
            filled += count
        yield piece[:filled]
