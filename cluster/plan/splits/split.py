"""The split that the settings ask for, as layer ranges."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from cluster.config.split import SplitSettings
from cluster.errors import ConfigError
from cluster.plan.splits.partition import chunk_sizes
from cluster.plan.splits.schedule import PipelineSchedule


class LayerRange(NamedTuple):
    """Layers `start` to `end`, exclusive, and the stage that holds them."""

    stage: int
    start: int
    end: int


def ranges_from_counts(counts: Sequence[int], layers: int) -> list[LayerRange]:
    if sum(counts) != layers:
        listed = ",".join(map(str, counts))
        raise ConfigError(f"layers {listed} add up to {sum(counts)}, but the model has {layers}")
    cuts = pairwise(accumulate(counts, initial=0))
    return [LayerRange(stage, start, end) for stage, (start, end) in enumerate(cuts)]


def given_ranges(split: SplitSettings, layers: int, stages: int) -> list[LayerRange] | None:
    """The ranges in execution order, or None if the planner is to choose the cuts."""
    if stages > layers:
        raise ConfigError(f"cannot split {layers} layers over {stages} stages: each needs a layer")
    if split.layers:
        return ranges_from_counts(split.layers, layers)
    if split.schedule:
        listed = PipelineSchedule(split.schedule, layers).stages
        return [LayerRange(i, stage.start_layer, stage.end_layer) for i, stage in enumerate(listed)]
    if not split.is_partitioned:
        return None
    ranges, slot = [], -split.count_embedding  # A counted embedding has the slot before layer 0.
    for (stage, _), size in chunk_sizes(layers, split, stages, split).items():
        if (start := max(0, slot)) < (end := min(layers, slot + size)):
            ranges.append(LayerRange(stage, start, end))
        slot += size
    if idle := set(range(stages)) - {part.stage for part in ranges}:
        raise ConfigError(f"this split leaves stage {min(idle)} with no layer: use fewer stages")
    return ranges


def settings_for(ranges: Sequence[LayerRange]) -> dict[str, object]:
    """The settings under which `given_ranges` gives these ranges back."""
    stages, layers = 1 + max(part.stage for part in ranges), ranges[-1].end
    sizes, previous = list[list[int]](), stages
    for stage, start, end in ranges:
        if stage <= previous:
            sizes.append([0] * stages)
        sizes[-1][stage], previous = end - start, stage
    if len(sizes) == 1:
        return {"layers": tuple(sizes[0])}
    base = layers // stages // len(sizes)
    return {"offsets": tuple(tuple(size - base for size in chunk) for chunk in sizes)}
