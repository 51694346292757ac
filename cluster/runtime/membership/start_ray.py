"""Run `ray start`, in a process of its own. It takes a `Role`, and the folder for Ray's files.

If it fails, the file `failure` in that folder says why.
"""

import os
import sys
import time
from pathlib import Path

import msgspec
import psutil
from ray.scripts.scripts import start

from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.runtime.membership import addresses, handshake
from cluster.runtime.membership.ray_node import Role
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.local import agent_ports, quiet_environment
from cluster.runtime.ray_env.run_folder import LOG_ROTATION
from cluster.runtime.transport.net import why_not_connect

_OBJECT_STORE_BYTES = 256 << 20, 2 << 30  # It holds only activations, KV and weights in flight.
_OBJECT_STORE_SHARE = 0.01
_AGENTS_S = 300


def start_node(role: Role, folder: Path) -> None:
    if not role.is_head:
        handshake.wait_for_head(role.head)
    os.environ.update(_variables(folder))
    with agent_ports() as ports, compat.agents_on(ports, folder):
        start.main(_flags(role, folder), standalone_mode=False)
        if not role.is_head:
            handshake.check_way_back(role.head)
        deadline = time.monotonic() + _AGENTS_S
        while any(why_not_connect(role.host, port, 1) for port in ports.values()):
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


def _flags(role: Role, folder: Path) -> list[str]:
    memory, (least, most) = psutil.virtual_memory().total, _OBJECT_STORE_BYTES
    flags: dict[str, object] = {
        "node-ip-address": role.host,
        "num-cpus": role.cpus,
        "memory": memory,  # Only a ceiling: a plan goes by what is free when it is made.
        "object-store-memory": int(min(max(least, _OBJECT_STORE_SHARE * memory), most)),
        "labels": ",".join(map("=".join, handshake.labels().items())),
        "temp-dir": folder,
    }
    if role.is_head:
        flags["port"] = addresses.host_and_port(role.head)[1]
        flags |= {"dashboard-host": "127.0.0.1", "dashboard-port": role.dashboard_port}
    kind = ["--head", "--no-monitor"] if role.is_head else [f"--address={role.head}"]
    return kind + [f"--{name}={value}" for name, value in flags.items()]


if __name__ == "__main__":
    run_folder = Path(sys.argv[2])
    try:
        start_node(msgspec.json.decode(sys.argv[1], type=Role), run_folder)
    except Exception as error:  # Ray raises no narrower kind.
        prefix = "" if isinstance(error, StagecoachError) else "Ray did not start: "
        (run_folder / "failure").write_text(f"{prefix}{one_line(error):.500}")
        raise
