"""What ten times the streams and ten times the prompt cost: `python -m benchmarks.scaling`."""

import argparse
from collections.abc import Callable
from statistics import median

from benchmarks.launch import served
from benchmarks.prefix import first_token_s, tokens
from benchmarks.speed_report import table
from benchmarks.workloads import MODEL, WARM_UP, WORKLOADS, run

STREAMS, PROMPT_TOKENS, FACTOR = 1, 100, 10


def compare(what: str, seconds: Callable[[int], float], size: int, rounds: int) -> list[str]:
    pairs = [(seconds(size), seconds(FACTOR * size)) for _ in range(rounds)]
    ratios = [large / small for small, large in pairs]
    return [
        f"{size:,} to {FACTOR * size:,} {what}",
        *(f"{median(times):.2f} s" for times in zip(*pairs, strict=True)),
        f"{median(ratios):.2f}",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with served(given.model, "--stages=2", "--spares=0", "--address=local") as port:

        def streams_s(count: int) -> float:
            return run(port, WORKLOADS["crowd"]._replace(clients=count))[1]

        def prompt_s(count: int) -> float:
            return first_token_s(port, tokens(port, count))

        run(port, WARM_UP)
        rows = [
            compare("streams, to the last token", streams_s, STREAMS, given.rounds),
            compare("prompt tokens, to the first token", prompt_s, PROMPT_TOKENS, given.rounds),
        ]
    table(["From", "Before", "After", "Ratio", "Round by round"], rows)


if __name__ == "__main__":
    main()
