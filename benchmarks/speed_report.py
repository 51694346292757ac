"""The figures of `benchmarks.speed`, kept and shown: `python -m benchmarks.speed_report [FILE]`."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

FIGURES = Path("build/speed.json")
Figures = dict[str, Any]


def save(figures: Figures, path: Path, order: Iterable[str]) -> None:
    """What was not measured this time keeps its earlier figures."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    if all(earlier.get(key) == figures[key] for key in ("model", "cores")):
        figures = earlier | figures | {"rows": earlier["rows"] | figures["rows"]}
    rows = {name: figures["rows"][name] for name in order if name in figures["rows"]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures | {"rows": rows}, indent=1) + "\n")


def label(row: Figures) -> str:
    stages = f"{row['stages']} stage{'s' * (row['stages'] > 1)}"
    return ", ".join(filter(None, [stages, row["quantize"], row["workload"]]))


def ratios(row: Figures) -> list[float]:
    """Taken within each round, since the machine's speed drifts between rounds."""
    return [turns["ours"] / turns["theirs"] for turns in row["rounds"]]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def report(figures: Figures) -> None:
    rows = figures["rows"]
    heads = ["Row", "Stagecoach", "llama.cpp", "Ratio", "Round by round"]
    table(heads, map(_speed, rows.values()))
    _limits(figures)
    if solo := rows.get("solo"):
        print(
            f"\n{label(solo)}: {_median(solo, 'cores'):.2f} cores in use, all processes counted. "
            f"The stages work at once for {_median(solo, 'overlap'):.1%} of the time."
        )
    if crowd := rows.get("crowd"):
        _overhead(crowd)
    if bare := figures.get("bare_ray"):
        idle = sorted(figures["idle_cores"].items())
        idle += [("All of these", sum(dict(idle).values())), ("A bare Ray, apart", bare["cores"])]
        table(["Idle", "Share of one core"], ((part, f"{share:.1%}") for part, share in idle))
        heads = ["Layers", "Weights", "KV pool", "Idle worker", "Allowed", "Peak", "Ratio"]
        table(heads, (_memory(stage, bare["worker_bytes"]) for stage in figures["stages"]))


def _median(row: Figures, key: str) -> float:
    return median(turns[key] for turns in row["rounds"])


def _speed(row: Figures) -> list[object]:
    rounds = (f"{turns['ours']:.1f} / {turns['theirs']:.1f}" for turns in row["rounds"])
    rates = f"{_median(row, 'ours'):.1f}", f"{_median(row, 'theirs'):.1f} ({row['peer']})"
    return [label(row), *rates, f"{median(ratios(row)):.2f}", ", ".join(rounds)]


def _limits(figures: Figures) -> None:
    speeds = sorted(figures["machine"].items(), key=lambda item: int(item[0]))
    table(
        ["Cores", "Memory read", "float32 arithmetic"],
        (
            [n, f"{read / 1e9:.1f} GB/s", f"{flops / 1e9:.0f} GFLOP/s"]
            for n, (read, flops) in speeds
        ),
    )
    lines = []
    for row in figures["rows"].values():
        limit, ours = row["limits"][str(figures["cores"])], _median(row, "ours")
        shares = f"{ours / limit:.0%}", f"{_median(row, 'theirs') / limit:.0%}"
        lines.append([label(row), f"{limit:.1f}", *shares])
        if row["stages"] > 1 and row["workload"] == "solo":
            alone = row["limits"]["1"]
            lines.append([f"{label(row)}, for one core", f"{alone:.1f}", f"{ours / alone:.0%}", ""])
    table(["Row", "Limit", "Stagecoach", "llama.cpp"], lines)


def _overhead(row: Figures) -> None:
    rounds = [turns["overhead"] for turns in row["rounds"]]
    lines = [(part, median(shares[part] for shares in rounds)) for part in sorted(rounds[0])]
    lines.append(("All of these", median(sum(shares.values()) for shares in rounds)))
    lines.append(("The load client, apart", _median(row, "client")))
    table([label(row), "Share of the machine"], ((part, f"{share:.1%}") for part, share in lines))


def _memory(stage: Figures, idle_bytes: int) -> list[str]:
    allowed = 1.25 * stage["weight_bytes"] + stage["kv_bytes"] + idle_bytes
    sizes = stage["weight_bytes"], stage["kv_bytes"], idle_bytes, allowed, stage["peak"]
    layers = f"{stage['start_layer']}-{stage['end_layer'] - 1}"
    return [layers, *(f"{size / 1e6:.0f} MB" for size in sizes), f"{sizes[-1] / allowed:.2f}"]


if __name__ == "__main__":
    report(json.loads(Path(sys.argv[1] if sys.argv[1:] else FIGURES).read_text()))
