"""Fork Ray's workers from one process that has imported their libraries, which takes seconds.

The raylet runs this file in place of a worker. That hands its command line to the server and ends.
So this file imports only the standard library.
"""

import contextlib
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
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_SOCKET, _USUAL = "STAGECOACH_FORK_SERVER", "STAGECOACH_SETUP_WORKER"
_SERVE, _CONTEXT, _LANGUAGE = "--serve", "--serialized-runtime-env-context=", "--language="


def start(
    folder: Path, modules: Sequence[str], environment: Mapping[str, str], usual: str
) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    """Returns the server, which ends with this process, and the variables that the raylet needs.

    `usual` is Ray's own script for starting a worker.
    """
    path = str(folder / "fork")
    # Ray gives its workers this too. Threads that an import started would not be in a fork.
    own = {"OMP_NUM_THREADS": "1", **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    with socket.socket(socket.AF_UNIX) as listener, (folder / "fork.log").open("wb") as log:
        listener.bind(path)
        listener.listen()
        command = [sys.executable, "-P", __file__, _SERVE, str(listener.fileno()), *modules]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        server = subprocess.Popen(command, env=own, pass_fds=[listener.fileno()], **streams)
    return server, {_SOCKET: path, _USUAL: usual}


def _serve(listener: socket.socket, modules: Sequence[str]) -> dict[str, Any] | None:
    """Returns in each fork with its request, and in the server once its input is closed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # As Ray's are.
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A collection would write to every object, and so copy their pages.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener, selectors.PollSelector() as selector:
        for source in listener, sys.stdin:
            selector.register(source, selectors.EVENT_READ)
        while all(key.fileobj is listener for key, _ in selector.select()):
            with listener.accept()[0] as caller:
                if not os.fork():
                    with caller.makefile("rb") as stream:
                        request = json.load(stream)
                    caller.sendall(b"\1")
                    return request
    return None


def _run_worker(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if request["leads_group"]:  # The raylet kills a worker's whole group.
        os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _ask_for_a_fork(arguments: list[str]) -> bool:
    """Not for a worker with a runtime environment, which must be in place before its imports."""
    contexts = [json.loads(a.removeprefix(_CONTEXT)) for a in arguments if a.startswith(_CONTEXT)]
    has_own = any(v and v != sys.executable for context in contexts for v in context.values())
    if has_own or not arguments[0].endswith(".py"):
        return False
    request = {
        "arguments": [one for one in arguments if not one.startswith((_CONTEXT, _LANGUAGE))],
        "environment": dict(os.environ),
        "leads_group": os.getpgrp() == os.getpid(),
    }
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        sock.connect(os.environ[_SOCKET])
        sock.sendall(json.dumps(request).encode())
        sock.shutdown(socket.SHUT_WR)
        return bool(sock.recv(1))
    return False


if __name__ == "__main__":
    if sys.argv[1] != _SERVE:
        if not _ask_for_a_fork(sys.argv[1:]):
            os.execv(sys.executable, [sys.executable, os.environ[_USUAL], *sys.argv[1:]])
    elif asked := _serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:]):
        _run_worker(asked)
