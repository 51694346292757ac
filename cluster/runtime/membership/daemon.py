"""Keep this machine's Ray running. A node that slept, or whose head restarted, joins again.

It writes one line to stdout: empty once Ray has first started, or else why it has not.
"""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from cluster.errors import StagecoachError, one_line
from cluster.runtime.membership import addresses, processes, record
from cluster.runtime.ray_env.liveness import is_running
from cluster.runtime.ray_env.run_folder import run_folder

_WATCH_S = 1
_UNREACHABLE_S, _REFUSED_S = 5, 30  # Between tries.

_log = logging.getLogger("stagecoach")


def _start(folder: Path) -> str:
    """Why Ray did not start, if it did not."""
    failure, module = folder / "failure", f"{__package__}.start_ray"
    with (folder / "start.log").open("w") as log:
        command = [sys.executable, "-m", module, str(folder), str(failure)]
        if not subprocess.run(command, stdout=log, stderr=log).returncode:
            return ""
    return failure.read_text() if failure.exists() else f"Ray did not start: see {log.name}"


def _wait_for_loss(member: record.Membership) -> None:
    vital = processes.named("raylet", "gcs_server")
    while len(vital) > member.is_head and all(map(is_running, vital)):
        time.sleep(_WATCH_S)


def _wait_for_head(member: record.Membership) -> None:
    while not member.is_head:
        try:
            addresses.both_ends(member.head)
            return
        except StagecoachError:
            time.sleep(_UNREACHABLE_S)


def _run(member: record.Membership) -> None:
    is_first, said = True, ""
    while True:
        with run_folder() as folder:
            why = _start(folder)
            if is_first:
                os.write(sys.stdout.fileno(), f"{why}\n".encode())
            if not why:
                _log.info("Ray is running, with its logs in %s", folder)
                _wait_for_loss(member)
                _log.info("Ray has ended, and will be started again")
            elif why != said:
                _log.info("%s", why)
            processes.end_all()
        if why and is_first:
            return
        is_first, said = False, why
        time.sleep(_REFUSED_S if why else _WATCH_S)
        _wait_for_head(member)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    membership = record.recorded()
    assert membership
    with record.daemon_lock():
        try:
            _run(membership)
        except StagecoachError as error:
            print(one_line(error), flush=True)
        except BrokenPipeError:  # The command was killed before Ray had started.
            processes.end_all()
