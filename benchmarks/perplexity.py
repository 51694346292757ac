"""What quantizing costs, for us and for llama.cpp: `python -m benchmarks.perplexity`.

The text is from the Python Language Reference, which comes with Python for `help()`. It is by the
Python Software Foundation, and differs a little from one version of Python to the next.
"""

import argparse
import math
import platform
from functools import cache
from itertools import product
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from benchmarks.peer import KINDS, add_arguments, peers
from benchmarks.speed_report import table
from cluster.checkpoint.source import ModelSource
from cluster.runtime.ray_env.connect import connected
from serving import LLM

WINDOW = 512
_TOPICS = "objects", "execmodel", "truth", "calls", "types"  # Those with the most prose.
_FLAGS = (
    {"activations": "bfloat16"},
    *({"kv_dtype": kind} for kind in ("bfloat16", "int8")),
    *({"quantize": q} | more for q in ("int8", "int4") for more in ({}, {"activations": "int8"})),
)


def windows(model: str, count: int) -> list[list[int]]:
    paragraphs = (part for topic in _TOPICS for part in topics[topic].split("\n\n"))
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokenizer = AutoTokenizer.from_pretrained(ModelSource.find(model).folder())
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not 0 < count <= len(ids) // WINDOW:
        raise SystemExit(f"--windows should be from 1 to {len(ids) // WINDOW}")
    return [ids[start : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]


def our_logprobs(model: str, texts: list[list[int]], **settings: str | None) -> list[float]:
    with LLM(model, stages=1, spares=0, **settings) as llm:
        scored = llm.generate(texts, max_tokens=1, prompt_logprobs=0)
    return [logprob for completion in scored for logprob in completion.prompt_logprobs or ()]


def change(logprobs: list[float], base: list[float]) -> str:
    """In perplexity, with its standard error. Paired token by token, a short text is enough."""
    losses = np.subtract(base, logprobs)
    error = losses.std() / math.sqrt(len(losses))
    return f"{math.expm1(losses.mean()):+.2%} ± {error:.2%}" if losses.any() else ""


def _flags(settings: dict[str, str]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--windows", type=int, default=5, help=f"of {WINDOW} tokens each")
    parser.add_argument("--gguf", nargs="*", default=["Q4_K_M"], help="llama-quantize's names")
    parser.add_argument("--only-gguf", action="store_true", help="leave out the rows of flags")
    given = parser.parse_args()

    texts, rows = windows(given.model, given.windows), []
    with peers(given) as peer, connected("local"):
        theirs = cache(lambda kind: peer.ask("score", kind, texts))
        cases = [("16 bits", given.model, {}, KINDS[None])]
        for flags in () if given.only_gguf else _FLAGS:
            cases.append((_flags(flags), given.model, flags, KINDS[flags.get("quantize")]))
        for kind, flags in product(given.gguf, ({}, {"activations": "exact"})):
            cases.append((f"{kind} {_flags(flags)}".strip(), str(peer.file(kind)), flags, kind))
        scores = [our_logprobs(model, texts, **flags) for _, model, flags, _ in cases]
        for (name, *_, kind), ours in zip(cases, scores, strict=True):
            own, other = (f"{math.exp(-np.mean(one)):.3f}" for one in (ours, theirs(kind)))
            rows.append(
                [
                    name,
                    own,
                    change(ours, scores[0]),
                    f"{other} ({kind})",
                    change(ours, theirs(kind)),
                ]
            )
    print(f"{len(scores[0]):,} scored tokens of Python {platform.python_version()}'s reference")
    table(["Stagecoach", "Perplexity", "Against 16 bits", "llama.cpp", "Against llama.cpp"], rows)


if __name__ == "__main__":
    main()
