"""Run `ray start`, and stay for as long as that node lives. It takes a `Role` and Ray's folder.

Its input is a socket to the daemon. It writes one line there: empty once Ray has started, or else
why it has not. If the daemon dies, it ends Ray.
"""

import contextlib
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import msgspec
import psutil
from ray.scripts.scripts import start

from cluster.errors import StagecoachError, one_line
from cluster.runtime.membership import addresses, handshake, processes
from cluster.runtime.membership.ray_node import Role
from cluster.runtime.ray_env import compat, fork_server
from cluster.runtime.ray_env.local import agent_ports, quiet_environment

_OBJECT_STORE_BYTES = 256 << 20, 2 << 30  # It holds only activations, KV and weights in flight.
_OBJECT_STORE_SHARE = 0.01
_WATCH_S = 1


def keep_node(role: Role, folder: Path, has_run: bool, daemon: socket.socket) -> None:
    if not role.is_head:
        handshake.wait_for_head(role.head)
    os.environ.update(quiet_environment(folder))
    os.environ[f"RAY_{compat.MEMORY_THRESHOLD}"] = str(compat.own_memory_threshold())
    os.environ[fork_server.USUAL] = compat.SETUP_WORKER
    with agent_ports() as ports:
        node = compat.DormantNode(role.host, ports, role.dashboard_port)
        # The head would send the token in clear to a member's agent, if it knew the port.
        untold = [compat.METRICS_PORT] + [compat.AGENT_HTTP_PORT] * (not role.is_head)
        with node.starting(), compat.agents_on(ports, folder, fork_server.__file__, untold):
            start.main(_flags(role, folder), standalone_mode=False)
        if not (role.is_head or has_run):
            handshake.check_way_back(role.head)
        daemon.sendall(b"\n")
        while node.is_running():
            node.wake_if_watched()
            time.sleep(_WATCH_S)


def _flags(role: Role, folder: Path) -> list[str]:
    memory, (least, most) = psutil.virtual_memory().total, _OBJECT_STORE_BYTES
    flags: dict[str, object] = {
        "node-ip-address": role.host,
        "num-cpus": role.cpus,
        "memory": memory,  # Only a ceiling: a plan goes by what is free when it is made.
        "object-store-memory": int(min(max(least, _OBJECT_STORE_SHARE * memory), most)),
        "labels": ",".join(map("=".join, handshake.labels(role.versions).items())),
        "temp-dir": folder,
    }
    if role.is_head:
        flags["port"] = addresses.host_and_port(role.head)[1]
        flags |= {"dashboard-host": "127.0.0.1", "dashboard-port": role.dashboard_port}
    kind = ["--head", "--no-monitor"] if role.is_head else [f"--address={role.head}"]
    return kind + [f"--{name}={value}" for name, value in flags.items()]


def _end_ray_after(daemon: socket.socket) -> None:
    with contextlib.suppress(OSError):
        daemon.recv(1)
    processes.end_all(_is_spared)
    os._exit(1)


def _is_spared(process: psutil.Process) -> bool:
    """A new daemon has a new session. A stand-in ends with its fork, and would end this one."""
    with contextlib.suppress(psutil.Error, OSError):
        return os.getsid(process.pid) != os.getsid(0) or fork_server.STAND_IN in process.cmdline()
    return True


if __name__ == "__main__":
    to_daemon = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Ray's processes would hold it open.
    ending = threading.Thread(target=_end_ray_after, args=[to_daemon], daemon=True)
    ending.start()
    try:
        own_role = msgspec.json.decode(sys.argv[1], type=Role)
        keep_node(own_role, Path(sys.argv[2]), "--again" in sys.argv, to_daemon)
    except Exception as error:  # Ray raises no narrower kind.
        traceback.print_exc()
        prefix = "" if isinstance(error, StagecoachError) else "Ray did not start: "
        with contextlib.suppress(OSError):
            to_daemon.sendall(f"{prefix}{one_line(error):.500}\n".encode())
    with contextlib.suppress(OSError):
        to_daemon.shutdown(socket.SHUT_WR)
    ending.join()
