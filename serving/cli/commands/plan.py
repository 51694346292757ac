"""`stagecoach plan`"""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from cluster.config import PipelineSettings
from cluster.plan.choosing import advice
from cluster.plan.choosing.context_fit import lowering, plan_with_longest_context
from cluster.plan.choosing.planner import context_length, propose_degree
from cluster.plan.choosing.shortfall import size
from cluster.plan.costs import STEP_CONTEXT, STEP_PROMPT_TOKENS, STEP_REQUESTS
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node, nodes_of_replica, read_nodes
from cluster.plan.plan import Plan
from cluster.training.recompute import Entry, kept_bytes, partition_of
from serving.cli.arguments import settings_of
from serving.cli.display import drawing
from serving.cli.display.progress import Progress
from serving.cli.display.tables import show_table
from serving.cli.display.terminal import say

Json = dict[str, Any]


def run(arguments: Namespace) -> None:
    settings = settings_of(arguments).pipeline
    described = read_nodes(arguments.cluster) if arguments.cluster else None
    from cluster.runtime.model_info import inspect_model

    replicas = range(settings.cluster.replicas)
    if described:
        model = inspect_model(settings, with_rounded=True)
        settings = model.with_stored_split(settings)
        if settings.cluster.device == "cpu":
            described = [node for node in described if not node.gpus]
        shares = [nodes_of_replica(described, settings, replica) for replica in replicas]
        plans = (plan_with_longest_context(model.description, nodes, settings) for nodes in shares)
        found: list[tuple[Plan, list[Node], PipelineSettings]] = [
            (plan, nodes, used) for (plan, used), nodes in zip(plans, shares, strict=True)
        ]
    else:
        from cluster.runtime.nodes.startup_plan import find_plan
        from cluster.runtime.ray_env.connect import connected

        with Progress() as progress:
            model = inspect_model(settings, progress.step, with_rounded=True)
            with connected(settings.cluster.address):
                live = [find_plan(model, settings, i, progress.step, timed=True) for i in replicas]
        found = [(one.plan, one.nodes, one.settings) for one in live]
    reports = [_report(model.description, model.rounded, *placement) for placement in found]
    for report, (*_, used) in zip(reports, found, strict=True):
        report["notes"] = list(filter(None, [lowering(model.description, settings, used)]))
    if arguments.json:
        print(json.dumps(reports[0] | {"other_replicas": reports[1:]}, indent=2))
        return
    for replica, report in enumerate(reports):
        _draw(settings, report, f", replica {replica}" if len(reports) > 1 else "")


def _report(
    model: ModelDescription,
    rounded: Mapping[str, ModelDescription],
    plan: Plan,
    nodes: list[Node],
    settings: PipelineSettings,
) -> Json:
    proposal = None if settings.split.tp else propose_degree(model, nodes, settings)
    length, encoder = context_length(model, settings), model.encoder
    partition = partition_of(settings.split, plan.ranges, encoder.layers if encoder else 0)
    better = advice.better_options(model, rounded, plan, nodes, settings)
    return {
        "state": "planned",
        "model": settings.model.name,
        "stages": plan.describe(),
        "max_model_len": length,
        "kv_cache_tokens": plan.kv_tokens,
        "kv_mirror": {"is_on": not plan.why_no_mirror, "detail": plan.why_no_mirror},
        **_times(plan),
        "tokens_per_second": _rates(advice.rates(model, plan, settings)),
        "better_options": {flag: _rates(rates) for flag, rates in better.items()},
        "proposal": proposal and {"tp": proposal.stages[0].device.ranks, **_times(proposal)},
        "left_out": [f"{device.node.address} ({device.name})" for device in plan.left_out],
        "partition": [[[e._asdict() for e in chunk] for chunk in stage] for stage in partition],
        "backward_activation_bytes": [kept_bytes(stage, model, length) for stage in partition],
    }


def _times(plan: Plan) -> Json:
    seconds = {"slowest_step_ms": plan.slowest_s, "all_stages_ms": plan.latency_s}
    return {name: round(1e3 * value, 3) for name, value in seconds.items()}


def _rates(rates: advice.Rates) -> Json:
    return {name: round(value, 2) for name, value in rates._asdict().items()}


def _in_words(rates: Json) -> str:
    one, crowd = (f"{rates[k]:,.{int(rates[k] < 100)}f}" for k in ("one_stream", "crowd"))
    together = f", and {crowd} for {rates['streams']} together" * (rates["streams"] > 1)
    return f"{one} tokens a second for one stream{together}"


def _mirrors(report: Json) -> str:
    if not report["kv_mirror"]["is_on"]:
        return f"KV is not mirrored, since {report['kv_mirror']['detail']}."
    by_node = Counter[str]()
    for stage in {entry["stage"]: entry for entry in report["stages"]}.values():
        by_node[stage["mirror_address"]] += stage["mirror_bytes"]
    listed = ", ".join(f"{size(count)} on {address}" for address, count in by_node.items())
    return f"KV mirrors take up to {listed}."


def _draw(settings: PipelineSettings, report: Json, subtitle: str) -> None:
    say(f"{report['model']}{subtitle}\n")
    drawing.show_split(report["stages"])
    say(f"\nPredicted: {_in_words(report['tokens_per_second'])}.")
    for flag, rates in report["better_options"].items():
        say(f"With {flag}: {_in_words(rates)}.")
    say(
        f"The KV pool holds {report['kv_cache_tokens']:,} tokens, and a request up to "
        f"{report['max_model_len']:,}. The slowest stage is predicted to take "
        f"{report['slowest_step_ms']:.1f} ms for a step of {STEP_REQUESTS} requests "
        f"that are {STEP_CONTEXT} tokens long, and {STEP_PROMPT_TOKENS} tokens of a prompt."
    )
    say(_mirrors(report))
    for note in report["notes"]:
        say(f"{note}.")
    if proposal := report["proposal"]:
        say(
            f"With --tp {proposal['tp']}, a token would pass through all stages in "
            f"{proposal['all_stages_ms']:.1f} ms rather than {report['all_stages_ms']:.1f} ms, "
            f"and the slowest would take {proposal['slowest_step_ms']:.1f} ms."
        )
    if report["left_out"]:
        say(f"Not used: {', '.join(report['left_out'])}.")
    entries = (entry for stage in report["partition"] for chunk in stage for entry in chunk)
    has_modules = bool(settings.split.modules) or len({entry["module"] for entry in entries}) > 1
    if (
        settings.split.is_partitioned
        or has_modules
        or settings.split.recompute
        or settings.split.mtp_layers
    ):
        rows = [("stage", "chunk", "entries", "kept for a backward pass")]
        for stage, chunks in enumerate(report["partition"]):
            for chunk, entries in enumerate(chunks):
                kept = "" if chunk else size(report["backward_activation_bytes"][stage])
                listed = _listed([Entry(**entry) for entry in entries], has_modules)
                rows.append(("" if chunk else str(stage), str(chunk), listed, kept))
        say()
        show_table(rows, keys=2)


def _listed(entries: list[Entry], with_modules: bool) -> str:
    runs = []
    for (module, kind, mark), run in groupby(entries, lambda e: (e.module, e.kind, e.recompute)):
        numbers = [entry.number for entry in run if entry.number is not None]
        words = [module] * with_modules + [kind]
        if numbers:
            words.append(f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]))
        runs.append(" ".join(words) + ("" if mark == "none" else f" ({mark} recompute)"))
    return ", ".join(runs) or "empty"
