"""The processes that `up` or `join` started, and no others.

Each inherits a variable. Ray's workers overwrite theirs with their title, so a process also counts
if it is in the session of one that has it. Unlike a saved process id, this holds after a reboot.
"""

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from cluster.runtime.membership.record import state_folder
from cluster.runtime.ray_env.liveness import is_running

VARIABLE = "STAGECOACH_NODE"
_GOODBYE_S, _KILL_S, _END_S, _POLL_S = 5, 0.2, 30, 0.02


def mark() -> dict[str, str]:
    return {VARIABLE: os.environ.get(VARIABLE) or str(state_folder())}


def members() -> list[psutil.Process]:
    """Never the caller."""
    ours, sessions, marked = mark()[VARIABLE], {}, set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            sessions[process] = os.getsid(process.pid)
            if process.environ().get(VARIABLE) == ours:
                marked.add(sessions[process])
    found = (process for process, session in sessions.items() if session in marked)
    return [process for process in found if process.pid != os.getpid() and is_running(process)]


def end_all(
    spared: Callable[[psutil.Process], bool] = lambda _: False, says_goodbye: bool = True
) -> None:
    """The daemon goes first, or it would start Ray again."""
    doomed = [process for process in members() if not spared(process)]
    raylets = []
    for process in doomed:
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                process.kill()
            elif says_goodbye and process.name() == "raylet":
                raylets.append(process)
    for raylet in raylets:  # It then tells the head, which need not wait to find it dead.
        with contextlib.suppress(psutil.Error):
            raylet.terminate()
    _wait(raylets, _GOODBYE_S)
    deadline = time.monotonic() + _END_S
    while doomed and time.monotonic() < deadline:
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _wait(doomed, _KILL_S)
        doomed = [one for one in {*filter(is_running, doomed), *members()} if not spared(one)]


def _wait(processes: list[psutil.Process], most_s: float) -> None:
    """psutil's own would reap the daemon's children, which asyncio must do."""
    deadline = time.monotonic() + most_s
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
