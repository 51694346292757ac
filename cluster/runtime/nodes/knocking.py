"""Ask a node's kernel whether the machine is there. It answers however busy its processes are.

A knock opens a TCP connection to the raylet's port, which every Ray has and must let us reach, and
resets it. Each is a new attempt, where an open connection would retry at ever longer intervals.
"""

import asyncio
import socket
import struct
from functools import partial

import ray

from cluster.errors import PipelineError
from cluster.runtime.nodes.base import Knock

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # Neither end then keeps the connection in TIME_WAIT.


def door_of(node_id: str) -> Knock | None:
    if node_id == ray.get_runtime_context().get_node_id():
        return None
    for entry in ray.nodes():
        if entry["NodeID"] == node_id:
            return door_at(entry["NodeManagerAddress"], entry["NodeManagerPort"])
    raise PipelineError(f"Ray knows no node {node_id}")


def door_at(host: str, port: int) -> Knock:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise PipelineError(f"{host} cannot be resolved") from error
    return partial(_knock, family, address)


async def _knock(family: socket.AddressFamily, address: tuple[object, ...]) -> bool:
    try:
        knocker = socket.socket(family)
    except OSError:
        return True  # This process is out of descriptors, which is no fault of the node's.
    with knocker:
        knocker.setblocking(False)
        knocker.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        try:
            await asyncio.get_running_loop().sock_connect(knocker, address)
        except OSError:  # Refused too: the machine has come back without its Ray.
            return False
    return True
