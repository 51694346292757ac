"""Compile kernels once, and keep them on disk."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from filelock import FileLock
from numba.core.caching import UserProvidedCacheLocator

from cluster import messages
from cluster.scratch import scratch_folder


@cache
def cache_folder() -> Path:
    """Named by a hash of all kernel sources, since Numba misses changes to a kernel's callees."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(messages.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("stagecoach")
    folder = Path(root, "kernels", digest)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _writable_copy(folder)
    return folder


def _writable_copy(folder: Path) -> Path:
    """One for all of this user's processes, with whatever the read-only cache has."""
    copy = scratch_folder() / f"kernels-{folder.name}"
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            copy.mkdir()
            with suppress(OSError):
                for path in sorted(folder.iterdir(), key=lambda p: p.name.startswith("done")):
                    shutil.copyfile(path, copy / path.name)
    return copy


class Locator(UserProvidedCacheLocator):
    """Numba keys its cache by source path, so it would recompile for every Ray job."""

    @classmethod
    def from_function(cls, function: Any, path: str) -> "Locator":
        return cls(function, path)

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return cache_folder().name


@contextmanager
def cached() -> Iterator[None]:
    previous = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with the disk cache. Releases the GIL, so a busy stage still answers calls."""

    def decorate(function: Callable[..., Any]) -> Any:
        with cached():
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)

    return decorate


def helper() -> Callable[[Callable[..., Any]], Any]:
    """For a function that only kernels call. It compiles sooner, and is cached inside them."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def use_threads(threads: int) -> int:
    """Size the calling thread's pool, and return how many threads it really has."""
    threads = min(threads, numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    return threads
