"""Speed against the peers, in turn, and what the server uses: `python -m benchmarks.speed`."""

import argparse
import json
import os
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks import limits, overhead
from benchmarks.launch import served
from benchmarks.peer import KINDS, LLAMA_CPP, OPENVINO, Peers, add_arguments, peers
from benchmarks.processes import Usage, descendants, frozen, peak_bytes, titles
from benchmarks.speed_report import FIGURES, Figures, label, report, save
from benchmarks.workloads import EXPERT_MODEL, WARM_UP, WORKLOADS, get, run, wait_for_mirror
from cluster.config import load_settings
from cluster.plan.description import ModelDescription
from cluster.runtime.model_info import inspect_model

FLAGS = (
    "--kv-cache-tokens=6144",  # Just what deep needs, so that an unused pool hides no waste.
    "--prefix-cache-tokens=1024",  # So that the warm-up fills it, as time does in any server.
    "--stage-timeout=600",  # It must not take a peer's turn for a lost stage.
    "--spares=0",
    "--weight-cache-gb=0",  # Writing it would take CPU from the first row.
    "--rebalance=never",
    "--address=local",
)
_BITS = {None: 16, "int8": 8, "int4": 4}
THAW_S = 0.5  # For every timer that came due while the server was frozen.


class Row(NamedTuple):
    stages: int
    quantize: str | None  # With activations in 8 bits, as both peers have them.
    has_experts: bool
    workload: str

    @property
    def flags(self) -> list[str]:
        rounding = [f"--quantize={self.quantize}", "--activations=int8"] if self.quantize else []
        return [f"--stages={self.stages}", *rounding]


_SERVERS = {
    "": (2, None, False, ("solo", "long", "crowd", "deep")),
    "int8-": (2, "int8", False, ("solo", "long", "crowd")),
    "int4-": (2, "int4", False, ("solo", "long", "crowd")),
    "experts-": (2, None, True, ("solo", "long", "crowd")),
    "single-": (1, None, False, ("solo",)),
    "single-int8-": (1, "int8", False, ("solo",)),
    "single-int4-": (1, "int4", False, ("solo",)),
    "single-experts-": (1, None, True, ("solo",)),
}
ROWS = {
    prefix + workload: Row(*server, workload)
    for prefix, (*server, workloads) in _SERVERS.items()
    for workload in workloads
}


