"""Fill the kernel cache from child processes, since the compiler never releases its memory."""

import contextlib
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from numba.core.compiler_lock import global_compiler_lock

from cluster.kernels.cpu.base import jit

_MOST_CHILDREN = 4  # Each takes as much memory as an idle worker.
_IDLE_S = 5


class _Children:
    """Each starts when it is needed, and ends once it has been idle for a while."""

    def __init__(self, on_compile: Callable[[], None]) -> None:
        self._on_compile = on_compile
        self._idle = list[tuple[subprocess.Popen[bytes], object]]()

    def compile(self, request: jit.Request) -> None:
        """What a child fails at is then compiled by the caller, who sees any error."""
        self._on_compile()
        with contextlib.suppress(OSError, TypeError):
            data, child = f"{json.dumps(_as_data(request))}\n".encode(), self._take()
            if not _has_done(child, data):
                child.communicate()
                return
            self._idle.append(spell := (child, object()))
            (timer := threading.Timer(_IDLE_S, self._retire, [spell])).daemon = True
            timer.start()

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            return self._idle.pop()[0]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe)

    def _retire(self, spell: tuple[subprocess.Popen[bytes], object]) -> None:
        with contextlib.suppress(ValueError):  # It has been taken since.
            self._idle.remove(spell)
            spell[0].communicate()


def _has_done(child: subprocess.Popen[bytes], request: bytes) -> bool:
    assert child.stdin and child.stdout
    with contextlib.suppress(OSError):
        child.stdin.write(request)
        child.stdin.flush()
    return bool(child.stdout.read(1))


def _as_data(value: object) -> object:
    """A list names a type, and then gives its fields."""
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, range):
        fields = [value.start, value.stop, value.step]
    elif isinstance(value, tuple | bytes):
        fields = list(value)
    else:
        return value
    return [type(value).__module__, type(value).__name__, *map(_as_data, fields)]


def _from_data(data: object) -> object:
    if not isinstance(data, list):
        return data
    kind, fields = _named(*data[:2]), list(map(_from_data, data[2:]))
    return kind(*([fields] if kind in (tuple, bytes) else fields))


def _named(module: str, name: str) -> Callable[..., object]:
    return getattr(importlib.import_module(module), name)


def use_children(cores: int, on_compile: Callable[[], None] = lambda: None) -> None:
    """From now on, they compile any routine that this process asks for and the cache lacks."""
    jit.delegate(_Children(on_compile).compile, min(cores, _MOST_CHILDREN))


def _serve() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    # The parent holds each request's file lock. Under this lock, none is asked for.
    with global_compiler_lock, contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            request = _from_data(json.loads(line))
            assert isinstance(request, jit.Request)
            _named(request.module, request.name)(*request.arguments)
            os.write(answers, b"\1")


if __name__ == "__main__":
    _serve()
