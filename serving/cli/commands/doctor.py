"""`stagecoach doctor`"""

import json
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from cluster.config import load_settings
from cluster.errors import ConfigError
from cluster.plan.choosing.shortfall import size
from cluster.runtime.membership import client
from cluster.runtime.membership.view import View
from serving.cli.display.progress import Progress
from serving.cli.display.tables import show_table
from serving.cli.display.terminal import say
from serving.cli.own_cluster import is_own_cluster, use_own_cluster

if TYPE_CHECKING:
    from cluster.checkpoint.source import ModelSource
    from cluster.runtime.nodes.doctor import Report

_AWAY = "gone", "left", "refused", "apart"


def run(arguments: Namespace) -> int:
    if not 0 < arguments.timeout <= 3600:
        raise ConfigError(f"--timeout should be above 0 and at most 3600, not {arguments.timeout}")
    from cluster.checkpoint.source import ModelSource

    source, address = None, arguments.address
    if arguments.model:
        settings = load_settings(arguments.model, address=address)
        source, address = ModelSource.of(settings.model), settings.cluster.address
    view = _view(arguments.timeout) if is_own_cluster(address) else None
    members = view.members if view else []
    report: Report = {"nodes": [], "links": [], "problems": [], "warnings": []}
    if not view or view.ray_address:
        gone = {one.address for one in members if one.state in _AWAY}
        gone -= {one.address for one in members if one.state not in _AWAY}
        report = _examined(source, use_own_cluster(address), arguments.timeout, gone)
    if view:
        _add_members(report, view)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _draw(report)
    return 1 if report["problems"] else 0


def _view(timeout_s: float) -> View:
    """Once this machine's Ray has started, or has failed to."""
    deadline = time.monotonic() + timeout_s
    with client.daemon() as line:
        views = client.views(line, 1)
        return next(v for v in views if v.own.state != "starting" or time.monotonic() > deadline)


def _examined(
    source: "ModelSource | None", address: str | None, timeout_s: float, gone: set[str]
) -> "Report":
    from cluster.runtime.nodes.doctor import examine
    from cluster.runtime.ray_env.connect import connected, preparing

    with Progress() as progress, preparing(address, {}, preload=()), connected(address):
        progress.step("checking nodes and links")
        return examine(source, timeout_s, gone)


def _add_members(report: "Report", view: View) -> None:
    checked = {node["address"] for node in report["nodes"] if node["answers"]}
    for one in view.members:
        is_reported = one.state == "upgraded" and one.address in checked
        if one.detail and one.state != "left" and not is_reported:
            is_mild = one.state == "ready" or (one.state == "starting" and one.id != view.me)
            said = f"{one.name} ({one.address}) is {one.state}: {one.detail}"
            report["warnings" if is_mild else "problems"].append(said)


def _draw(report: "Report") -> None:
    from cluster.runtime.nodes.doctor import FROM_A_PEER, UNCHECKED

    access = {None: "not given", "ok": "readable", UNCHECKED: "?", FROM_A_PEER: FROM_A_PEER}
    nodes = [["node", "devices", "CPU kernels", "free memory", "interface", "model", "versions"]]
    for node in report["nodes"]:
        gpus = f", {node['gpus']} x {node['gpu_name'] or 'GPU'}" if node["gpus"] else ""
        row = [
            node["address"],
            f"{node['cpus']} CPU{gpus}",
            node["instructions"] or "?",
            size(node["free_memory_bytes"]) if node["free_memory_bytes"] else "?",
            node["interface"] or "?",
            access.get(node["model"], "unreadable"),
            ", ".join(map(" ".join, node["versions"].items())) or "?",
        ]
        nodes.append(row)
    if report["nodes"]:
        show_table(nodes)
        say()
    if report["links"]:
        links = [["from", "to", "latency", "bandwidth"]]
        for link in report["links"]:
            figures = f"{1e3 * link['latency_s']:.2f} ms", f"{size(link['bytes_per_s'])}/s"
            links.append([link["from"], link["to"], *figures])
        show_table(links, keys=2)
        say()
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    for problem in report["problems"]:
        say(f"Problem: {problem}")
    if not report["problems"]:
        say("No problems found.")
