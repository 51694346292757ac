"""The workloads, and a client that runs them over HTTP. Standard library only."""

import http.client
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Workload(NamedTuple):
    clients: int
    waves: int
    sentences: int
    new_tokens: int
    counts_prompt: bool = False

    def rate(self, prompt_tokens: int, seconds: float) -> float:
        new_tokens = self.clients * self.waves * self.new_tokens
        return (prompt_tokens if self.counts_prompt else new_tokens) / seconds


MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WARM_UP = Workload(1, 1, 1, 4)
WORKLOADS = {
    "solo": Workload(clients=1, waves=3, sentences=2, new_tokens=64),
    "crowd": Workload(clients=16, waves=1, sentences=2, new_tokens=64),
    "long": Workload(clients=1, waves=2, sentences=100, new_tokens=2, counts_prompt=True),
    "deep": Workload(clients=1, waves=1, sentences=535, new_tokens=2, counts_prompt=True),
}
_PHRASES = (
    ("The driver", "A tired porter", "Our guard", "One passenger", "The young groom"),
    ("loaded", "counted", "dropped", "carried", "mended", "checked"),
    ("the heavy trunk", "a broken wheel", "the evening mail", "a leather strap"),
    ("at noon", "near the inn", "before supper", "in the rain"),
)


def prompt(sentences: int) -> str:
    """It opens with a fresh number, so that no cache can answer it."""
    story = [" ".join(random.choice(part) for part in _PHRASES) for _ in range(sentences)]
    return f"{random.randint(100_000, 999_999)}: {'. '.join(story)}. And after that,"


def get(port: int, path: str, host: str = "127.0.0.1") -> dict:
    connection = http.client.HTTPConnection(host, port, timeout=30)
    connection.request("GET", path)
    return json.load(connection.getresponse())


def until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.1)


def wait_for_mirror(port: int) -> None:
    """Call it before freezing a server. After a copy that took long, its mirror would rest."""
    until(lambda: not get(port, "/v1/pipeline").get("kv_mirror", {}).get("pending_tokens"))


def post(port: int, path: str, body: dict) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return connection.getresponse()


def stream(port: int, work: Workload) -> int:
    """Read one streamed completion to its end, and give the length of its prompt."""
    body = {
        "prompt": prompt(work.sentences),
        "max_tokens": work.new_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    lines = post(port, "/v1/completions", body)
    events = [json.loads(line[6:]) for line in lines if line[6:7] == b"{"]
    if not events or events[-1].get("usage", {}).get("completion_tokens") != work.new_tokens:
        raise RuntimeError(f"the stream did not end with {work.new_tokens} tokens: {events[-1:]}")
    usage = events[-1]["usage"]
    if usage.get("prompt_tokens_details", {}).get("cached_tokens"):
        raise RuntimeError(f"the prefix cache answered part of a prompt: {usage}")
    return usage["prompt_tokens"]


def run(port: int, work: Workload) -> tuple[int, float]:
    """The tokens in all its prompts, and the seconds that it took."""
    start = time.perf_counter()
    with ThreadPoolExecutor(work.clients) as clients:
        lengths = list(clients.map(lambda _: stream(port, work), range(work.clients * work.waves)))
    return sum(lengths), time.perf_counter() - start


def tokens_per_second(port: int, work: Workload) -> float:
    return work.rate(*run(port, work))
