"""Run `ray start` for the recorded membership. The daemon runs this as a process of its own.

Its arguments are the folder for Ray's files, and a file to which it writes why it failed.
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
from ray.scripts.scripts import start

from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.runtime.membership import addresses, handshake
from cluster.runtime.membership.record import Membership, recorded
from cluster.runtime.nodes.probe import cpu_resources
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.local import agent_ports, quiet_environment
from cluster.runtime.ray_env.run_folder import LOG_ROTATION
from cluster.runtime.transport.net import why_not_connect

_OBJECT_STORE_BYTES = 256 << 20, 2 << 30  # It holds only activations, KV and weights in flight.
_OBJECT_STORE_SHARE = 0.01
_AGENTS_S = 300


def start_node(member: Membership, folder: Path) -> None:
    if not member.is_head:
        own, head = addresses.both_ends(member.head)
        member = replace(member, host=member.host or own, head=head)
        handshake.check_head(member)
    os.environ.update(_variables(folder))
    with agent_ports() as ports, compat.agents_on(ports, folder):
        start.main(_flags(member, folder), standalone_mode=False)
        if not member.is_head:
            handshake.check_way_back(member)
        deadline = time.monotonic() + _AGENTS_S
        while any(why_not_connect(str(member.host), port, 1) for port in ports.values()):
            if time.monotonic() > deadline:
                raise PipelineError(f"Ray's agents did not start: see the logs in {folder}")
            time.sleep(0.2)


def _variables(folder: Path) -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "PATH": os.pathsep.join(
            [str(Path(sys.executable).parent), *os.get_exec_path()]
        ),  # For jobs.
        compat.NICENESS_VARIABLE: os.environ.get(compat.NICENESS_VARIABLE, "0"),
        f"RAY_{compat.MEMORY_THRESHOLD}": str(compat.own_memory_threshold()),
        **compat.AGENT_WAIT,
        **compat.PATIENT_SERVE,
        **LOG_ROTATION,
        **quiet_environment(folder),
    }


def _flags(member: Membership, folder: Path) -> list[str]:
    memory, (least, most) = psutil.virtual_memory().total, _OBJECT_STORE_BYTES
    flags: dict[str, object] = {
        "node-ip-address": member.host,
        "num-cpus": cpu_resources().cores if member.cpus is None else member.cpus,
        "memory": memory,  # Only a ceiling: a plan goes by what is free when it is made.
        "object-store-memory": int(min(max(least, _OBJECT_STORE_SHARE * memory), most)),
        "labels": ",".join(map("=".join, handshake.labels().items())),
        "temp-dir": folder,
    }
    if member.is_head:
        flags["port"] = addresses.host_and_port(member.head)[1]
        flags |= {"dashboard-host": "127.0.0.1", "dashboard-port": member.dashboard_port}
    role = ["--head", "--no-monitor"] if member.is_head else [f"--address={member.head}"]
    return role + [f"--{name}={value}" for name, value in flags.items()]


if __name__ == "__main__":
    run_folder, failure = map(Path, sys.argv[1:])
    try:
        membership = recorded()
        assert membership
        start_node(membership, run_folder)
    except Exception as error:  # Ray raises no narrower kind.
        is_ours = isinstance(error, StagecoachError)
        failure.write_text(f"{'' if is_ours else 'Ray did not start: '}{one_line(error):.500}")
        raise
