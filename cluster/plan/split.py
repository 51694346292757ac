"""Cut a model into one contiguous range of layers for each stage."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from cluster.errors import ConfigError
from cluster.plan.description import ModelDescription

# The head runs for generated tokens only, which we take to be half of all tokens.
HEAD_SHARE = 0.5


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


def balanced_counts(model: ModelDescription, stages: int) -> list[int]:
    """Layers for each of `stages` equal stages, the last of which also runs the head."""
    layers = len(model.layers)
    if stages > layers:
        raise ConfigError(f"cannot split {layers} layers over {stages} stages: each needs a layer")
    mean_layer = sum(layer.parameters for layer in model.layers) / layers
    extra = [0.0] * (stages - 1) + [HEAD_SHARE * model.head_parameters / mean_layer]
    counts = [1] * stages
    for _ in range(layers - stages):
        counts[min(range(stages), key=lambda stage: counts[stage] + extra[stage])] += 1
    return counts


def share_cores(cores: int, stages: int) -> list[int]:
    """Threads for each stage on one machine. Equal, because the slowest sets the pace."""
    return [max(1, cores // stages)] * stages
