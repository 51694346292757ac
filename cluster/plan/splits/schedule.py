"""The simplest plan: one range of layers on each node."""

from collections.abc import Mapping
from dataclasses import dataclass

from cluster.errors import ConfigError


@dataclass(frozen=True)
class PipelineStage:
    """`end_layer` is exclusive."""

    node_id: str
    start_layer: int
    end_layer: int
    has_embedding: bool
    has_lm_head: bool


class PipelineSchedule:
    """`assignments` is `{node: (start, end)}`, in any order, and must cover each layer once."""

    def __init__(self, assignments: Mapping[str, tuple[int, int]], total_layers: int) -> None:
        if total_layers < 1:
            raise ConfigError(f"a schedule needs at least one layer, not {total_layers}")
        self.total_layers = total_layers
        self.stages: list[PipelineStage] = []
        reached = 0
        for node, (start, end) in sorted(assignments.items(), key=lambda item: tuple(item[1])):
            if end <= start:
                raise ConfigError(f"node {node} has an empty range of layers, ({start}, {end})")
            if start < 0 or end > total_layers:
                raise ConfigError(
                    f"node {node} has {_named(start, end)}, "
                    f"but the model has {_named(0, total_layers)}"
                )
            if start > reached:
                raise ConfigError(f"there is a gap: no node has {_named(reached, start)}")
            if start < reached:
                both = f"{self.stages[-1].node_id} and {node}"
                raise ConfigError(f"nodes {both} overlap on {_named(start, min(end, reached))}")
            self.stages.append(PipelineStage(node, start, end, start == 0, end == total_layers))
            reached = end
        if reached < total_layers:
            raise ConfigError(f"there is a gap: no node has {_named(reached, total_layers)}")

    @property
    def num_stages(self) -> int:
        return len(self.stages)

    @property
    def output_node(self) -> str:
        return self.stages[-1].node_id

    @property
    def assignments(self) -> dict[str, tuple[int, int]]:
        return {stage.node_id: (stage.start_layer, stage.end_layer) for stage in self.stages}

    def stage_for_layer(self, layer: int) -> PipelineStage | None:
        return next((s for s in self.stages if s.start_layer <= layer < s.end_layer), None)

    def __repr__(self) -> str:
        return f"PipelineSchedule({self.assignments}, {self.total_layers})"


def _named(start: int, end: int) -> str:
    return f"layer {start}" if end == start + 1 else f"layers {start} to {end - 1}"
