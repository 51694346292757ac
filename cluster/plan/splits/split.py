"""The split that the settings ask for, as layer ranges and as a partition."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from cluster.config.split import LANGUAGE_MODULE, VISION_MODULE, Module, Partitioning, SplitSettings
from cluster.errors import ConfigError
from cluster.plan.splits.partition import Partition, chunk_sizes, fill, join, walk
from cluster.plan.splits.recompute import marked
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
    partition = _partitioned(LANGUAGE_MODULE, layers, split, split, stages)
    ranges: list[LayerRange] = []
    for stage, chunk in walk(stages, split.chunk_count, split.placement):
        if count := sum(entry.kind == "layer" for entry in partition[stage][chunk]):
            start = ranges[-1].end if ranges else 0
            ranges.append(LayerRange(stage, start, start + count))
    if idle := set(range(stages)) - {part.stage for part in ranges}:
        raise ConfigError(f"this split leaves stage {min(idle)} with no layer: use fewer stages")
    return ranges


def settings_for(ranges: Sequence[LayerRange]) -> dict[str, Any]:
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


def partition_of(
    split: SplitSettings, ranges: Sequence[LayerRange], encoder_layers: int = 0
) -> Partition:
    """Every module's entries, with their recompute marks. An encoder precedes the embedding."""
    stages, layers = 1 + max(part.stage for part in ranges), ranges[-1].end
    parts = []
    for module in split.modules or [Module(name=LANGUAGE_MODULE)]:
        how = split if module.name == LANGUAGE_MODULE else module
        if how is split and not split.is_partitioned:
            sizes = [[part.end - part.start for part in ranges]]
            partition = fill(module.name, layers, how, sizes, split.placement)
        else:
            partition = _partitioned(module.name, module.layers or layers, how, split, stages)
        parts.append(marked(partition, how.recompute) if how.recompute else partition)
    if encoder_layers and not split.modules:
        sizes = [[0] * stages for _ in parts[0][0]]
        sizes[0][ranges[0].stage] = encoder_layers
        parts.insert(0, fill(VISION_MODULE, encoder_layers, Partitioning(), sizes, split.placement))
    return join(parts)


def _partitioned(
    name: str, layers: int, how: Partitioning, split: SplitSettings, stages: int
) -> Partition:
    sizes = chunk_sizes(layers, how, stages, split.chunk_count, split.placement)
    return fill(name, layers, how, sizes, split.placement)
