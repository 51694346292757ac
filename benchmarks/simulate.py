"""The control plane through 100,000 simulated faults: `python -m benchmarks.simulate`."""

import argparse
import gc
import itertools
import logging
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.sim.simulation import FAULTS_PER_SEED, SimulationError, log_in_virtual_time, simulate

KINDS = "engine", "site"


def outcome(seed: int, kind: str) -> Counter[str] | str:
    logging.disable()
    try:
        return simulate(seed, kind == "site")
    except SimulationError as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--seed", type=int, help="replay this seed alone, and print its log")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=KINDS, help="seeds take these in turn"
    )
    given = parser.parse_args()
    if given.seed is not None:
        log_in_virtual_time()
        print(dict(sorted(simulate(given.seed, given.kinds[0] == "site").items())))
        return
    gc.freeze()  # Collections then skip all that was imported.
    seeds = range(given.first_seed, given.first_seed - (-given.faults // FAULTS_PER_SEED))
    totals, failures, began = Counter[str](), 0, time.monotonic()
    with ProcessPoolExecutor(given.processes) as pool:
        for result in pool.map(outcome, seeds, itertools.cycle(given.kinds), chunksize=4):
            if isinstance(result, str):
                failures += 1
                print(result, file=sys.stderr, flush=True)
            else:
                totals += result
    print("| What | Count |\n|---|---|")
    for name, count in sorted(totals.items()):
        print(f"| {name.replace('_', ' ')} | {count:,} |")
    print(f"\n{failures} of {len(seeds):,} seeds failed, in {time.monotonic() - began:.0f} s.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
