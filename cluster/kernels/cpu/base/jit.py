"""Compile kernels once, and keep them on disk.

Nothing lists the routines that a model needs. Each is compiled when it is first asked for, by one
of the processes that share the cache, which may hand that work to a child (`precompile.py`).
"""

import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, TypeVarTuple, cast

import numba
import numpy as np
from filelock import FileLock, Timeout
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target

from cluster.disk import caches, digests
from cluster.scratch import scratch_folder

_Args = TypeVarTuple("_Args")
_ONLY_LOADS, _IS_AHEAD = ContextVar("only_loads", default=False), ContextVar("ahead", default=False)
_PENDING = cast(CFunc, SimpleNamespace(address=0))


class Request(NamedTuple):
    """A function that compiles a routine, and its arguments."""

    module: str
    name: str
    arguments: tuple[object, ...]


class _MissError(Exception):
    pass


_delegate: Callable[[Request], None] | None = None
_turns = threading.Semaphore()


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
                for path in folder.iterdir():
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

    def load(self, key: object) -> object:
        if (found := super().load(key)) is None and _ONLY_LOADS.get():
            raise _MissError
        return found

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


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _obtained(function: Callable, build: Callable[[*_Args], CFunc], *arguments: *_Args) -> CFunc:
    """What `build` loads from the cache, once that has it."""
    if global_compiler_lock.is_locked():  # It is a part of another, for which the lock is held.
        return build(*arguments)
    with suppress(_MissError), global_compiler_lock, _setting(_ONLY_LOADS):
        return build(*arguments)
    request = Request(function.__module__, function.__name__, arguments)
    lock = FileLock(cache_folder() / f"{digests.of_values(request)}.lock")
    # Stages that start together each take what no other has begun.
    with _turns, suppress(Timeout), lock.acquire(0):
        with suppress(_MissError), global_compiler_lock, _setting(_ONLY_LOADS):
            return build(*arguments)
        if _delegate:
            _delegate(request)
        with global_compiler_lock:
            return build(*arguments)
    with lock:
        pass
    return _obtained(function, build, *arguments)


def delegate(compile_one: Callable[[Request], None], at_once: int) -> None:
    """`compile_one` is to put what is missing in the cache."""
    global _delegate, _turns
    _delegate, _turns = compile_one, threading.Semaphore(at_once)


def ahead() -> AbstractContextManager[None]:
    """Routines that are asked for under it are only begun, and their addresses may be 0."""
    return _setting(_IS_AHEAD)


def prepare() -> None:
    """Numba's own imports, which it leaves until its first kernel."""
    cpu_target.target_context.refresh()
    numba.typeof(np.empty(0))


def kernel() -> Callable[[Callable], Dispatcher]:
    """`numba.njit` with the disk cache. Releases the GIL, so a busy stage still answers calls."""

    def decorate(function: Callable) -> Dispatcher:
        jit = numba.njit(cache=True, nogil=True, error_model="numpy")
        with cached():
            return jit(function)

    return decorate


def compiled_once(make: Callable[[*_Args], CFunc]) -> Callable[[*_Args], CFunc]:
    """For a module's function that compiles a routine. It takes numbers, tuples or dataclasses."""
    made, begun = dict[tuple[*_Args], CFunc](), set[tuple[*_Args]]()

    def build(*arguments: *_Args) -> CFunc:
        if arguments not in made:
            made[arguments] = make(*arguments)
        return made[arguments]

    @wraps(make)
    def routine(*arguments: *_Args) -> CFunc:
        if arguments in made:
            return made[arguments]
        if not _IS_AHEAD.get():
            return _obtained(make, build, *arguments)
        if _delegate and arguments not in begun:
            begun.add(arguments)
            threading.Thread(target=_obtained, args=(make, build, *arguments), daemon=True).start()
        return _PENDING

    return routine


def helper() -> Callable[[Callable], Dispatcher]:
    """For a function that only kernels call. It compiles sooner, and is cached inside them."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


def use_threads(threads: int) -> int:
    """How many of so many threads this process has cores for."""
    return min(threads, numba.config.NUMBA_NUM_THREADS)
