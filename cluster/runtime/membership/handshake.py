"""Check a head before joining it, and a node after. Ray would retry for minutes, or say nothing."""

import hashlib
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import grpc
import ray

from cluster import __version__
from cluster.errors import PipelineError
from cluster.runtime.membership.addresses import host_and_port
from cluster.runtime.membership.record import Membership
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import ON_HEAD, failure
from cluster.runtime.ray_env.connect import connected
from cluster.runtime.transport.net import why_not_connect

_ANSWER_S, _CONNECT_S, _WORKER_S = 5, 3, 60
_OPEN_PORTS = "Ray picks its ports at random, so let the machines reach each other on all TCP ports"


@cache
def _versions() -> dict[str, str]:
    """Nodes send each other pickled objects of these. Two checkouts may share a version number."""
    root, code = Path(__file__).parents[3], hashlib.sha256()
    for path in sorted(p for name in ("cluster", "serving") for p in (root / name).rglob("*.py")):
        code.update(path.read_bytes())
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "Ray": metadata.version("ray"),
        "Transformers": metadata.version("transformers"),
        "Stagecoach": f"{__version__}-{code.hexdigest()[:8]}",
    }


def labels() -> dict[str, str]:
    return {_label(name): version.replace("+", "-") for name, version in _versions().items()}


def check_head(member: Membership) -> None:
    address = member.head
    try:
        head = compat.head_node(address, member.token, _ANSWER_S)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise PipelineError(
                f"{address} refused the token: run `stagecoach up` there to see the right one"
            ) from None
        raise PipelineError(
            f"what listens at {address} is no Ray head: use the line that `stagecoach up` printed"
        ) from None
    if not head:
        raise PipelineError(f"the head at {address} is starting or stopping: try again")
    if not labels().keys() <= set(head.labels):
        raise PipelineError(
            f"`stagecoach up` did not start the Ray at {address}: join it with `ray start`"
        )
    for name in _versions():
        if (theirs := head.labels[_label(name)]) != (ours := labels()[_label(name)]):
            raise PipelineError(
                f"this machine has {name} {ours} and {address} has {theirs}: install the same on "
                "both, and if that changes the head, run `stagecoach down` and `up` there"
            )
    host = head.node_manager_address
    if why := why_not_connect(host, head.node_manager_port, _CONNECT_S):
        if host != host_and_port(address)[0]:
            raise PipelineError(
                f"the head tells its nodes to use {host}, which this machine cannot reach ({why}): "
                f"run `stagecoach down` and `up --host {host_and_port(address)[0]}` there"
            )
        raise PipelineError(
            f"cannot reach port {head.node_manager_port} of {host} ({why}): {_OPEN_PORTS}"
        )


def check_way_back(member: Membership) -> None:
    """A firewall on this machine lets it call the head, but not the head call it."""
    with connected(member.head):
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


def _label(name: str) -> str:
    return f"stagecoach/{name.lower()}"