class Comparison:
    """Rows that share a server are run on one, which is frozen for each of the peers' turns."""

    def __init__(self, peer: Peers, rounds: int, output: Path, trace: Path | None) -> None:
        self._peer, self._rounds, self._output, self._trace = peer, rounds, output, trace
        self._dense, self._models = peer.model, dict[bool, ModelDescription]()
        self._cores = len(os.sched_getaffinity(0))
        self.figures: Figures = {"model": peer.model, "cores": self._cores, "rows": {}}
        self.figures["machine"] = self._machine = dict[str, limits.Machine]()  # By cores in use.

    def serve(self, names: list[str], with_usage: bool) -> None:
        stages, quantize, has_experts, _ = ROWS[names[0]]
        self._peer = self._peer._replace(model=EXPERT_MODEL if has_experts else self._dense)
        self._models[has_experts] = inspect_model(load_settings(self._peer.model)).description
        self._peer.file(KINDS[quantize])
        launched = time.monotonic()
        with served(self._peer.model, *ROWS[names[0]].flags, *FLAGS) as port:
            self._start_s = time.monotonic() - launched
            run(port, WORKLOADS["long"] if stages > 1 else WARM_UP)
            for name in names:
                self.figures["rows"][name] = self._row(port, ROWS[name])
                self._save()
            if self._trace:
                self._trace.parent.mkdir(parents=True, exist_ok=True)
                self._trace.write_text(json.dumps(get(port, "/v1/pipeline/trace")))
                self._trace = None
            if with_usage:
                self.figures["idle_cores"] = overhead.idle_cores(descendants())
                split = get(port, "/v1/pipeline")["stages"]
                self.figures["stages"] = [s | {"peak": peak_bytes(s["pids"][0])} for s in split]
        if with_usage:
            self.figures["bare_ray"] = overhead.bare_ray()
            self._save()

    def _measure_machine(self) -> None:
        """Noise can only lower a limit, so the best of every measurement counts."""
        for cores in {1, self._cores}:
            machine = limits.measure(cores)
            self._machine[str(cores)] = machine.best(self._machine.get(str(cores), machine))

    def _save(self) -> None:
        for row in self.figures["rows"].values():
            work, prompt_tokens = WORKLOADS[row["workload"]], row["rounds"][0]["prompt_tokens"]
            terms = self._models[row["has_experts"]], _BITS[row["quantize"]], work, prompt_tokens
            row["limits"] = {
                cores: limits.tokens_per_second(machine, *terms)
                for cores, machine in self._machine.items()
            }
        save(self.figures, self._output, order=ROWS)

    def _row(self, port: int, row: Row) -> Figures:
        figures = row._asdict() | {
            "peer": KINDS[row.quantize],
            "start_s": self._start_s,
            "rounds": [],
        }
        for number in range(self._rounds):
            # Each goes first in turn, so that a steady drift favours neither.
            first, second = [self._theirs, self._ours][:: -1 if number % 2 else 1]
            figures["rounds"].append(turns := first(port, row) | second(port, row))
            ours, theirs = turns["ours"], turns["theirs"]
            line = f"{label(figures)}: {ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}"
            print(line, file=sys.stderr)
        with frozen(descendants()):
            self._measure_machine()
        return figures

    def _theirs(self, port: int, row: Row) -> Figures:
        """OpenVINO reads no GGUF file of that model with experts."""
        terms = "time", KINDS[row.quantize], WORKLOADS[row.workload]
        with frozen(descendants()):
            engines = [LLAMA_CPP] + [OPENVINO] * (not row.has_experts)
            rates = {engine: self._peer.ask(*terms, engine) for engine in engines}
        time.sleep(THAW_S)
        return {"theirs": max(rates.values()), "peers": rates}

    def _ours(self, port: int, row: Row) -> Figures:
        work, server = WORKLOADS[row.workload], descendants()
        run(port, WARM_UP)
        before, began_s, client_s = Usage.now(server), time.time(), -time.process_time()
        prompt_tokens, seconds = run(port, work)
        client_s += time.process_time()
        usage = Usage.now(server).since(before)._replace(wall_s=seconds)
        wait_for_mirror(port)

        state = get(port, "/v1/pipeline")
        if state["recoveries"]:
            raise RuntimeError(f"a stage was replaced during the run: {state['events']}")
        spans = overhead.work_spans(get(port, "/v1/pipeline/trace"), began_s)
        spent = overhead.overhead_s(usage, state["stages"], spans, titles(server))
        vocab_size = self._models[row.has_experts].vocab_size
        requests, machine_s = work.clients * work.waves, self._cores * seconds
        spent["Sampling"] = requests * work.new_tokens * overhead.sampler_s(vocab_size)
        return {
            "ours": work.rate(prompt_tokens, seconds),
            "prompt_tokens": prompt_tokens / requests,
            "cores": usage.cores,
            "overlap": overhead.overlap_s(spans) / seconds,
            "overhead": {part: part_s / machine_s for part, part_s in spent.items()},
            "client": client_s / machine_s,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-idle", action="store_true", help="leave out idle CPU and memory")
    parser.add_argument("--json", type=Path, default=FIGURES, help="other rows in it are kept")
    parser.add_argument("--trace", type=Path, help="write the first server's timeline here")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds should be at least 1")

    chosen = [name for name in ROWS if name in given.rows]
    with peers(given) as peer:
        contest = Comparison(peer, given.rounds, given.json, given.trace)
        for server, names in groupby(chosen, lambda name: ROWS[name][:3]):
            contest.serve(list(names), with_usage=server == (2, None, False) and not given.no_idle)
    report(contest.figures)


if __name__ == "__main__":
    main()
