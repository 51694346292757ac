"""Repack a file's blocks on the GPU, a byte at a time."""

from functools import cache, reduce

import numpy as np
import torch

from cluster.kernels.bit_moves import effects_of, terms_of
from cluster.quantization import Blocks, BlockType


@cache
def _moves(kind: BlockType, device: torch.device) -> list[torch.Tensor]:
    """For each array: the byte, shift and mask of each term of each byte. Empty if it has none."""
    moves, own = [], np.arange(sum(kind.sizes))
    for effects, *_ in effects_of(kind) or ():
        found = [terms_of(byte[:, None], own, own) for byte in effects.T]
        terms = np.zeros((3, max(map(len, found)), len(found)), np.int32)
        for byte, each in enumerate(found):
            terms[:, : len(each), byte] = np.reshape(each, (-1, 3)).T
        terms[1] = (8 - terms[1]) % 32  # A rotation, as a shift down from the second byte.
        moves.append(torch.from_numpy(terms).to(device))
    return moves


def repacked(piece: Blocks, device: torch.device) -> list[torch.Tensor]:
    """Each column's lane, as if it were the lane's first column, then its scales and any mins.

    Empty if the type needs arithmetic.
    """
    kind, rows, arrays = piece.kind, piece.rows, []
    blocks = torch.tensor(rows).to(device).view(-1, sum(kind.sizes))
    raised = torch.nn.functional.pad(blocks, (0, 1), value=255).int() << 8
    for moves in _moves(kind, device):
        terms = (raised[:, byte] >> shift & mask for byte, shift, mask in moves.unbind(1))
        arrays.append(reduce(torch.bitwise_xor, terms).byte().reshape(len(rows), -1))
    return arrays[:1] + [factors.view(kind.scheme.scale_dtype) for factors in arrays[1:]]
