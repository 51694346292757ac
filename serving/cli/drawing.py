"""Draw a split in the terminal, from stages shaped as in `/v1/pipeline`."""

from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from cluster.plan.shortfall import size

_BAR_CELLS = 16


def console(file: TextIO | None = None) -> Console:
    """In a pipe or a log, nothing is wrapped."""
    options: dict[str, Any] = {"file": file, "markup": False, "highlight": False, "emoji": False}
    return Console(**options) if Console(file=file).is_terminal else Console(**options, width=240)


def table(*columns: str) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        drawn.add_column(name, overflow="fold")
    return drawn


def split_table(stages: Sequence[Mapping[str, Any]], ascii_only: bool = False) -> Table:
    """A row for each stage, which may hold several ranges."""
    timed = all(entry["predicted_step_ms"] is not None for entry in stages)
    columns = ["stage", "node", "device", "layers", "", "weights", "KV", "KV room"]
    drawn = table(*columns, *["predicted"] * timed)
    layers = stages[-1]["end_layer"]
    for number in sorted({entry["stage"] for entry in stages}):
        ranges = [entry for entry in stages if entry["stage"] == number]
        stage, cells = ranges[0], min(layers, _BAR_CELLS)
        held = set()
        for part in ranges:
            first = part["start_layer"] * cells // layers
            held |= set(range(first, max(first + 1, part["end_layer"] * cells // layers)))
        drawn.add_row(
            str(number),
            stage["address"],
            stage["device_name"],
            ", ".join(map(_layers, ranges)),
            "".join((".#" if ascii_only else "·█")[cell in held] for cell in range(cells)),
            size(stage["weight_bytes"]),
            size(stage["kv_bytes"]),
            f"{stage['kv_capacity_tokens']:,}",
            *[f"{stage['predicted_step_ms']:.1f} ms"] if timed else [],
        )
    return drawn


def show_split(out: Console, stages: Sequence[Mapping[str, Any]]) -> None:
    out.print(split_table(stages, out.options.ascii_only))


def show_memory(out: Console, state: Mapping[str, Any]) -> None:
    """`state` is an answer to `/v1/pipeline`."""
    if state.get("resident_bytes") and any(stage["device"] == "cpu" for stage in state["stages"]):
        resident = size(state["resident_bytes"])
        out.print(f"Workers hold {resident} now. On CPUs, KV takes memory only as it is used.")


def _layers(entry: Mapping[str, Any]) -> str:
    first, last = entry["start_layer"], entry["end_layer"] - 1
    span = f"{first}-{last}" if last > first else str(first)
    has_head = entry["has_lm_head"] or entry.get("shares_lm_head", False)
    return "embed+" * entry["has_embedding"] + span + "+head" * has_head
