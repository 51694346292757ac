"""Check every node and link, in bounded time."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from itertools import permutations
from typing import Any, TypeVar

import ray

from cluster.checkpoint.source import ModelSource
from cluster.plan.nodes import Node
from cluster.runtime.nodes import survey
from cluster.runtime.ray_env.calls import failure
from cluster.runtime.ray_env.compat import NICENESS_VARIABLE

Json = dict[str, Any]
_Key = TypeVar("_Key", bound=Hashable)

UNCHECKED, FROM_A_PEER = "not checked in time", "from a peer"
_CONNECT_S = 3
_ALL_PAIRS_UP_TO = 8  # Nodes. In a larger cluster each is checked with the head and its neighbour.
_RAY_PORTS = {"Ray node manager": "NodeManagerPort", "Ray object manager": "ObjectManagerPort"}


def examine(source: ModelSource | None, timeout_s: float) -> Json:
    """Returns `nodes`, `links`, `problems` and `warnings`, in four times `timeout_s` at most."""
    nodes = survey.all_nodes(use_gpus=True)
    problems: list[str] = []
    with survey.probes(survey.free_part(nodes)) as actors:
        reports = _node_reports(nodes, actors, source, timeout_s, problems)
        links = _link_reports(nodes, actors, reports, timeout_s, problems)
    warnings = [
        f"node {report['address']} runs its workers at nice {report['niceness']}, so any other "
        f"busy process starves them: start Ray there with {NICENESS_VARIABLE}=0"
        for report in reports
        if (report["niceness"] or 0) > 0
    ]
    problems += _mismatches(reports)
    return {"nodes": reports, "links": links, "problems": problems, "warnings": warnings}


def _gather(calls: Mapping[_Key, Any], timeout_s: float) -> dict[_Key, Any]:
    """Each call's answer, or the exception in its place."""
    deadline, answers = time.monotonic() + timeout_s, {}
    for key, call in calls.items():
        try:
            answers[key] = ray.get(call, timeout=max(0.01, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            answers[key] = error
    return answers


def _is_late(answer: Any) -> bool:
    return isinstance(getattr(answer, "cause", answer), ray.exceptions.GetTimeoutError)


def _why(error: Exception) -> str:
    return failure(error) + " (if it is busy, try a longer --timeout)" * _is_late(error)


def _node_reports(
    nodes: list[Node],
    actors: list[Any],
    source: ModelSource | None,
    timeout_s: float,
    problems: list[str],
) -> list[Json]:
    names = (
        "versions",
        "resources",
        "interface",
        "ports",
        "niceness",
        "triton_needs",
        "instructions",
    )
    questions: dict[str, Any] = dict.fromkeys(names, ())
    questions |= {"check_model": (source,)} if source else {}
    calls = {
        (index, name): getattr(actor, name).remote(*args)
        for index, actor in enumerate(actors)
        for name, args in questions.items()
    }
    answers, entries = _gather(calls, timeout_s), {e["NodeID"]: e for e in ray.nodes()}
    reports = []
    is_held = any(name == "check_model" and a is None for (_, name), a in answers.items())
    for index, node in enumerate(nodes):
        found = {name: answers[index, name] for name in questions}
        failed = {n: failure(a) for n, a in found.items() if isinstance(a, Exception)}
        late = {name for name in failed if _is_late(found[name])}
        found |= dict.fromkeys(failed)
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
        if node.gpus and (needs := " and ".join(found["triton_needs"] or ())):
            problems.append(f"node {node.address} cannot run GPU kernels without {needs}")
        resources, model = (
            found["resources"],
            FROM_A_PEER if is_copied else failed.get("check_model", "ok"),
        )
        free_bytes = resources and (resources.gpu_memory_bytes or resources.memory_bytes)
        ports = {name: entries[node.id][key] for name, key in _RAY_PORTS.items()}
        reports.append(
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
    return reports


def _link_reports(
    nodes: list[Node], actors: list[Any], reports: list[Json], timeout_s: float, problems: list[str]
) -> list[Json]:
    pairs = [
        (a, b)
        for a, b in permutations(range(len(nodes)), 2)
        if reports[a]["answers"]
        and (len(nodes) <= _ALL_PAIRS_UP_TO or 0 in (a, b) or abs(a - b) == 1)
    ]
    connect_s = min(_CONNECT_S, timeout_s / 2)
    calls = {
        (a, b, kind): actors[a].why_not_connect.remote(nodes[b].address, port, connect_s)
        for a, b in pairs
        for kind, port in reports[b]["ports"].items()
    }
    blocked = set()
    for (a, b, kind), reason in _gather(calls, timeout_s).items():
        if reason:
            blocked |= {(a, b)} if kind == "Ray worker" else set()
            problems.append(
                f"{nodes[a].address} cannot reach port {reports[b]['ports'][kind]} ({kind}) of "
                f"{nodes[b].address}: {reason if isinstance(reason, str) else _why(reason)}"
            )
    links, deadline = [], time.monotonic() + 2 * timeout_s
    for a, b in pairs:  # One at a time, or they would slow each other.
        left_s = deadline - time.monotonic()
        if a > b or (a, b) in blocked or not reports[b]["answers"] or left_s <= 0:
            continue
        [link] = _gather({0: actors[a].link.remote(actors[b], timeout_s)}, left_s).values()
        ends = {"from": nodes[a].address, "to": nodes[b].address}
        if isinstance(link, Exception):
            problems.append(f"{ends['from']} could not call {ends['to']}: {_why(link)}")
        else:
            links.append(ends | asdict(link))
    return links


def _mismatches(reports: list[Json]) -> list[str]:
    answering, problems = [report for report in reports if report["answers"]], []
    for package in answering[0]["versions"] if answering else ():
        versions = {report["address"]: report["versions"][package] for report in answering}
        if lacking := [address for address, found in versions.items() if found == "none"]:
            problems.append(f"{package} is not installed on {', '.join(lacking)}")
            continue
        if len(counts := Counter(versions.values())) > 1:
            groups = (
                f"{version} on {', '.join(a for a, found in versions.items() if found == version)}"
                for version in counts
            )
            problems.append(f"{package} versions differ: {'; '.join(groups)}")
    return problems
