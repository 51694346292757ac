"""How slow each node has turned, from the steps that it serves, and what a move would gain."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cluster.config import PipelineSettings
from cluster.plan.costs import Costs, Load
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.workload import Steps

_LEAST_STEPS = 4
_SHARED_ERROR = 2.0  # Up to this, a slowdown of every node at once is put down to the workload.
_MEMORY_S = 3600  # After this long, a node that was left for being slow gets another chance.


class NodeSlowdowns:
    """Predictions are off by a factor that nodes share, so each is compared with the best seen."""

    def __init__(self, model: ModelDescription, settings: PipelineSettings) -> None:
        self._model, self._dtype = model, settings.model.dtype
        self._best = float("inf")
        self._surveyed: dict[str, Node] = {}
        self._slowdowns: dict[str, tuple[float, float]] = {}  # Each with when it was seen.

    def observe(self, plan: Plan, decodes: Steps, now_s: float) -> None:
        """Only decodes, which the cost model predicts best."""
        recent = self._slowdowns.items()
        self._slowdowns = {i: seen for i, seen in recent if now_s - seen[1] < _MEMORY_S}
        if decodes.count < _LEAST_STEPS:
            return
        nodes = [self._surveyed.get(s.device.node.id, s.device.node) for s in plan.stages]
        loads = _loads(decodes.costs(self._model, self._dtype), plan, nodes)
        measured, predicted = defaultdict[str, float](float), defaultdict[str, float](float)
        for position, part in enumerate(plan.ranges):
            measured[nodes[part.stage].id] += decodes.seconds[position] / decodes.count
        for node, load in zip(nodes, loads, strict=True):
            predicted[node.id] += load.compute_s
        ratios = {node_id: measured[node_id] / predicted[node_id] for node_id in predicted}
        self._best = min(self._best, *ratios.values())
        usual = min(*ratios.values(), _SHARED_ERROR * self._best)
        self._slowdowns |= {node_id: (ratio / usual, now_s) for node_id, ratio in ratios.items()}

    def slowed(self, nodes: Sequence[Node]) -> list[Node]:
        """Surveyed nodes, at the speeds that they have shown since."""
        self._surveyed |= {node.id: node for node in nodes}
        return [
            replace(node, speed=node.best_speed.scaled(1 / self._slowdowns[node.id][0]))
            if node.id in self._slowdowns
            else node
            for node in nodes
        ]


def gain(
    model: ModelDescription,
    settings: PipelineSettings,
    current: Plan,
    other: Plan,
    nodes: Sequence[Node],
) -> float:
    """How many times as fast `other`, which was planned over `nodes`, is at what is optimized."""
    loads = _loads(
        Costs(model, settings.model.dtype, head_share=current.head_share), current, nodes
    )
    if settings.cluster.optimize == "latency":
        return sum(load.step_s for load in loads) / other.latency_s
    return max(load.step_s for load in loads) / other.slowest_s


def _loads(costs: Costs, plan: Plan, nodes: Sequence[Node]) -> list[Load]:
    """Each stage's, at the speeds of `nodes`."""
    speeds, loads = {node.id: node.best_speed for node in nodes}, []
    for index, stage in enumerate(plan.stages):
        speed = speeds[stage.device.node.id].scaled(stage.device.share)
        ranges = [part for part in plan.ranges if part.stage == index]
        loads.append(costs.of_ranges(replace(stage.device, speed=speed), ranges))
    return loads
