"""Fork Ray's workers from one process that has imported their libraries, which takes seconds.

The raylet runs this file in place of a worker. That hands its command line to the server and ends.
So this file imports only the standard library.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

USUAL = "STAGECOACH_SETUP_WORKER"  # The raylet needs this variable: Ray's own script for a worker.
STAND_IN = "--stand-in"
_SOCKET = "STAGECOACH_FORK_SERVER"
_SERVE, _CONTEXT, _LANGUAGE = "--serve", "--serialized-runtime-env-context=", "--language="
_STOPS, _STREAMS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}, [0, 1, 2]
_CUDA_NOT_INITIALIZED = 3


def start(
    folder: Path, modules: Sequence[str], environment: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    """Returns the server, which ends with this process, and the variables that its callers need."""
    path = str(folder / "fork")
    # Ray gives its workers this too. Threads that an import started would not be in a fork.
    own = {"OMP_NUM_THREADS": "1", **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    with socket.socket(socket.AF_UNIX) as listener, (folder / "fork.log").open("wb") as log:
        listener.bind(path)
        listener.listen()
        command = [sys.executable, "-P", __file__, _SERVE, str(listener.fileno()), *modules]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        server = subprocess.Popen(command, env=own, pass_fds=[listener.fileno()], **streams)
    return server, {_SOCKET: path}


def python_m(module: str) -> list[str]:
    """A command like `python -m module`, but forked if its variables name a server that runs.

    The fork has the command's streams, and each ends when the other does.
    """
    return [sys.executable, "-P", __file__, STAND_IN, module]


def _serve(listener: socket.socket, modules: Sequence[str]) -> socket.socket | None:
    """Returns in each fork with its caller, and in the server once its input is closed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # As Ray's are.
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    if _has_started_cuda():
        sys.exit("An import started CUDA, which a fork could not use. Nothing will be forked.")
    gc.freeze()  # A collection would write to every object, and so copy their pages.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener, selectors.PollSelector() as selector:
        for source in listener, sys.stdin:
            selector.register(source, selectors.EVENT_READ)
        while all(key.fileobj is listener for key, _ in selector.select()):
            caller = listener.accept()[0]
            if not os.fork():
                return caller
            caller.close()
    return None


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED


def _run_fork(caller: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(caller, 1, len(_STREAMS))[1]
    with caller.makefile("rb") as stream:
        request = json.loads(stream.readline())
    caller.sendall(b"\1")  # This fails if the caller was killed while it waited.
    if request["leads_group"]:  # The raylet kills a worker's whole group.
        os.setpgid(0, 0)
    for number, given in enumerate(streams or [os.open(os.devnull, os.O_RDONLY)]):
        os.dup2(given, number)
        os.close(given)
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    if not streams:
        caller.close()
        if request["takes_signals"]:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    threading.Thread(target=_end_with, args=[caller], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    sys.modules.pop(sys.argv[0], None)  # It was imported only for what it imports.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _end_with(caller: socket.socket) -> None:
    with contextlib.suppress(OSError):
        caller.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


def _forked(arguments: list[str], stays: bool = False) -> bool:
    """If this process `stays`, the fork gets its streams, and this returns once that has ended."""
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "leads_group": os.getpgrp() == os.getpid(),
        "takes_signals": signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }
    is_forked = False
    with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as sock:
        sock.connect(os.environ[_SOCKET])
        socket.send_fds(sock, [b"\1"], _STREAMS if stays else [])
        sock.sendall(json.dumps(request).encode() + b"\n")
        is_forked = bool(sock.recv(1))
        sock.recv(1)
    return is_forked


def _forked_worker(arguments: list[str]) -> bool:
    """Not one with a runtime environment, which must be in place before its imports."""
    contexts = [json.loads(a.removeprefix(_CONTEXT)) for a in arguments if a.startswith(_CONTEXT)]
    has_own = any(v and v != sys.executable for context in contexts for v in context.values())
    if has_own or not arguments[0].endswith(".py"):
        return False
    return _forked([one for one in arguments if not one.startswith((_CONTEXT, _LANGUAGE))])


if __name__ == "__main__":
    if sys.argv[1] == _SERVE:
        if asker := _serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:]):
            _run_fork(asker)
    elif sys.argv[1] == STAND_IN:
        if not _forked(sys.argv[2:], stays=True):
            os.execv(sys.executable, [sys.executable, "-m", *sys.argv[2:]])
    elif not _forked_worker(sys.argv[1:]):
        os.execv(sys.executable, [sys.executable, os.environ[USUAL], *sys.argv[1:]])
