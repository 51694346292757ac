"""Which nodes have which rank folders, where each was given only the shards that it needs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from cluster.checkpoint.meta import Topology, present_ranks, rank_names
from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.errors import CapacityError, ModelError
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import plan_pipeline
from cluster.plan.replan import NO_CUTS
from cluster.plan.split import given_ranges, settings_for
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env.connect import on_node


class ShardMap:
    """`ranks` are the folders that each node has, by its id."""

    def __init__(self, model: ModelInfo, shards: Topology, ranks: Mapping[str, set[int]]) -> None:
        self._model, self._shards, self._ranks = model, shards, ranks

    @classmethod
    def scattered(
        cls, model: ModelInfo, nodes: Sequence[Node], timeout_s: float
    ) -> "ShardMap | None":
        """None if any of `nodes` can load any layer. One that does not answer has nothing."""
        if not model.shards or model.source.commit or not nodes:
            return None
        look = ray.remote(_rank_folders).options
        calls = {look(num_cpus=0, **on_node(n.id)).remote(model.source): n.id for n in nodes}
        done, late = ray.wait(list(calls), num_returns=len(calls), timeout=timeout_s)
        for call in late:
            ray.cancel(call)
        ranks = {
            node_id: _answer(call) if call in done else set() for call, node_id in calls.items()
        }
        is_whole = all(len(own) == sum(model.shards.degrees) for own in ranks.values())
        return None if is_whole else cls(model, model.shards, ranks)

    def can_load(self, plan: Plan) -> bool:
        return all(
            self._has(plan.stages[planned.stage].device.node, stored.stage)
            for planned in plan.ranges
            for stored in self._shards.ranges
            if max(planned.start, stored.start) < min(planned.end, stored.end)
        )

    def pin(self, nodes: Sequence[Node], settings: Settings) -> tuple[list[Node], Settings]:
        """Labels and selectors that keep each stored stage to the nodes that have its folders."""
        labels = {f"shards-{stage}": stage for stage in range(len(self._shards.degrees))}
        for stage in labels.values():
            if not any(self._has(node, stage) for node in nodes):
                wanted = rank_names(list(self._shards.ranks_of(stage)))
                raise CapacityError(f"no node has {wanted} of {self._model.source.name}")
        labelled = []
        for node in nodes:
            own = {label: "here" for label, stage in labels.items() if self._has(node, stage)}
            labelled.append(replace(node, labels={**node.labels, **own}))
        return labelled, settings.model_copy(update={"nodes": tuple(f"{x}=here" for x in labels)})

    def plan(
        self, propose: Callable[[Sequence[Node]], Plan], nodes: Sequence[Node], settings: Settings
    ) -> Plan:
        """What `propose` makes of `nodes` or of those with every folder, or the stored split."""
        stages = range(len(self._shards.degrees))
        whole = [node for node in nodes if all(self._has(node, stage) for stage in stages)]
        for some in filter(None, (nodes, whole)):
            with contextlib.suppress(CapacityError):
                if self.can_load(plan := propose(some)):
                    return plan
        stored = NO_CUTS | settings_for(self._shards.ranges) | {"tp": self._shards.degrees}
        pinned = self.pin(nodes, settings.model_copy(update=stored))
        return plan_pipeline(self._model.description, *pinned)

    def _has(self, node: Node, stage: int) -> bool:
        return set(self._shards.ranks_of(stage)) <= self._ranks[node.id]


def beside_shards(
    nodes: list[Node], model: ModelInfo, settings: Settings
) -> tuple[list[Node], Settings]:
    """On the stored split, with no nodes named, each stage starts where its folders are."""
    shards, layers = model.shards, len(model.description.layers)
    if not shards or len(nodes) < 2 or settings.nodes or settings.schedule:
        return nodes, settings
    if settings.stage_count != len(shards.degrees):
        return nodes, settings
    if given_ranges(settings, layers, len(shards.degrees)) != list(shards.ranges):
        return nodes, settings
    shard_map = ShardMap.scattered(model, nodes, settings.node_wait + settings.stage_timeout)
    return shard_map.pin(nodes, settings) if shard_map else (nodes, settings)


def _answer(call: Any) -> set[int]:
    try:
        return set(ray.get(call))
    except ray.exceptions.RayError:
        return set()


def _rank_folders(source: ModelSource) -> list[int]:
    try:
        return present_ranks(source.folder())
    except ModelError:
        return []
