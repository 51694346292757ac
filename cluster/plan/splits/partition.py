"""Divide a module's layers among the chunks of the stages, by even shares and offsets."""

from collections.abc import Callable, Sequence

from cluster.config.split import Partitioning, SplitSettings
from cluster.errors import ConfigError


def walk(stages: int, split: SplitSettings) -> list[tuple[int, int]]:
    """Every (stage, chunk), in the order that a token passes through them."""
    return [
        (stages - 1 - stage if split.placement == "v" and chunk % 2 else stage, chunk)
        for chunk in range(split.chunk_count)
        for stage in range(stages)
    ]


def grid_of(
    values: Sequence[int | Sequence[int]],
    stages: int,
    chunks: int,
    name: str,
    share: Callable[[int, int], int],
) -> list[Sequence[int]]:
    """By chunk, then stage. Of values given by stage alone, a chunk gets `share(value, chunk)`."""
    flat = [value for value in values if isinstance(value, int)]
    rows = [value for value in values if not isinstance(value, int)]
    if rows and len(rows) != chunks:
        raise ConfigError(f"{name} has {len(rows)} lists, but there are {chunks} chunks")
    for row in rows or [flat]:
        if len(row) != stages:
            raise ConfigError(f"{name} has {len(row)} values, but there are {stages} stages")
    return rows or [[share(value, chunk) for value in flat] for chunk in range(chunks)]


def chunk_sizes(
    layers: int, how: Partitioning, stages: int, split: SplitSettings
) -> dict[tuple[int, int], int]:
    """The slots in each chunk, in the order of `walk`: an even share, plus its offset."""
    slots = layers + how.count_mtp * how.mtp_layers + how.count_embedding + how.count_output
    places, chunks = walk(stages, split), split.chunk_count
    base, left = divmod(slots, len(places))
    if how.offsets is None:
        return {place: base + (index < left) for index, place in enumerate(places)}

    def share(offset: int, chunk: int) -> int:
        return offset // chunks + (chunk == chunks - 1) * (offset % chunks)

    offsets = grid_of(how.offsets, stages, chunks, "offsets", share)
    sizes = {(stage, chunk): base + offsets[chunk][stage] for stage, chunk in places}
    for (stage, chunk), size in sizes.items():
        if size < 0:
            raise ConfigError(f"offsets leave chunk {chunk} of stage {stage} with {size} layers")
    if (dealt := sum(sizes.values())) != slots:
        raise ConfigError(
            f"offsets deal out {dealt} layers, but there are {slots}: with {base} in each chunk, "
            f"they must add up to {left}"
        )
    return sizes
