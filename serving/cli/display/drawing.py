"""Draw a split in the terminal, from stages shaped as in `/v1/pipeline`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from cluster.plan.choosing.shortfall import size
from serving.cli.display.tables import GAP, draws_blocks, natural_width, show_table
from serving.cli.display.terminal import say, width_of

Stages = Sequence[Mapping[str, Any]]

_MOST_CELLS, _FEWEST_CELLS = 16, 6
_BAR_COLUMN = 4


def show_split(stages: Stages, file: TextIO | None = None) -> None:
    """A row for each stage, which may hold several ranges."""
    file, layers = file or sys.stdout, stages[-1]["end_layer"]
    timed = all(entry["predicted_step_ms"] is not None for entry in stages)
    numbers = sorted({entry["stage"] for entry in stages})
    held = [[entry for entry in stages if entry["stage"] == number] for number in numbers]
    heading = ["stage", "node", "device", "layers", "weights", "KV", "KV room"]
    rows = [heading + ["predicted"] * timed, *(_row(ranges, timed) for ranges in held)]
    room = min(_MOST_CELLS, width_of(file) - natural_width(rows) - GAP)  # The bar gives way first.
    if room >= _FEWEST_CELLS:
        marks = "·█" if draws_blocks(file) else ".#"
        bars = (_bar(ranges, layers, min(layers, room), marks) for ranges in held)
        for row, bar in zip(rows, ["", *bars], strict=True):
            row.insert(_BAR_COLUMN, bar)
    show_table(rows, file=file)


def _row(ranges: Stages, timed: bool) -> list[str]:
    stage = ranges[0]
    return [
        str(stage["stage"]),
        stage["address"],
        stage["device_name"],
        ", ".join(map(_layers, ranges)),
        size(stage["weight_bytes"]),
        size(stage["kv_bytes"]),
        f"{stage['kv_capacity_tokens']:,}",
        *([f"{stage['predicted_step_ms']:.1f} ms"] if timed else []),
    ]


def _bar(ranges: Stages, layers: int, cells: int, marks: str) -> str:
    held = set[int]()
    for part in ranges:
        first = part["start_layer"] * cells // layers
        held |= set(range(first, max(first + 1, part["end_layer"] * cells // layers)))
    return "".join(marks[cell in held] for cell in range(cells))


def show_memory(state: Mapping[str, Any]) -> None:
    """`state` is an answer to `/v1/pipeline`."""
    if state.get("resident_bytes") and any(stage["device"] == "cpu" for stage in state["stages"]):
        resident = size(state["resident_bytes"])
        say(f"Workers hold {resident} now. On CPUs, KV takes memory only as it is used.")


def _layers(entry: Mapping[str, Any]) -> str:
    first, last = entry["start_layer"], entry["end_layer"] - 1
    span = f"{first}-{last}" if last > first else str(first)
    return "embed+" * entry["has_embedding"] + span + "+head" * entry["has_lm_head"]
