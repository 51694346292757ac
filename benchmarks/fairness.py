"""How long others wait beside one long prompt: `python -m benchmarks.fairness`."""

import argparse
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.launch import served
from benchmarks.prefix import first_token_s, tokens
from benchmarks.workloads import MODEL, WARM_UP, post, stream

LONG, SHORT, NEW = 5700, 30, 4


def token_times(port: int, ids: list[int], count: int) -> list[float]:
    """When the request was sent, and then when each chunk came."""
    times = [time.perf_counter()]
    body = {"prompt": ids, "max_tokens": count, "ignore_eos": True, "stream": True}
    lines = post(port, "/v1/completions", body)
    chunks = (json.loads(line[6:])["choices"] for line in lines if line[6:7] == b"{")
    return times + [time.perf_counter() for _ in chunks]


def beside_a_long_prompt(port: int) -> None:
    firsts, gaps = [], []
    with ThreadPoolExecutor() as threads:
        long = threads.submit(first_token_s, port, tokens(port, LONG))
        while not long.done():
            first, *later = itertools.pairwise(token_times(port, tokens(port, SHORT), NEW))
            firsts.append(first[1] - first[0])
            gaps += (end - start for start, end in later)
            time.sleep(2)
    long_s = long.result()
    print(f"A prompt of {LONG:,} tokens took {long_s:.1f} s, beside {len(firsts)} short requests.")
    for name, times in ("first token", firsts), ("gap between tokens", gaps):
        print(f"Their worst {name}: {max(times):.2f} s, or {max(times) / long_s:.1%} of that.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with served(parser.parse_args().model, "--stages=2", "--spares=0") as port:
        stream(port, WARM_UP)
        beside_a_long_prompt(port)


if __name__ == "__main__":
    main()
