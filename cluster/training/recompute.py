"""Each stage's entries as a training run would hold them, and which of them it would recompute.

`stagecoach plan` shows these. They change nothing that is served.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple

from cluster.config.split import (
    LANGUAGE_MODULE,
    Mark,
    Marked,
    Module,
    Partitioning,
    Recompute,
    RecomputeRange,
    SplitSettings,
)
from cluster.errors import ConfigError
from cluster.plan.description import ModelDescription
from cluster.plan.splits.partition import chunk_sizes, grid_of, walk
from cluster.plan.splits.split import LayerRange


class Entry(NamedTuple):
    """`number` counts layers, and then MTP layers, through the module."""

    module: str
    kind: Literal["embedding", "layer", "mtp", "output"]
    number: int | None = None
    recompute: Mark = "none"


Partition = list[list[list[Entry]]]  # Indexed by stage, then chunk.
_Chunks = dict[tuple[int, int], list[Entry]]  # One module's, by stage and chunk, in token order.


def partition_of(
    split: SplitSettings, ranges: Sequence[LayerRange], encoder_layers: int = 0
) -> Partition:
    """Every module's entries, with their marks. An encoder precedes the embedding."""
    stages, parts = 1 + max(part.stage for part in ranges), []
    if encoder_layers and not split.modules:
        sizes = {(ranges[0].stage, 0): encoder_layers}
        parts.append(_filled("vision", encoder_layers, Partitioning(), sizes))
    for module in split.modules or [Module(name=LANGUAGE_MODULE)]:
        how = split if module.name == LANGUAGE_MODULE else module
        layers = module.layers or ranges[-1].end
        if how is split and not split.is_partitioned:
            sizes = {(part.stage, 0): part.end - part.start for part in ranges}
        else:
            sizes = chunk_sizes(layers, how, stages, split)
        chunks = _filled(module.name, layers, how, sizes)
        parts.append(_marked(chunks, how.recompute) if how.recompute else chunks)
    partition: Partition = [[] for _ in range(stages)]
    for place in sorted(walk(stages, split)):
        partition[place[0]].append([entry for part in parts for entry in part.get(place, ())])
    return partition


def kept_bytes(stage: list[list[Entry]], model: ModelDescription, tokens: int) -> int:
    """16-bit activations that a stage keeps of one sequence for a backward pass, roughly."""
    heads = next((layer.attention.heads for layer in model.layers if layer.attention), 0)
    width = model.hidden_size
    each = {"full": 2 * width, "selective": 34 * width, "none": 34 * width + 5 * heads * tokens}
    own = (entry for chunk in stage for entry in chunk if entry.module == LANGUAGE_MODULE)
    return tokens * sum(each[entry.recompute] for entry in own if entry.number is not None)


def _filled(
    module: str, layers: int, how: Partitioning, sizes: dict[tuple[int, int], int]
) -> _Chunks:
    """Counted entries fill `sizes` in order. The others go on top."""
    embedding, output = [Entry(module, "embedding")], [Entry(module, "output")]
    mtp = [Entry(module, "mtp", layers + index) for index in range(how.mtp_layers)]
    counted = iter(
        embedding * how.count_embedding
        + [Entry(module, "layer", index) for index in range(layers)]
        + mtp * how.count_mtp
        + output * how.count_output
    )
    chunks = {place: list(islice(counted, size)) for place, size in sizes.items()}
    used = [entries for entries in chunks.values() if entries]
    if not how.count_embedding:
        used[0][:0] = embedding
    if not how.count_output:
        used[-1] += output
    if not how.count_mtp:
        used[-1][-1:-1] = mtp
    return chunks


def _marked(chunks: _Chunks, recompute: Recompute) -> _Chunks:
    layers = {at: [e for e in chunk if e.number is not None] for at, chunk in chunks.items()}
    if recompute.ranges is not None:
        marks = _by_range(recompute.ranges, sum(map(len, layers.values())))
    else:
        marks = _by_count(recompute.selective, "selective", layers)
        marks |= _by_count(recompute.full, "full", layers)
    return {
        place: [entry._replace(recompute=marks.get(entry.number, "none")) for entry in chunk]
        for place, chunk in chunks.items()
    }


def _by_count(value: Marked, mark: Mark, layers: _Chunks) -> dict[int | None, Mark]:
    if value is True:
        return {entry.number: mark for chunk in layers.values() for entry in chunk}
    stages, chunks = (1 + last for last in max(layers))
    counts = grid_of(
        [value] * stages if isinstance(value, int) else value,
        stages,
        chunks,
        f"recompute.{mark}",
        lambda count, chunk: count // chunks + (chunk < count % chunks),
    )
    marks: dict[int | None, Mark] = {}
    for (stage, chunk), entries in sorted(layers.items()):
        if (count := counts[chunk][stage]) > len(entries):
            raise ConfigError(
                f"recompute.{mark} marks {count} layers in chunk {chunk} of stage {stage}, "
                f"which has {len(entries)}"
            )
        marks |= {entry.number: mark for entry in entries[:count]}
    return marks


def _by_range(ranges: Sequence[RecomputeRange], layers: int) -> dict[int | None, Mark]:
    marks: dict[int | None, Mark] = {}
    reached = 0
    for part in ranges:
        if part.first < reached:
            raise ConfigError(
                f"recompute.ranges must be in order: the one from layer {part.first} "
                f"follows one that runs to layer {reached - 1}"
            )
        reached = part.first + part.count if part.count else layers
        if part.first >= layers or reached > layers:
            raise ConfigError(
                f"the recompute range from layer {part.first} runs past the last, {layers - 1}"
            )
        marks |= dict.fromkeys(range(part.first, reached), part.option)
    return marks
