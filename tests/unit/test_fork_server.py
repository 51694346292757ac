"""Commands that are forked. `test_private_ray` has Ray's workers."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from cluster.runtime.ray_env import fork_server
from cluster.runtime.ray_env.liveness import is_running
from tests.support.live import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
PROGRAM = """
import os, sys
print(os.getpid(), "warm" in sys.modules, os.environ["WORD"], sys.argv[1], flush=True)
print(input())
"""
# What the driver answers once CUDA has been started.
STARTS_CUDA = """
import ctypes, types
ctypes.CDLL = lambda *_: types.SimpleNamespace(cuDeviceGetCount=lambda _: 0)
"""


@contextlib.contextmanager
def program(monkeypatch, preload=""):
    with tempfile.TemporaryDirectory() as folder:  # pytest's may be too long for a socket.
        Path(folder, "warm.py").write_text(preload)
        Path(folder, "program.py").write_text(PROGRAM)
        monkeypatch.syspath_prepend(folder)
        server, variables = fork_server.start(Path(folder), ["warm"], os.environ)
        command, pipe = [*fork_server.python_m("program"), "argument"], subprocess.PIPE
        variables |= {"WORD": "word", "PYTHONPATH": folder}
        with server, subprocess.Popen(command, -1, None, pipe, pipe, env=variables) as started:
            pid, *said = started.stdout.readline().decode().split()
            yield started, psutil.Process(int(pid)), said


@pytest.mark.parametrize("preload", ["", STARTS_CUDA, "raise ImportError"])
def test_it_runs_alike_whether_or_not_it_can_be_forked(monkeypatch, preload):
    with program(monkeypatch, preload) as (started, _, said):
        assert said == [str(not preload), "word", "argument"]
        assert started.communicate(b"input\n")[0] == b"input\n"


def test_a_fork_and_its_stand_in_end_together(monkeypatch):
    with program(monkeypatch) as (started, fork, _):
        started.kill()
        wait_until(lambda: not is_running(fork))
    with program(monkeypatch) as (started, fork, _):
        fork.terminate()
        wait_until(lambda: started.poll() is not None)
