"""The workloads on llama.cpp: `python -m benchmarks.llama_peer FILE.gguf`.

It drives the batch interface in process, so llama.cpp pays nothing for HTTP or detokenizing.
"""

import json
import os
import sys
import time

import llama_cpp
import numpy as np

from benchmarks.workloads import WARM_UP, WORKLOADS, Workload, prompt

_SEQUENCES, _CONTEXT, _BATCH = 16, 1280, 2048


class Peer:
    def __init__(self, path: str) -> None:
        self._llama = llama_cpp.Llama(path, n_ctx=32, verbose=False)
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        options.n_seq_max, options.n_batch = _SEQUENCES, _BATCH
        options.n_ctx = _SEQUENCES * _CONTEXT
        self._context = llama_cpp.llama_init_from_model(self._llama.model, options)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)

    def tokens_per_second(self, work: Workload) -> float:
        start, prompt_tokens = time.perf_counter(), 0
        for _ in range(work.waves):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
            texts = [prompt(work.sentences).encode() for _ in range(work.clients)]
            feeds = [list(enumerate(self._llama.tokenize(text))) for text in texts]
            prompt_tokens += sum(map(len, feeds))
            for _ in range(work.new_tokens):
                chosen = self._decode(feeds)
                feeds = [[(f[-1][0] + 1, token)] for f, token in zip(feeds, chosen, strict=True)]
        return work.rate(prompt_tokens, time.perf_counter() - start)

    def _decode(self, feeds: list[list[tuple[int, int]]]) -> list[int]:
        """Each sequence's (position, token) pairs in, and its greedy next token out."""
        batch = self._batch
        rows = [(sequence, *pair) for sequence, feed in enumerate(feeds) for pair in feed]
        ends = (np.cumsum([len(feed) for feed in feeds]) - 1).tolist()
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.seq_id[row][0], batch.pos[row], batch.token[row] = sequence, position, token
            batch.n_seq_id[row], batch.logits[row] = 1, row in ends
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode a batch")
        logits = (llama_cpp.llama_get_logits_ith(self._context, row) for row in ends)
        shape = (self._llama.n_vocab(),)
        return [int(np.ctypeslib.as_array(row, shape).argmax()) for row in logits]


if __name__ == "__main__":
    peer = Peer(sys.argv[1])
    peer.tokens_per_second(WARM_UP)
    print(json.dumps({name: peer.tokens_per_second(work) for name, work in WORKLOADS.items()}))
