"""Speed against the peers, in turn, and what the server uses: `python -m benchmarks.speed`."""

import argparse
import json
import os
import sys
import time
from itertools import groupby
from pathlib import Path

from benchmarks import limits, overhead
from benchmarks.launch import served
from benchmarks.peer import Peers, add_arguments, peers
from benchmarks.processes import Usage, descendants, frozen, peak_bytes, titles
from benchmarks.rows import FLAGS, ROWS, THAW_S, Server
from benchmarks.speed_report import FIGURES, Figures, report, save
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload, get, run, wait_for_mirror
from cluster.config import load_settings
from cluster.model.spec import activations_for
from cluster.plan.description import ModelDescription
from cluster.runtime.model_info import inspect_model


class Comparison:
    """Rows that share a server are run on one, which is frozen for each of the peers' turns."""

    def __init__(self, peer: Peers, rounds: int, output: Path, trace: Path | None) -> None:
        self._peer, self._rounds, self._output, self._trace = peer, rounds, output, trace
        self._small, self._models = peer.model, dict[Server, tuple[ModelDescription, str]]()
        self._cores = len(os.sched_getaffinity(0))
        self.figures: Figures = {"model": peer.model, "cores": self._cores, "rows": {}}
        self.figures["machine"] = self._machine = dict[str, limits.Machine]()  # By cores in use.

    def serve(self, names: list[str], with_usage: bool) -> None:
        server, _ = ROWS[names[0]]
        model = server.served(self._small, self._peer.folder)
        found = inspect_model(load_settings(model, quantize=server.quantize))
        activations = activations_for(found.source, server.activations or "auto")
        self._models[server] = found.description, activations
        self._peer = self._peer._replace(model=server.model or self._small)
        self._peer.file(server.kind)
        launched = time.monotonic()
        with served(model, *server.flags, *FLAGS) as port:
            self._start_s = time.monotonic() - launched
            run(port, WORKLOADS["long"])  # The mirror starts meanwhile.
            for name in names:
                self.figures["rows"][name] = self._row(port, *ROWS[name])
                self._save()
            with frozen(descendants()):
                self._measure_machine()
            self._save()
            if self._trace and server.stages > 1:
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
        for name, row in self.figures["rows"].items():
            server, workload = ROWS[name]
            terms = *self._models[server], WORKLOADS[workload], row["rounds"][0]["prompt_tokens"]
            row["limits"] = {
                cores: limits.tokens_per_second(machine, *terms)
                for cores, machine in self._machine.items()
            }
        save(self.figures, self._output, order=ROWS)

    def _row(self, port: int, server: Server, workload: str) -> Figures:
        work, rounds = WORKLOADS[workload], list[Figures]()
        for number in range(self._rounds):
            # Each goes first in turn, so that a steady drift favours neither.
            if number % 2:
                turns = self._theirs(server, work, rounds[0]) | self._ours(port, server, work)
            else:
                turns = self._ours(port, server, work)
                turns |= self._theirs(server, work, turns)
            rounds.append(turns)
            print(server.label, workload, f"{turns['ours']:.1f}", turns["peers"], file=sys.stderr)
        names = {"server": server.label, "workload": workload}
        return names | {"start_s": self._start_s, "rounds": rounds}

    def _theirs(self, server: Server, work: Workload, ours: Figures) -> Figures:
        terms = server.kind, work, round(ours["prompt_tokens"])
        with frozen(descendants()):
            rates = {peer: self._peer.tokens_per_second(peer, *terms) for peer in server.peers}
        time.sleep(THAW_S)
        return {"theirs": max(rates.values()), "peers": rates}

    def _ours(self, port: int, own: Server, work: Workload) -> Figures:
        server = descendants()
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
        vocab_size = self._models[own][0].vocab_size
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
    parser.add_argument("--rows", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-idle", action="store_true", help="leave out idle CPU and memory")
    parser.add_argument("--json", type=Path, default=FIGURES, help="other rows in it are kept")
    parser.add_argument("--trace", type=Path, help="write the first split server's timeline here")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds should be at least 1")

    with peers(given) as peer:
        chosen = [name for name in ROWS if name in (given.rows or ROWS)]
        servers = {ROWS[name][0] for name in chosen}
        wanted = sorted(s.served(peer.model, peer.folder) for s in servers if s.is_slice)
        if missing := [path for path in wanted if not Path(path).exists()]:
            parser.error(f"there is no {missing[0]}: see benchmarks.slices, or name --rows")
        contest = Comparison(peer, given.rounds, given.json, given.trace)
        for server, names in groupby(chosen, lambda name: ROWS[name][0]):
            contest.serve(list(names), with_usage=server == ROWS["crowd"][0] and not given.no_idle)
    report(contest.figures)


if __name__ == "__main__":
    main()
