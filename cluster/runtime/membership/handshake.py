"""Check the ports between a node and its head. Ray would retry for minutes, or say nothing."""

import errno
import os
import time

import ray

from cluster.errors import PipelineError
from cluster.runtime.membership.addresses import host_and_port
from cluster.runtime.ray_env.calls import ON_HEAD, failure
from cluster.runtime.ray_env.connect import connected
from cluster.runtime.transport.net import why_not_connect

_CONNECT_S, _WORKER_S, _HEAD_S = 3, 60, 300
_OPEN_PORTS = "Ray picks its ports at random, so let the machines reach each other on all TCP ports"


def labels(versions: dict[str, str]) -> dict[str, str]:
    found = versions.items()
    return {f"stagecoach/{name.lower()}": version.replace("+", "-") for name, version in found}


def wait_for_head(address: str) -> None:
    """Its port is closed while it starts. Any other answer, or none, is a firewall's."""
    (host, port), deadline = host_and_port(address), time.monotonic() + _HEAD_S
    while why := why_not_connect(host, port, _CONNECT_S):
        if why != os.strerror(errno.ECONNREFUSED) or time.monotonic() > deadline:
            raise PipelineError(f"cannot reach port {port} of {host} ({why}): {_OPEN_PORTS}")
        time.sleep(0.1)


def check_way_back(address: str) -> None:
    """A firewall on this machine lets it call the head, but not the head call it."""
    with connected(address):
        here = ray.get_runtime_context().get_node_id()
        [node] = (node for node in ray.nodes() if node["NodeID"] == here)
        host, port = node["NodeManagerAddress"], node["NodeManagerPort"]
        check = ray.remote(why_not_connect).options(num_cpus=0, resources=ON_HEAD)
        try:
            why = ray.get(check.remote(host, port, _CONNECT_S), timeout=_WORKER_S)
        except ray.exceptions.RayError as error:
            raise PipelineError(
                f"a worker on the head did not run a call ({failure(error)}): {_OPEN_PORTS}"
            ) from error
    if why:
        raise PipelineError(
            f"the head cannot reach port {port} of {host} ({why}): {_OPEN_PORTS}, or give --host "
            "another address of this machine"
        )
