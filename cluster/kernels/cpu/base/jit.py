"""Compile kernels once, and keep them on disk."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVarTuple

import numba
from filelock import FileLock
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher

from cluster.disk import caches, digests
from cluster.scratch import scratch_folder

_Args = TypeVarTuple("_Args")


@cache
def cache_folder() -> Path:
    """Named by a hash of all kernel sources, since Numba misses changes to a kernel's callees."""
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or caches.folder(""))
    sources = "kernels/cpu/**/*.py", "codecs/**/*.py", "quantization.py", "messages.py"
    folder = root / "kernels" / digests.of_code(*sources)[:16]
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


class Locator(caching.UserProvidedCacheLocator):
    """Numba keys its cache by source path, so it would recompile for every Ray job."""

    @classmethod
    def from_function(cls, function: Callable, path: str) -> "Locator":
        return cls(function, path)

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return cache_folder().name


class _CheckedFiles(caching.IndexDataCacheFile):
    """Numba would fail on a damaged file at every start, or run it. This makes it a miss."""

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (written := io.BytesIO())
        caches.write(Path(path), written.getvalue())  # Numba's reader ignores what this adds.

    def _load_index(self) -> dict[object, str]:
        return super()._load_index() if caches.read(Path(self._index_path)) else {}

    def _load_data(self, name: str) -> object:
        return super()._load_data(name) if caches.read(Path(self._data_path(name))) else None


@contextmanager
def cached() -> Iterator[None]:
    previous = numba.config.CACHE_LOCATOR_CLASSES, caching.IndexDataCacheFile
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
    caching.IndexDataCacheFile = _CheckedFiles
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES, caching.IndexDataCacheFile = previous


def kernel(parallel: bool = False) -> Callable[[Callable], Dispatcher]:
    """`numba.njit` with the disk cache. Releases the GIL, so a busy stage still answers calls."""

    def decorate(function: Callable) -> Dispatcher:
        with cached():
            return numba.njit(cache=True, nogil=True, error_model="numpy", parallel=parallel)(
                function
            )

    return decorate


def compiled_once(make: Callable[[*_Args], CFunc]) -> Callable[[*_Args], CFunc]:
    """For a module's function that compiles a routine. Its arguments must pickle."""
    return cache(make)


def helper() -> Callable[[Callable], Dispatcher]:
    """For a function that only kernels call. It compiles sooner, and is cached inside them."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def use_threads(threads: int) -> int:
    """Size the calling thread's pool, and return how many threads it really has."""
    threads = min(threads, numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    return threads
