"""Which nodes have which rank folders, where each was given only the shards that it needs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cluster.checkpoint.meta import Topology, rank_names
from cluster.config import PipelineSettings
from cluster.config.split import NO_CUTS
from cluster.errors import CapacityError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.splits.split import settings_for
from cluster.runtime.model_info import ModelInfo


class ShardMap:
    """`ranks` are the folders that each node has, by its id."""

    def __init__(self, model: ModelInfo, shards: Topology, ranks: Mapping[str, set[int]]) -> None:
        self._model, self._shards, self._ranks = model, shards, ranks

    @classmethod
    def unless_complete(cls, model: ModelInfo, ranks: Mapping[str, set[int]]) -> "ShardMap | None":
        """None if every node has every folder, and so can load any layer."""
        assert model.shards
        is_complete = all(len(own) == sum(model.shards.degrees) for own in ranks.values())
        return None if is_complete else cls(model, model.shards, ranks)

    def can_load(self, plan: Plan) -> bool:
        return all(
            self._has(plan.stages[planned.stage].device.node, stored.stage)
            for planned in plan.ranges
            for stored in self._shards.ranges
            if max(planned.start, stored.start) < min(planned.end, stored.end)
        )

    def pin(
        self, nodes: Sequence[Node], settings: PipelineSettings
    ) -> tuple[list[Node], PipelineSettings]:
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
        return labelled, settings.updated(nodes=tuple(f"{x}=here" for x in labels))

    def plan(
        self,
        propose: Callable[[Sequence[Node]], Plan],
        nodes: Sequence[Node],
        settings: PipelineSettings,
    ) -> Plan:
        """Tries `propose` on `nodes`, then on those with every folder, then the stored split."""
        stages = range(len(self._shards.degrees))
        whole = [node for node in nodes if all(self._has(node, stage) for stage in stages)]
        for some in filter(None, (nodes, whole)):
            with contextlib.suppress(CapacityError):
                if self.can_load(plan := propose(some)):
                    return plan
        stored = NO_CUTS | settings_for(self._shards.ranges) | {"tp": self._shards.degrees}
        pinned = self.pin(nodes, settings.updated(**stored))
        return plan_pipeline(self._model.description, *pinned)

    def _has(self, node: Node, stage: int) -> bool:
        return set(self._shards.ranks_of(stage)) <= self._ranks[node.id]
