"""A batch's biases, penalties and masks, applied on the device that holds the logits."""

from collections.abc import Mapping

import numpy as np
import torch

from cluster.kernels.gpu import cuda
from cluster.messages import LogitsEdits


def apply_logits_edits(logits: torch.Tensor, row_edits: list[LogitsEdits]) -> torch.Tensor:
    """Return a float32 copy, edited as `sampler` edits a row, without a host sync."""
    logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    _add(logits, [edits.bias for edits in row_edits])
    if any(edits.seen for edits in row_edits):
        ids = [np.frombuffer(edits.seen, np.int32) for edits in row_edits]
        penalties = np.array([edits.repetition_penalty for edits in row_edits], np.float32)
        indices = _flat_indices(logits, ids)
        penalty = _upload(penalties.repeat(list(map(len, ids))), logits)
        seen = logits.take(indices)
        logits.view(-1).scatter_(0, indices, torch.where(seen < 0, seen * penalty, seen / penalty))
    _add(logits, [edits.shifts for edits in row_edits])
    if any(edits.mask is not None for edits in row_edits):
        logits.masked_fill_(_forbidden(logits, [s.mask for s in row_edits]), -torch.inf)
    return logits


def _add(logits: torch.Tensor, amounts: list[Mapping[int, float]]) -> None:
    if any(amounts):
        indices = _flat_indices(logits, [np.fromiter(row, np.int64) for row in amounts])
        values = np.array([value for row in amounts for value in row.values()], np.float32)
        logits.view(-1).scatter_add_(0, indices, _upload(values, logits))


def _forbidden(logits: torch.Tensor, masks: list[bytes | None]) -> torch.Tensor:
    """A mask of the forbidden tokens. It is uploaded as bits, an eighth of the size."""
    rows, vocab = logits.shape
    packed = np.full((rows, width := -(-vocab // 8)), 255, np.uint8)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
    bits = _upload(np.array([1 << bit for bit in range(8)], np.uint8), logits)
    return (_upload(packed, logits)[:, :, None] & bits).flatten(1)[:, :vocab] == 0


def _flat_indices(logits: torch.Tensor, ids: list[np.ndarray]) -> torch.Tensor:
    """Each row's token ids as indices into the flattened logits."""
    flat = [row_ids.astype(np.int64) + row * logits.shape[1] for row, row_ids in enumerate(ids)]
    return _upload(np.concatenate(flat), logits)


def _upload(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return cuda.upload(torch.from_numpy(values), like.device)
