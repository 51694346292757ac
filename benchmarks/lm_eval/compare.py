"""Compare two runs of lm-evaluation-harness, made with --log_samples, request by request."""

import json
import sys
from pathlib import Path
from typing import Any


def answers(folder: str) -> dict[tuple[str, int, int], Any]:
    """By task, document and choice. Where a folder has several runs, the latest counts."""
    found = {}
    for path in sorted(Path(folder).rglob("samples_*.jsonl")):
        task = path.name.rpartition("_")[0]
        for sample in map(json.loads, path.read_bytes().splitlines()):
            for choice, [answer] in enumerate(sample["resps"]):
                found[task, sample["doc_id"], choice] = answer
    return found


def main(first: str, second: str) -> None:
    ours, theirs = answers(first), answers(second)
    if not ours or ours.keys() != theirs.keys():
        sys.exit(f"{first} and {second} do not hold samples of the same requests")
    pairs = [(ours[key], theirs[key]) for key in ours]
    texts = [a == b for a, b in pairs if isinstance(a, str)]
    scores = [(a, b) for a, b in pairs if not isinstance(a, str)]
    gap = max((abs(float(a[0]) - float(b[0])) for a, b in scores), default=0)
    print(f"{sum(texts)} of {len(texts)} generated texts are equal")
    print(f"{sum(a[1] == b[1] for a, b in scores)} of {len(scores)} greedy flags are equal")
    print(f"loglikelihoods differ by at most {gap:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
