"""Divide a module's embedding, layers and output among the chunks of the stages."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from cluster.config.split import Mark, Partitioning, Placement
from cluster.errors import ConfigError

Grid = list[list[int]]  # A number for each chunk, then each stage.


class Entry(NamedTuple):
    """`number` counts layers, and then MTP layers, through the module."""

    module: str
    kind: Literal["embedding", "layer", "mtp", "output"]
    number: int | None = None
    recompute: Mark = "none"


Partition = list[list[list[Entry]]]  # Indexed by stage, then chunk.


def walk(stages: int, chunks: int, placement: Placement) -> list[tuple[int, int]]:
    """Every (stage, chunk), in the order that a token passes through them."""
    return [
        (stages - 1 - stage if placement == "v" and chunk % 2 else stage, chunk)
        for chunk in range(chunks)
        for stage in range(stages)
    ]


def nested_grid(values: Sequence[Any], stages: int, chunks: int, name: str) -> Grid | None:
    """`values` if they are given by chunk and stage, or None if by stage alone."""
    nested = bool(values) and not isinstance(values[0], int)
    if nested and len(values) != chunks:
        raise ConfigError(f"{name} has {len(values)} lists, but there are {chunks} chunks")
    for row in values if nested else [values]:
        if len(row) != stages:
            raise ConfigError(f"{name} has {len(row)} values, but there are {stages} stages")
    return [list(row) for row in values] if nested else None


def chunk_sizes(
    layers: int, how: Partitioning, stages: int, chunks: int, placement: Placement
) -> Grid:
    """The slots in each chunk: an even share, plus its offset."""
    slots = layers + how.count_mtp * how.mtp_layers + how.count_embedding + how.count_output
    base = slots // stages // chunks
    sizes = [[base] * stages for _ in range(chunks)]
    if how.offsets is None:
        for stage, chunk in walk(stages, chunks, placement)[: slots - base * stages * chunks]:
            sizes[chunk][stage] += 1
        return sizes
    flat: Any = how.offsets
    offsets = nested_grid(flat, stages, chunks, "offsets") or [
        [offset // chunks + (chunk == chunks - 1) * (offset % chunks) for offset in flat]
        for chunk in range(chunks)
    ]
    for stage, chunk in walk(stages, chunks, placement):
        sizes[chunk][stage] += offsets[chunk][stage]
        if sizes[chunk][stage] < 0:
            raise ConfigError(
                f"offsets leave chunk {chunk} of stage {stage} with {sizes[chunk][stage]} layers"
            )
    if (dealt := sum(map(sum, sizes))) != slots:
        raise ConfigError(
            f"offsets deal out {dealt} layers, but there are {slots}: with {base} in each chunk, "
            f"they must add up to {slots - base * stages * chunks}"
        )
    return sizes


def fill(
    module: str, layers: int, how: Partitioning, sizes: Grid, placement: Placement
) -> Partition:
    """Counted entries fill `sizes` in order. The others go on top."""
    embedding, output = [Entry(module, "embedding")], [Entry(module, "output")]
    mtp = [Entry(module, "mtp", layers + index) for index in range(how.mtp_layers)]
    counted = iter(
        embedding * how.count_embedding
        + [Entry(module, "layer", index) for index in range(layers)]
        + mtp * how.count_mtp
        + output * how.count_output
    )
    stages, chunks = len(sizes[0]), len(sizes)
    partition: Partition = [[[] for _ in range(chunks)] for _ in range(stages)]
    used = []
    for stage, chunk in walk(stages, chunks, placement):
        if entries := list(islice(counted, sizes[chunk][stage])):
            partition[stage][chunk] = entries
            used.append(entries)
    first, last = used[0], used[-1]
    if not how.count_embedding:
        first[:0] = embedding
    if not how.count_output:
        last += output
    if not how.count_mtp:
        last[-1:-1] = mtp
    return partition


def join(modules: Sequence[Partition]) -> Partition:
    """Several modules' partitions as one, chunk by chunk, in the order given."""
    return [
        [[entry for part in chunk for entry in part] for chunk in zip(*stage, strict=True)]
        for stage in zip(*modules, strict=True)
    ]
