"""The pause after a kill, by the length of the context: `python -m benchmarks.recovery`.

`--hosts` puts the two stages on nodes in network namespaces, and needs root.
"""

import argparse
import contextlib
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from benchmarks import unequal
from benchmarks.chaos import MODEL
from benchmarks.launch import checkout_of, served
from benchmarks.prefix import tokens
from benchmarks.workloads import get, post, until
from tests.support.hosts import HEAD, two_hosts

SHORT, LONG, PREFIX, NEW_TOKENS = 100, 5700, 900, 128
FLAGS = "--layers=18,12", "--rebalance=never"


class Server(NamedTuple):
    port: int
    kill: Callable[[dict[str, Any]], object]  # Takes a stage, as `/v1/pipeline` gives it.


Run = Callable[..., Any]  # Calls a function with the server, where its port can be reached.


def is_settled(port: int) -> bool:
    state = get(port, "/v1/pipeline")
    spares = [spare for spare in state["spares"] if spare["pid"]]
    return len(spares) == len({stage["node_id"] for stage in state["stages"]})


def answer(
    server: Server, prompt: list[int], kill: tuple[int, int] | None
) -> tuple[list[int], float]:
    """Its tokens and longest gap. `kill` is a stage, and the token after which it dies."""
    port = server.port
    until(lambda: is_settled(port))
    stages = get(port, "/v1/pipeline")["stages"]
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    ids, times = list[int](), list[float]()
    for line in post(port, "/v1/completions", body | {"stream": True, "return_token_ids": True}):
        if line.startswith(b"data: {"):
            ids += json.loads(line[6:])["choices"][0]["token_ids"]
            times.append(time.monotonic())
            if kill and len(ids) >= kill[1]:
                server.kill(stages[kill[0]])
                kill = None
    return ids, max(b - a for a, b in pairwise(times))


def pauses(server: Server, length: int, rounds: int) -> list[float]:
    """The stages die in turn, at points that are spread over a block."""
    expected, _ = answer(server, prompt := tokens(server.port, length), None)
    found = [answer(server, prompt, (n % 2, 40 + n * 32 // rounds)) for n in range(rounds)]
    assert all(ids == expected for ids, _ in found), "a stream has changed"
    return [gap for _, gap in found]


def hits(server: Server) -> list[int]:
    """A repeated prefix's cached tokens: undisturbed, just after a kill, and after a move."""
    prefix = tokens(port := server.port, PREFIX)

    def cached() -> int:
        body = {"prompt": prefix + tokens(port, 8), "max_tokens": 1}
        usage = json.load(post(port, "/v1/completions", body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    found, before = [cached(), cached()][1:], get(port, "/v1/pipeline")
    until(lambda: is_settled(port))
    time.sleep(1)
    server.kill(before["stages"][0])
    until(lambda: get(port, "/v1/pipeline")["recoveries"] > before["recoveries"])
    found.append(cached())
    assert post(port, "/v1/pipeline/repartition", {"layers": [10, 20]}).status == 200
    return [*found, cached()]


@contextlib.contextmanager
def on_one_node(checkout: str) -> Iterator[Run]:
    environment = os.environ | {"PYTHONPATH": checkout}
    with served(MODEL, *FLAGS, environment=environment, cwd=checkout) as port:
        server = Server(port, lambda stage: os.kill(stage["pids"][0], signal.SIGKILL))
        yield lambda work, *args: work(server, *args)


@contextlib.contextmanager
def on_two_hosts() -> Iterator[Run]:
    with two_hosts() as (head, worker):
        head.start_ray("--include-dashboard=false")
        worker.start_ray()

        def kill(stage: dict[str, Any]) -> None:
            """Each host numbers its own processes."""
            (head if stage["address"] == HEAD else worker).shell(f"kill -9 {stage['pids'][0]}")

        with unequal.served(head, MODEL, list(FLAGS)):
            yield lambda work, *args: head.call(work, Server(unequal.PORT, kill), *args)


def row(name: str, length: int, gaps: list[float], base: list[float]) -> None:
    spread, ratio = f"{min(gaps):.2f} to {max(gaps):.2f} s", median(gaps) / median(base)
    print(f"| {name} | {length:,} | {median(gaps):.2f} s | {spread} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--hosts", action="store_true")
    parser.add_argument("--against", metavar="COMMIT", help="time it too, on one node")
    given = parser.parse_args()
    print(
        "| Server | Context | Median pause | Range | Ratio to the first row |\n" + "|---" * 5 + "|"
    )
    name = "Two hosts" if given.hosts else "One node"
    with on_two_hosts() if given.hosts else on_one_node(os.getcwd()) as run:
        row(name, SHORT, short := run(pauses, SHORT, given.rounds), short)
        row(name, LONG, run(pauses, LONG, given.rounds), short)
        found = run(hits)
    if given.against:
        with checkout_of(given.against) as folder, on_one_node(folder) as run:
            for length in SHORT, LONG:
                row(given.against, length, run(pauses, length, given.rounds), short)
    print(
        "\nOf {} repeated tokens, {} are cached, {} after a kill and {} after a move".format(
            PREFIX, *found
        )
    )


if __name__ == "__main__":
    main()
