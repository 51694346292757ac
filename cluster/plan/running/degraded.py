"""Plans for when the nodes that are left cannot serve as asked. Only a recovery makes them."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from cluster.config import PipelineSettings
from cluster.config.split import NO_CUTS
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.planner import context_length, plan_pipeline
from cluster.plan.choosing.shortfall import size
from cluster.plan.description import ModelDescription
from cluster.plan.devices import devices_of
from cluster.plan.memory import Account
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan, PlannedStage
from cluster.plan.running.replan import as_asked, replan

_PAGE_CACHE_SHARE = 0.25  # Of a paging stage's memory. Paged weights pass through it.
_GROWTH, _MOST_GROWTHS = 1.2, 32


def best_effort(
    model: ModelDescription, current: Plan | None, nodes: Sequence[Node], settings: PipelineSettings
) -> Plan:
    """`replan`, or failing that a plan with no mirror, then with any CPU, then with paging.

    With no `current` plan to stay close to, it begins with what the settings ask for.
    """
    try:
        if not current:
            return as_asked(model, nodes, settings)
        return replan(model, current, nodes, settings)
    except CapacityError as error:
        shortfall = error
    if settings.cache.kv_mirror == "on":
        return best_effort(model, current, nodes, settings.updated(kv_mirror="auto"))
    anyhow = NO_CUTS | {"nodes": (), "tp": None, "device": "auto", "spares": 0}
    settings = settings.updated(**anyhow)
    with contextlib.suppress(CapacityError, ConfigError):
        return plan_pipeline(model, nodes, settings)
    tokens = settings.cache.kv_cache_tokens or context_length(model, settings)
    # The mirrors are dropped later. Turning them off could change the number of state slots.
    settings = settings.updated(kv_cache_tokens=tokens)
    nodes = [*nodes, *(_host_of(node) for node in nodes if node.gpus and node.cores > node.gpus)]
    # CPUs claim ever more memory until the model fits, so what is paged is spread over them.
    for step in range(_MOST_GROWTHS if any(not node.gpus for node in nodes) else 0):
        with contextlib.suppress(CapacityError, ConfigError):
            claimed = [_with_memory(node, _GROWTH**step) for node in nodes]
            plan = _within(plan_pipeline(model, claimed, settings), nodes)
            return replace(plan, why_no_mirror="there is no memory to spare")
    raise shortfall


def layers_on_cpus(plan: Plan) -> int:
    return sum(p.end - p.start for p in plan.ranges if not plan.stages[p.stage].device.is_gpu)


def labelled(plan: Plan, usual: Plan | None) -> Plan:
    """With the reason that it is degraded beside the `usual` plan, or else one all on GPUs."""
    reasons = [
        f"{plan.stage_name(index)} pages {size(stage.paged_bytes)} of weights from disk"
        for index, stage in enumerate(plan.stages)
        if stage.paged_bytes
    ]
    if (more := layers_on_cpus(plan) - (layers_on_cpus(usual) if usual else 0)) > 0:
        reasons.append(f"CPUs run {more} layer{'s' * (more > 1)} for lack of a GPU")
    return replace(plan, degraded=", and ".join(reasons))


def _host_of(node: Node) -> Node:
    """A GPU node's own processor, less a core for each GPU's worker."""
    memory = node.host.part_bytes
    return replace(node, gpus=0, cores=node.cores - node.gpus, memory_bytes=memory, speed=None)


def _with_memory(node: Node, times: float) -> Node:
    return node if node.gpus else replace(node, memory_bytes=int(times * node.memory_bytes))


def _within(plan: Plan, nodes: Sequence[Node]) -> Plan:
    """The same plan in the nodes' true memory, with the rest of the weights paged."""
    true, stages = {node.id: node for node in nodes if not node.gpus}, list[PlannedStage]()
    for stage in plan.stages:
        if stage.device.is_gpu:
            stages.append(replace(stage, mirror=None))
            continue
        node, load = true[stage.device.node.id], stage.load
        [device] = devices_of(node, [1])
        held = plan.filled(device.holdings(load), plan.kv_blocks)
        short = -Account(plan.pools, held).left(node.host)
        paged = short + _PAGE_CACHE_SHARE * device.memory_bytes if short > 0 else 0
        if paged > load.weight_bytes - load.state_bytes:
            raise CapacityError(f"node {node.address} has no room for the KV")
        stages.append(PlannedStage(device, load, plan.kv_tokens, paged_bytes=int(paged)))
    return replace(plan, stages=tuple(stages))
