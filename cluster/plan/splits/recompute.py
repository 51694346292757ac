"""Which layers training would recompute. The marks change nothing that is served."""

from collections.abc import Sequence
from typing import Any

from cluster.config.split import Mark, Recompute, RecomputeRange
from cluster.errors import ConfigError
from cluster.plan.splits.partition import Grid, Partition, nested_grid


def marked(partition: Partition, recompute: Recompute) -> Partition:
    """One module's partition, with a mark on each layer."""
    numbers = [
        [[entry.number for entry in chunk if entry.number is not None] for chunk in stage]
        for stage in partition
    ]
    if recompute.ranges is not None:
        marks = _by_range(recompute.ranges, sum(len(chunk) for stage in numbers for chunk in stage))
    else:
        marks = _by_count(recompute.selective, "selective", numbers)
        marks |= _by_count(recompute.full, "full", numbers)
    return [
        [[e._replace(recompute=marks.get(e.number, "none")) for e in chunk] for chunk in stage]
        for stage in partition
    ]


def kept_bytes(mark: Mark, hidden_size: int, heads: int, tokens: int) -> int:
    """16-bit activations that one layer keeps of one sequence for a backward pass, roughly."""
    if mark == "full":
        return 2 * hidden_size * tokens  # Its input alone.
    scores = 0 if mark == "selective" else 5 * heads * tokens
    return (34 * hidden_size + scores) * tokens


def _by_count(value: Any, mark: Mark, numbers: list[list[list[int]]]) -> dict[int | None, Mark]:
    if value is True:
        return {number: mark for stage in numbers for chunk in stage for number in chunk}
    counts = _counts(value, len(numbers), len(numbers[0]), f"recompute.{mark}")
    marks: dict[int | None, Mark] = {}
    for stage, chunks in enumerate(numbers):
        for chunk, layers in enumerate(chunks):
            if (count := counts[chunk][stage]) > len(layers):
                raise ConfigError(
                    f"recompute.{mark} marks {count} layers in chunk {chunk} of stage {stage}, "
                    f"which has {len(layers)}"
                )
            marks |= dict.fromkeys(layers[:count], mark)
    return marks


def _counts(value: Any, stages: int, chunks: int, name: str) -> Grid:
    values = [value] * stages if isinstance(value, int) else value
    return nested_grid(values, stages, chunks, name) or [
        [count // chunks + (chunk < count % chunks) for count in values] for chunk in range(chunks)
    ]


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
