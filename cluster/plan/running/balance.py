"""What measured steps say of the nodes that ran them, and what another split would gain."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from cluster.config import PipelineSettings
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.devices import ANY_CPU
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.running.steps import Sample
from cluster.plan.splits.split import LayerRange

_FIXED_SHARE = 0.1  # Any step may cost a stage as much as this share of the model's layers.
_CLEARLY = 1.5


def rated(plan: Plan, samples: Sequence[Sample], nodes: Sequence[Node]) -> list[Node]:
    """`nodes` as timed, but for those of `plan` that ran its steps slower than the others did.

    Predictions are off by a factor that nobody knows, so steps only compare nodes that ran them.
    """
    found = [_slowdowns(plan, sample, nodes) for sample in samples]
    return [
        replace(node, speed=node.best_speed.scaled(1 / median(one[node.id] for one in found)))
        if found and node.id in plan.node_ids
        else node
        for node in nodes
    ]


def slower_than_timed(plan: Plan, samples: Sequence[Sample], nodes: Sequence[Node]) -> set[str]:
    pairs = zip(nodes, rated(plan, samples, nodes), strict=True)
    return {a.id for a, b in pairs if a.best_speed.flops > _CLEARLY * b.best_speed.flops}


def change_since(plan: Plan, nodes: Sequence[Node]) -> float:
    """How many times its nodes' relative speeds differ from those that it was made for."""
    speeds = {node.id: node.best_speed for node in nodes}
    planned = (stage.device.node for stage in plan.stages)
    changes = [speeds[node.id].flops / node.best_speed.flops for node in planned]
    return max(changes) / min(changes)


def _slowdowns(plan: Plan, sample: Sample, nodes: Sequence[Node]) -> dict[str, float]:
    """A step's fixed cost, if charged to a few layers, would make their node look slow for ever.

    So a node has the benefit of that doubt, unless it is the one that the others wait for.
    """
    measured, loads = _by_node(plan, sample), plan.loads(sample.costs, nodes)

    def assuming(fixed_layers: float) -> dict[str, float]:
        predicted = defaultdict[str, float](float)
        for index, (stage, load) in enumerate(zip(plan.stages, loads, strict=True)):
            share = 1 + fixed_layers / len(plan.layer_set(index))
            predicted[stage.device.node.id] += load.compute_s * share
        ratios = {node_id: measured[node_id] / predicted[node_id] for node_id in measured}
        return {node_id: ratio / min(ratios.values()) for node_id, ratio in ratios.items()}

    plain, doubted = assuming(0), assuming(_FIXED_SHARE * plan.ranges[-1].end)
    slowest = max(measured, key=measured.__getitem__)
    return {i: plain[i] if i == slowest else min(plain[i], doubted[i]) for i in measured}


def pace(plan: Plan, sample: Sample, settings: PipelineSettings) -> float:
    """The time really taken for a unit of work, at what is optimized. Any two splits compare."""
    by_stage = [0.0] * len(plan.stages)
    for part, seconds in zip(plan.ranges, sample.seconds, strict=True):
        by_stage[part.stage] += seconds
    turn_s = sample.stretch * max(sample.seconds)
    if settings.cluster.optimize == "latency":
        return turn_s * len(by_stage) / _work(sample)
    return max(turn_s, *by_stage) / _work(sample)


def node_paces(plan: Plan, sample: Sample) -> dict[str, float]:
    """Each node's time for its part of a unit of work."""
    return {node_id: s / _work(sample) for node_id, s in _by_node(plan, sample).items()}


def predicted_s(
    costs: Costs, plan: Plan, nodes: Sequence[Node], settings: PipelineSettings
) -> float:
    """For a step, at what is optimized and at the speeds of `nodes`."""
    steps = [load.step_s for load in plan.loads(costs, nodes)]
    return sum(steps) if settings.cluster.optimize == "latency" else max(steps)


def _work(sample: Sample) -> float:
    whole = LayerRange(0, 0, len(sample.costs.model.layers))
    return sample.costs.of_ranges(ANY_CPU, [whole]).compute_s


def _by_node(plan: Plan, sample: Sample) -> dict[str, float]:
    found = defaultdict[str, float](float)
    for part, seconds in zip(plan.ranges, sample.seconds, strict=True):
        found[plan.stages[part.stage].device.node.id] += seconds
    return found


def gain(
    model: ModelDescription,
    settings: PipelineSettings,
    current: Plan,
    other: Plan,
    nodes: Sequence[Node],
    sample: Sample | None = None,
) -> float:
    """How many times as fast `other` should be, at the step of `sample` or else the planner's."""
    costs = sample.costs if sample else Costs(model, settings.model.dtype)
    now_s, then_s = (predicted_s(costs, plan, nodes, settings) for plan in (current, other))
    return now_s / then_s
