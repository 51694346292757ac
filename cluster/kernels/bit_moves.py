"""How a file's blocks become lanes and factors, with no number for each weight in between.

Repacking only moves, flips and XORs bits. So a type's moves are found by giving its reference
decoder one bit at a time, and a device needs one way to run them for all types.
"""

from collections import Counter

import numpy as np
import torch

from cluster.quantization import BlockType

Term = tuple[int, int, int]  # A word of the block, how far it is rotated left, and a mask.


def effects_of(kind: BlockType) -> list[list[np.ndarray]] | None:
    """What each bit of a block flips, or None if the type needs arithmetic.

    They are for the lanes, once for each of a lane's columns, then the scales and any mins. Each
    has a row of bytes for each bit, and a last row for a block of zeros.
    """
    size, codec = sum(kind.sizes), kind.scheme.codec
    one_bit = np.packbits(np.eye(8 * size + 1, 8 * size, dtype=np.uint8), 1, bitorder="little")
    random = np.random.default_rng(0).integers(256, size=(2, size), dtype=np.uint8)
    piece = kind.unpacked(np.concatenate([one_bit, random, random[:1] ^ random[1:]]))
    blank, columns = torch.zeros_like(piece.codes), range(codec.columns)
    lanes = [codec.pack(*(piece.codes if c == own else blank for c in columns)) for own in columns]
    factors = [[f.view(torch.uint8)] for f in (piece.scales, piece.mins) if f is not None]
    results = [[own.numpy() for own in array] for array in (lanes, *factors)]
    if any(np.bitwise_xor.reduce(own[-4:]).any() for array in results for own in array):
        return None
    return [[np.vstack([own[:-4] ^ own[-4], own[-4]]) for own in array] for array in results]


def terms_of(effects: np.ndarray, words: np.ndarray, starts: np.ndarray) -> list[Term]:
    """Their XOR is the value that has these `effects`, of up to four bytes.

    Byte `i` of a block is read in word `words[i]`, which begins at byte `starts[i]`. The word after
    the last must be all ones.
    """
    sources, bits = np.unpackbits(effects, 1, bitorder="little").nonzero()
    masks = Counter[tuple[int, int]]()
    for source, bit in zip(sources.tolist(), bits.tolist(), strict=True):
        if source == 8 * len(words):
            masks[words.max() + 1, 0] += 1 << bit
        else:
            masks[words[source // 8], (bit - source + 8 * starts[source // 8]) % 32] += 1 << bit
    return [(*origin, mask) for origin, mask in masks.items()]
