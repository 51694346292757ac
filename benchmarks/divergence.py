"""How far rounding moves the predictions of a GGUF file, for us and for llama.cpp.

    python -m benchmarks.divergence FILE.gguf

It is the mean KL divergence from `--activations exact` on the same file. Every token of the
vocabulary counts, so it settles in a few windows what perplexity would need hundreds for.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.peer import LLAMA_CPP, run_peer
from benchmarks.perplexity import WINDOW, windows
from benchmarks.speed_report import table
from cluster.checkpoint.source import ModelSource
from cluster.messages import Chunk, Scoring, blocks_for
from cluster.model.hf.traced_model import TracedModel
from cluster.model.spec import StageSpec, activations_for
from cluster.model.stage import Stage


def our_logits(source: ModelSource, texts: list[list[int]], asked: str) -> Iterator[torch.Tensor]:
    """For each text, after each token but the last."""
    model, blocks = TracedModel(source.folder()), list(range(blocks_for(WINDOW)))
    layers = 0, len(model.layers)
    spec = StageSpec(source, [layers], activations=activations_for(source, asked))
    stage = Stage(spec, traced_model=model)
    stage.warm_up()
    stage.allocate(len(blocks))
    for text in texts:
        outputs = stage.forward(layers, [Chunk(text, 0, blocks, None, 0, Scoring(0, [], 0))], {})
        assert outputs.logits_of
        yield torch.as_tensor(outputs.logits_of(list(range(len(text) - 1))))


def divergences(exact: torch.Tensor, rounded: torch.Tensor) -> list[float]:
    """In nats, for each row of logits."""
    losses = exact.log_softmax(1) - rounded.log_softmax(1)
    return (exact.softmax(1) * losses).sum(1).tolist()


def _mean(values: np.ndarray) -> str:
    return f"{values.mean():.5f} ± {values.std() / math.sqrt(len(values)):.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    parser.add_argument("--peer-python", default=sys.executable, help="has llama.cpp")
    given = parser.parse_args()

    source, texts = ModelSource.find(str(given.file)), windows(str(given.file), given.windows)
    ours, theirs = list[float](), list[float]()
    with tempfile.TemporaryDirectory() as scratch:
        saved = {str(Path(scratch, f"{index}.npy")): text for index, text in enumerate(texts)}
        run_peer(given.peer_python, "llama_peer", "logits", given.file, saved)
        both = (our_logits(source, texts, asked) for asked in ("exact", "auto"))
        for path, exact, rounded in zip(saved, *both, strict=True):
            ours += divergences(exact, rounded)
            theirs += divergences(exact, torch.from_numpy(np.load(path)))
    means = map(_mean, (np.array(ours), np.array(theirs), np.subtract(ours, theirs)))
    table(["Tokens", "Stagecoach", LLAMA_CPP, "Difference"], [[f"{len(ours):,}", *means]])


if __name__ == "__main__":
    main()
