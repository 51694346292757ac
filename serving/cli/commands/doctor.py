"""`stagecoach doctor`"""

import json
from argparse import Namespace
from typing import TYPE_CHECKING

from cluster.config import load_settings
from cluster.errors import ConfigError
from cluster.plan.choosing.shortfall import size
from serving.cli.display.progress import Progress
from serving.cli.display.tables import show_table
from serving.cli.display.terminal import say
from serving.cli.own_cluster import use_own_cluster

if TYPE_CHECKING:
    from cluster.runtime.nodes.doctor import Report


def run(arguments: Namespace) -> int:
    if not 0 < arguments.timeout <= 3600:
        raise ConfigError(f"--timeout should be above 0 and at most 3600, not {arguments.timeout}")
    from cluster.checkpoint.source import ModelSource

    source, address = None, arguments.address
    if arguments.model:
        settings = load_settings(arguments.model, address=address)
        source, address = ModelSource.of(settings.model), settings.cluster.address
    address = use_own_cluster(address)
    from cluster.runtime.nodes.doctor import examine
    from cluster.runtime.ray_env.connect import connected, preparing

    with Progress() as progress, preparing(address, {}, preload=()), connected(address):
        progress.step("checking nodes and links")
        report = examine(source, arguments.timeout)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _draw(report)
    return 1 if report["problems"] else 0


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
