"""How much sooner a request answers when its prefix is cached: `python -m benchmarks.prefix`."""

import json
import statistics
import time

from benchmarks.launch import served
from benchmarks.workloads import MODEL, WARM_UP, post, prompt, stream

SHARED, OWN, ROUNDS = 900, 16, 3


def tokens(port: int, count: int) -> list[int]:
    return json.load(post(port, "/tokenize", {"prompt": prompt(count)}))["tokens"][:count]


def first_token_s(port: int, ids: list[int]) -> float:
    start = time.perf_counter()
    response = post(port, "/v1/completions", {"prompt": ids, "max_tokens": 1, "stream": True})
    assert "choices" in json.loads(next(line[6:] for line in response if line[6:7] == b"{"))
    return time.perf_counter() - start


def main() -> None:
    with served(MODEL, "--stages=2", "--spares=0") as port:
        stream(port, WARM_UP)
        rounds = []
        for _ in range(ROUNDS):
            prefix = tokens(port, SHARED)
            rounds.append([first_token_s(port, prefix + tokens(port, OWN)) for _ in range(2)])
    first, second = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"First token after {first:.2f} s, then {second:.2f} s: {first / second:.1f} times sooner"
    )


if __name__ == "__main__":
    main()
