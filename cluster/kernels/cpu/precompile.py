"""Fill the kernel cache from child processes, since the compiler never releases its memory."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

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
        with contextlib.suppress(OSError, pickle.PicklingError, AttributeError):
            data, child = pickle.dumps(request), self._take()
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
        os.write(child.stdin.fileno(), request)
    return bool(child.stdout.read(1))


def use_children(cores: int, on_compile: Callable[[], None] = lambda: None) -> None:
    """From now on, they compile whatever this process asks for that the cache lacks."""
    jit.delegate(_Children(on_compile).compile, min(cores, _MOST_CHILDREN))


def _serve() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    # The parent holds each request's file lock. Under this lock, none is asked for.
    with global_compiler_lock, contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            module, name, arguments = pickle.load(sys.stdin.buffer)
            found = getattr(importlib.import_module(module), name)
            (found.compile if isinstance(found, Dispatcher) else found)(*arguments)
            os.write(answers, b"\1")


if __name__ == "__main__":
    _serve()
