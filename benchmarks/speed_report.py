"""The figures of `benchmarks.speed`, kept and shown: `python -m benchmarks.speed_report [FILE]`."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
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
    return f"{row['server']}, {row['workload']}"


def faster_peer(row: Figures) -> str:
    return max(row["rounds"][0]["peers"], key=lambda engine: peer_rate(row, engine))


def peer_rate(row: Figures, engine: str) -> float:
    return median(turns["peers"].get(engine, 0) for turns in row["rounds"])


def ratios(row: Figures) -> list[float]:
    """Taken within each round, since the machine's speed drifts between rounds."""
    return [turns["ours"] / turns["theirs"] for turns in row["rounds"]]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def report(figures: Figures) -> None:
    rows = figures["rows"]
    for _, [*alike] in groupby(rows.values(), lambda row: "stage" in row["server"]):
        peers = list(dict.fromkeys(peer for row in alike for peer in row["rounds"][0]["peers"]))
        heads = ["Row", "Stagecoach", *peers, "Ratio to the faster", "Rounds", "Share of the limit"]
        table(heads, (_speed(row, peers, figures["cores"]) for row in alike))
    _machine(figures)
    starts = {row["server"]: f"{row['start_s']:.1f} s" for row in rows.values()}
    table(["Server", "From launch to serving"], starts.items())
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


def _speed(row: Figures, peers: list[str], cores: int) -> list[object]:
    ours, found = _median(row, "ours"), ratios(row)
    rates = (f"{rate:.1f}" if rate else "" for rate in (ours, *(peer_rate(row, e) for e in peers)))
    spread, share = f"{min(found):.2f} to {max(found):.2f}", ours / row["limits"][str(cores)]
    return [label(row), *rates, f"**{median(found):.2f}**", spread, f"{share:.0%}"]


def _machine(figures: Figures) -> None:
    speeds = sorted(figures["machine"].items(), key=lambda item: int(item[0]))
    table(
        ["Cores", "Memory read", "float32", "int8", "bfloat16"],
        (
            [n, f"{read / 1e9:.1f} GB/s", *(f"{rate / 1e9:.0f} GOP/s" for rate in rates)]
            for n, (read, *rates) in speeds
        ),
    )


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
