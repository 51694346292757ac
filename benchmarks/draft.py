"""How much a draft speeds up one stream: `python -m benchmarks.draft`.

Two servers with the same split answer each prompt in turn. One has the draft.
"""

import argparse
import contextlib
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.launch import served
from benchmarks.workloads import get, post

MODEL, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
_PRIVATE = "--address=local", "--spares=0", "--rebalance=never"
# Answers are cut short to save time, so the template's long default would outweigh them.
_SYSTEM = {"role": "system", "content": "Be helpful."}
PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Tell me a story about a lighthouse keeper.",
    "How do I cook rice without a rice cooker?",
    "A train covers 180 km in 2.5 hours. Work out its average speed, step by step.",
    "Write an email asking my landlord to fix the heating.",
    "What caused the French Revolution?",
    "Plan a weekend in Lisbon for me.",
    "Write a poem about the first snow.",
    "Should I rent or buy a home? Give the pros and cons.",
)


class Answer(NamedTuple):
    text: str
    tokens: int
    first_s: float
    total_s: float


def ask(port: int, prompt: str, tokens: int) -> Answer:
    body = {
        "messages": [_SYSTEM, {"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start, pieces, first_s, usage = time.perf_counter(), [], 0.0, None
    for line in post(port, "/v1/chat/completions", body):
        event = json.loads(line[6:]) if line[6:7] == b"{" else {}
        usage = event.get("usage") or usage
        if event.get("choices") and (text := event["choices"][0]["delta"].get("content")):
            first_s = first_s or time.perf_counter() - start
            pieces.append(text)
    if not usage:
        raise RuntimeError(f"the answer to {prompt!r} did not finish")
    return Answer("".join(pieces), usage["completion_tokens"], first_s, time.perf_counter() - start)


def rates(answers: list[Answer]) -> tuple[float, float]:
    """Tokens a second over whole requests, and from each first token on."""
    tokens, total_s = sum(a.tokens for a in answers), sum(a.total_s for a in answers)
    return tokens / total_s, (tokens - len(answers)) / (total_s - sum(a.first_s for a in answers))


def one_round(ports: list[int], tokens: int) -> list[tuple[float, float]]:
    pairs = [[ask(port, prompt, tokens) for port in ports] for prompt in PROMPTS]
    for plain, drafted in pairs:
        if (plain.text, plain.tokens) != (drafted.text, drafted.tokens):
            raise RuntimeError(f"the draft changed {plain.text!r} into {drafted.text!r}")
    return [rates(list(answers)) for answers in zip(*pairs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default=DRAFT, help="a model, or ngram")
    parser.add_argument("--layers", default="13,11", help="on each stage")
    parser.add_argument("--tokens", type=int, default=64, help="the most new tokens a prompt")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    # With a prefix cache, later rounds would skip work that the first one does.
    plain = given.model, f"--layers={given.layers}", "--prefix-cache-tokens=0", *_PRIVATE
    with contextlib.ExitStack() as servers:
        with ThreadPoolExecutor() as pool:
            both = served(*plain), served(*plain, f"--draft={given.draft}")
            ports = list(pool.map(servers.enter_context, both))
        for port in ports:
            ask(port, "Hello.", 8)
        rounds = []
        for number in range(1, given.rounds + 1):
            rounds.append(pair := one_round(ports, given.tokens))
            print(f"Round {number}: {pair[0][0]:.2f} and {pair[1][0]:.2f} tokens/s", flush=True)
        draft = get(ports[1], "/v1/pipeline")["draft"]
    print(f"\n| Tokens/s, layers {given.layers} | No draft | Drafted | Ratio |\n|---|---|---|---|")
    for column, name in enumerate(("Whole requests", "After the first token")):
        slow, fast = (statistics.median(r[side][column] for r in rounds) for side in (0, 1))
        print(f"| {name} | {slow:.2f} | {fast:.2f} | {fast / slow:.2f} |")
    right, sent = draft["accepted_tokens"], draft["drafted_tokens"]
    print(f"\nThe texts were equal. Of {sent} draft tokens sent, {right} were accepted.")


if __name__ == "__main__":
    main()
