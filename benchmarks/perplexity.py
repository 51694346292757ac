"""What quantizing costs, for us and for llama.cpp: `python -m benchmarks.perplexity`.

The text is from the Python Language Reference, which comes with Python for `help()`. It is by the
Python Software Foundation, and differs a little from one version of Python to the next.
"""

import argparse
import math
import platform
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


def cells(logprobs: list[float], at_16_bits: list[float]) -> list[str]:
    return [f"{math.exp(-np.mean(logprobs)):.3f}", change(logprobs, at_16_bits)]


def _flags(settings: dict[str, str]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--windows", type=int, default=5, help=f"of {WINDOW} tokens each")
    quantized = [name for name in KINDS if name]
    parser.add_argument("--quantize", nargs="*", choices=quantized, default=quantized)
    given = parser.parse_args()

    texts, forms = windows(given.model, given.windows), [None, *given.quantize]
    with connected("local"):
        ours = {form: our_logprobs(given.model, texts, quantize=form) for form in forms}
        others = [{"kv_dtype": kv} for kv in ("bfloat16", "int8")]
        others += ({"quantize": form, "activations": "int8"} for form in given.quantize)
        by_flags = [(one, our_logprobs(given.model, texts, **one)) for one in others]
    with peers(given) as peer:
        theirs = {form: peer.ask("score", KINDS[form], texts) for form in forms}

    print(f"{len(ours[None]):,} scored tokens of Python {platform.python_version()}'s reference")
    rows = (
        [
            form or "16 bits",
            *cells(ours[form], ours[None]),
            KINDS[form],
            *cells(theirs[form], theirs[None]),
            change(ours[form], theirs[form]),
        ]
        for form in forms
    )
    each = "Perplexity", "Against 16 bits"
    table(["Stagecoach", *each, "llama.cpp", *each, "Stagecoach against llama.cpp"], rows)
    rows = (
        [_flags(one), *cells(logprobs, ours[None]), change(logprobs, theirs[one.get("quantize")])]
        for one, logprobs in by_flags
    )
    table(["Flags", *each, "Against llama.cpp"], rows)


if __name__ == "__main__":
    main()
