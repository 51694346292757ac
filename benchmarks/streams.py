"""Many streams at once, none of which may fail: `python -m benchmarks.streams`."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from typing import NamedTuple

import httpx

from benchmarks.launch import served
from benchmarks.workloads import WARM_UP, prompt, stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Stream(NamedTuple):
    """When its headers, its first token and its end came."""

    opened_s: float
    first_token_s: float
    ended_s: float


async def read(client: httpx.AsyncClient, tokens: int) -> Stream:
    body = {"prompt": prompt(1), "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body["return_token_ids"] = True
    first_token_s, count, data = 0.0, 0, ""
    async with client.stream("POST", "/v1/completions", json=body) as response:
        opened_s = time.perf_counter()
        response.raise_for_status()
        async for line in response.aiter_lines():
            data = line.removeprefix("data: ") or data
            if line.startswith("data: {"):
                if "error" in (chunk := json.loads(data)):
                    raise RuntimeError(chunk["error"]["message"])
                first_token_s = first_token_s or time.perf_counter()
                count += len(chunk["choices"][0]["token_ids"])
    if (count, data) != (tokens, "[DONE]"):
        raise RuntimeError(f"the stream ended after {count} of {tokens} tokens, with {data!r}")
    return Stream(opened_s, first_token_s, time.perf_counter())


async def read_all(port: int, streams: int, tokens: int) -> list[Stream | BaseException]:
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}",
        limits=httpx.Limits(max_connections=None),
        timeout=600,
        trust_env=False,
    ) as client:
        reads = (read(client, tokens) for _ in range(streams))
        return await asyncio.gather(*reads, return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32, help="in each stream")
    arguments, flags = parser.parse_known_args()

    with served(arguments.model, f"--stages={arguments.stages}", "--address=local", *flags) as port:
        stream(port, WARM_UP)
        start_s = time.perf_counter()
        results = asyncio.run(read_all(port, arguments.streams, arguments.tokens))
        seconds = time.perf_counter() - start_s

    whole = [result for result in results if isinstance(result, Stream)]
    failures = [result for result in results if not isinstance(result, Stream)]
    waits = [one.first_token_s - start_s for one in whole] or [float("nan")]
    most_open = max(
        (sum(other.opened_s <= one.opened_s < other.ended_s for other in whole) for one in whole),
        default=0,
    )
    print("| Streams | Open at once | Failed | Seconds | Tokens/s | First token: median | worst |")
    print("|---|---|---|---|---|---|---|")
    print(
        f"| {len(results)} | {most_open} | {len(failures)} | {seconds:.1f} "
        f"| {len(whole) * arguments.tokens / seconds:.0f} "
        f"| {statistics.median(waits):.1f} s | {max(waits):.1f} s |"
    )
    if failures:
        sys.exit(f"the first failure: {failures[0]!r}")


if __name__ == "__main__":
    main()
