"""The logprobs of a prompt's own tokens. The head runs on a few rows at a time."""

from collections.abc import Sequence

import torch

from cluster.kernels.gpu import cuda
from cluster.messages import Chunk, Sample
from cluster.model.backends.base import Inputs
from cluster.model.runner import Layers, Runner, Tensors

ROWS_AT_ONCE = 64  # A row of logits can take a megabyte, and a batch has thousands of tokens.


def run_and_score(
    runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> tuple[torch.Tensor, list[Sample]]:
    """The logits of the chunks that sample, and a sample for each token that is scored."""
    backend, (rows, wanted) = runner.backend, _scored_rows(inputs.chunks)
    on_device = cuda.upload(torch.tensor(rows), backend.device)
    head = runner.run_to_head(layers, inputs, boundary)
    scores = []
    for first in range(0, len(rows), ROWS_AT_ONCE):
        part = slice(first, first + ROWS_AT_ONCE)
        scores += backend.score(backend.export(head(on_device[part])), wanted[part])
    if not len(inputs.sampled_rows):
        return torch.empty(0, 0, dtype=backend.dtype, device=backend.device), scores
    return head(inputs.sampled_rows), scores


def _scored_rows(chunks: Sequence[Chunk]) -> tuple[list[int], list[tuple[int, int]]]:
    """The rows to score, and for each its next token and how many top logprobs to list."""
    rows, wanted, offset = list[int](), list[tuple[int, int]](), 0
    for chunk in chunks:
        if scoring := chunk.scoring:
            first = offset + scoring.start - chunk.start
            rows += range(first, first + len(scoring.targets))
            wanted += ((target, scoring.top) for target in scoring.targets)
        offset += len(chunk.token_ids)
    return rows, wanted
