"""Check every node and link, in bounded time."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import asdict
from itertools import chain, permutations
from typing import TypedDict

import ray
from ray.actor import ActorHandle

from cluster.checkpoint.source import ModelSource
from cluster.plan.nodes import Node
from cluster.runtime.nodes import survey
from cluster.runtime.nodes.probe import Probe
from cluster.runtime.nodes.versions import UPGRADED
from cluster.runtime.ray_env.calls import failure
from cluster.runtime.ray_env.variables import NICENESS_VARIABLE

UNCHECKED, FROM_A_PEER = "not checked in time", "from a peer"
_CONNECT_S = 3
_ALL_PAIRS_UP_TO = 8  # Nodes. In a larger cluster each is checked with the head and its neighbour.
_RAY_PORTS = {"Ray node manager": "NodeManagerPort", "Ray object manager": "ObjectManagerPort"}
_ASKED = (
    "versions", "resources", "interface", "ports", "niceness", "triton_needs", "instructions",
    "is_upgraded",
)  # fmt: skip
Hop = TypedDict("Hop", {"from": str, "to": str, "latency_s": float, "bytes_per_s": float})


class NodeReport(TypedDict):
    node_id: str
    address: str
    answers: bool
    cpus: int
    gpus: int
    gpu_name: str | None
    free_memory_bytes: int | None
    instructions: str | None
    interface: str | None
    versions: dict[str, str]
    ports: dict[str, int]
    niceness: int | None
    model: str | None


class Report(TypedDict):
    nodes: list[NodeReport]
    links: list[Hop]
    problems: list[str]
    warnings: list[str]


def examine(source: ModelSource | None, timeout_s: float, gone: Collection[str] = ()) -> Report:
    """It takes four times `timeout_s` at most. Ray may still list the addresses that are `gone`."""
    nodes = [node for node in survey.all_nodes(use_gpus=True) if node.address not in gone]
    report = Report(nodes=[], links=[], problems=[], warnings=[])
    with survey.probes(survey.free_part(nodes)) as actors:
        _check_nodes(report, nodes, actors, source, timeout_s)
        _check_links(report, actors, timeout_s)
    report["problems"] += _mismatches([node for node in report["nodes"] if node["answers"]])
    return report


def _is_late(answer: object) -> bool:
    return isinstance(getattr(answer, "cause", answer), ray.exceptions.GetTimeoutError)


def _why(error: Exception) -> str:
    return failure(error) + " (if it is busy, try a longer --timeout)" * _is_late(error)


def _check_nodes(
    report: Report,
    nodes: list[Node],
    actors: list[ActorHandle[Probe]],
    source: ModelSource | None,
    timeout_s: float,
) -> None:
    questions = dict.fromkeys(_ASKED, ()) | ({"check_model": (source,)} if source else {})
    calls = [{n: getattr(a, n).remote(*args) for n, args in questions.items()} for a in actors]
    answers: Iterator[object] = survey.answers(chain(*map(dict.values, calls)), timeout_s)
    of_each = [{name: next(answers) for name in questions} for _ in nodes]
    entries, problems = {entry["NodeID"]: entry for entry in ray.nodes()}, report["problems"]
    is_held = source and any(told["check_model"] is None for told in of_each)
    for node, own, told in zip(nodes, calls, of_each, strict=True):
        failed = {n: failure(a) for n, a in told.items() if isinstance(a, Exception)}
        late = {name for name in failed if _is_late(told[name])}
        found = dict.fromkeys(failed) | {n: ray.get(own[n]) for n in own.keys() - failed.keys()}
        if is_copied := is_held and "check_model" in failed.keys() - late:
            del failed["check_model"]
        if late:
            problems.append(
                f"node {node.address} did not answer in {timeout_s:g} s. If it is busy, try a "
                "longer --timeout. If not, a firewall may be dropping packets to its worker ports"
            )
        if "versions" in failed.keys() - late:
            problems.append(
                f"node {node.address} runs no worker that we can reach: {failed['versions']}. "
                "Check that Stagecoach is installed there and that its Ray worker ports are open"
            )
        else:
            problems += (
                f"node {node.address}: {reason}"
                for name, reason in failed.items()
                if name not in late
            )
        if found["is_upgraded"]:
            problems.append(f"node {node.address} ({node.hostname}) {UPGRADED}")
        if node.gpus and (needs := " and ".join(found["triton_needs"] or ())):
            problems.append(f"node {node.address} cannot run GPU kernels without {needs}")
        if (found["niceness"] or 0) > 0:
            report["warnings"].append(
                f"node {node.address} runs its workers at nice {found['niceness']}, so any other "
                f"busy process starves them: start Ray there with {NICENESS_VARIABLE}=0"
            )
        model = FROM_A_PEER if is_copied else failed.get("check_model", "ok")
        resources = found["resources"]
        free_bytes = resources and (resources.gpu_memory_bytes or resources.memory_bytes)
        ports = {name: entries[node.id][key] for name, key in _RAY_PORTS.items()}
        report["nodes"].append(
            {
                "node_id": node.id,
                "address": node.address,
                "answers": "versions" not in failed,
                "cpus": node.cores,
                "gpus": node.gpus,
                "gpu_name": resources and resources.gpu_name,
                "free_memory_bytes": free_bytes,
                "instructions": found["instructions"],
                "interface": found["interface"],
                "versions": found["versions"] or {},
                "ports": ports | (found["ports"] or {}),
                "niceness": found["niceness"],
                "model": (UNCHECKED if "check_model" in late else model) if source else None,
            }
        )


def _check_links(report: Report, actors: list[ActorHandle[Probe]], timeout_s: float) -> None:
    nodes, problems = report["nodes"], report["problems"]
    addresses, blocked = [node["address"] for node in nodes], set()
    pairs = [
        (a, b)
        for a, b in permutations(range(len(nodes)), 2)
        if nodes[a]["answers"]
        and (len(nodes) <= _ALL_PAIRS_UP_TO or 0 in (a, b) or abs(a - b) == 1)
    ]
    connect_s = min(_CONNECT_S, timeout_s / 2)
    tries = [(a, b, *port) for a, b in pairs for port in nodes[b]["ports"].items()]
    calls = [actors[a].why_not_connect.remote(addresses[b], n, connect_s) for a, b, _, n in tries]
    for (a, b, kind, port), reason in zip(tries, survey.answers(calls, timeout_s), strict=True):
        if reason:
            blocked |= {(a, b)} if kind == "Ray worker" else set()
            problems.append(
                f"{addresses[a]} cannot reach port {port} ({kind}) of "
                f"{addresses[b]}: {reason if isinstance(reason, str) else _why(reason)}"
            )
    deadline = time.monotonic() + 2 * timeout_s
    for a, b in pairs:  # One at a time, or they would slow each other.
        left_s = deadline - time.monotonic()
        if a > b or (a, b) in blocked or not nodes[b]["answers"] or left_s <= 0:
            continue
        [link] = survey.answers([actors[a].link.remote(actors[b], timeout_s)], left_s)
        if isinstance(link, Exception):
            problems.append(f"{addresses[a]} could not call {addresses[b]}: {_why(link)}")
        else:
            report["links"].append({"from": addresses[a], "to": addresses[b], **asdict(link)})


def _mismatches(nodes: list[NodeReport]) -> Iterator[str]:
    for package in nodes[0]["versions"] if nodes else ():
        where = defaultdict[str, list[str]](list)
        for node in nodes:
            where[node["versions"][package]].append(node["address"])
        if "none" in where:
            yield f"{package} is not installed on {', '.join(where['none'])}"
        elif len(where) > 1:
            groups = (f"{version} on {', '.join(some)}" for version, some in where.items())
            yield f"{package} versions differ: {'; '.join(groups)}"
