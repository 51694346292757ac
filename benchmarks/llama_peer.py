"""llama.cpp's side: `python -m benchmarks.llama_peer JOB FILE.gguf`, with JSON in and out.

It drives the batch interface in process, so llama.cpp pays nothing for HTTP or detokenizing.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.workloads import WARM_UP, Workload, prompt

_CONTEXT, _BATCH = 20_480, 8192  # The context is divided among the sequences.


class Peer:
    def __init__(self, path: str, sequences: int = 1) -> None:
        self._llama = llama_cpp.Llama(path, n_ctx=32, verbose=False)
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        options.n_seq_max, options.n_batch = sequences, _BATCH
        options.n_ctx = _CONTEXT
        self._context = llama_cpp.llama_init_from_model(self._llama.model, options)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)

    def tokens_per_second(self, work: Workload) -> float:
        start, prompt_tokens = time.perf_counter(), 0
        for _ in range(work.waves):
            self._forget()
            texts = [prompt(work.sentences).encode() for _ in range(work.clients)]
            feeds = [list(enumerate(self._llama.tokenize(text))) for text in texts]
            prompt_tokens += sum(map(len, feeds))
            for _ in range(work.new_tokens):
                chosen = self._decode(feeds)
                feeds = [[(f[-1][0] + 1, token)] for f, token in zip(feeds, chosen, strict=True)]
        return work.rate(prompt_tokens, time.perf_counter() - start)

    def logits(self, tokens: list[int]) -> list[np.ndarray]:
        """After each token but the last. The next call overwrites them."""
        self._forget()
        return self._logits([(0, *pair) for pair in enumerate(tokens)], range(len(tokens) - 1))

    def logprobs(self, tokens: list[int]) -> list[float]:
        """Of each token but the first."""
        pairs = zip(self.logits(tokens), tokens[1:], strict=True)
        return [float(row[token] - np.logaddexp.reduce(row, dtype=float)) for row, token in pairs]

    def _forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _decode(self, feeds: list[list[tuple[int, int]]]) -> list[int]:
        """Each sequence's (position, token) pairs in, and its greedy next token out."""
        rows = [(sequence, *pair) for sequence, feed in enumerate(feeds) for pair in feed]
        ends = (np.cumsum([len(feed) for feed in feeds]) - 1).tolist()
        return [int(row.argmax()) for row in self._logits(rows, ends)]

    def _logits(self, rows: list[tuple[int, int, int]], wanted: Sequence[int]) -> list[np.ndarray]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.seq_id[row][0], batch.pos[row], batch.token[row] = sequence, position, token
            batch.n_seq_id[row], batch.logits[row] = 1, row in wanted
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode a batch")
        logits = (llama_cpp.llama_get_logits_ith(self._context, row) for row in wanted)
        return [np.ctypeslib.as_array(row, (self._llama.n_vocab(),)) for row in logits]


def time_workload(path: str, work: list[Any]) -> float:
    peer = Peer(path, Workload(*work).clients)
    peer.tokens_per_second(WARM_UP)
    return peer.tokens_per_second(Workload(*work))


def score(path: str, windows: list[list[int]]) -> list[float]:
    peer = Peer(path)
    return [logprob for window in windows for logprob in peer.logprobs(window)]


def save_logits(path: str, windows: dict[str, list[int]]) -> None:
    """Each window's, in the file that is its key."""
    peer = Peer(path)
    for target, window in windows.items():
        np.save(target, peer.logits(window))


def quantize(path: str, order: list[str]) -> None:
    """As `llama-quantize` does by default, which keeps the head at more than four bits."""
    (kind, target), options = order, llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    if llama_cpp.llama_model_quantize(os.fsencode(path), os.fsencode(target), options):
        raise RuntimeError(f"llama.cpp could not make {kind} of {path}")


if __name__ == "__main__":
    jobs = {"time": time_workload, "score": score, "logits": save_logits, "quantize": quantize}
    print(json.dumps(jobs[sys.argv[1]](sys.argv[2], json.load(sys.stdin))))
