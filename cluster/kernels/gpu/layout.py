"""A batch as one array of integers, so that it reaches the device in one copy."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from cluster.messages import BLOCK_TOKENS, Chunk

TILE_TOKENS = 64  # A tile is up to this many consecutive tokens of one chunk.


class DeviceLayout(NamedTuple):
    """Views of the packed array, with the chunks' tokens concatenated."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    rope_positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: where in the pool each token's key and value go.
    sampled_rows: torch.Tensor  # [chunks that sample]
    table_starts: torch.Tensor  # [tokens]: the offset of each one's table in `blocks`.
    read_slots: torch.Tensor  # [chunks]: where each one's recurrent state is.
    state_slots: torch.Tensor  # [chunks]: where it goes.
    # Three values a tile: its first row, its token count, and its chunk's offset in `blocks`.
    decodes: torch.Tensor  # The tiles of one token.
    tiles: torch.Tensor  # The others.
    blocks: torch.Tensor  # The chunks' block tables, concatenated.
    longest_tile: int
    longest: int  # No context is longer than this.


class PackedLayout:
    """The packed array. Only `blocks` varies in length with the contexts, so it comes last.

    The views made for one decode batch therefore fit any other with as many rows.
    """

    def __init__(self, chunks: list[Chunk]) -> None:
        fields: list[list[int]] = [[] for _ in range(11)]
        token_ids, positions, rope_positions, slots, sampled_rows, table_starts = fields[:6]
        read_slots, state_slots, decodes, tiles, blocks = fields[6:]
        for chunk in chunks:
            count, span = len(chunk.token_ids), range(chunk.start, chunk.end)
            for first in range(0, count, TILE_TOKENS):
                length = min(TILE_TOKENS, count - first)
                (tiles if length > 1 else decodes).extend(
                    (len(token_ids) + first, length, len(blocks))
                )
            read_slots.append(chunk.read_slot or 0)
            state_slots.append(chunk.slot or 0)
            table_starts += [len(blocks)] * count
            token_ids += chunk.token_ids
            positions += span
            rope_positions += chunk.rope_positions
            slots += [
                chunk.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in span
            ]
            blocks += chunk.blocks
            if chunk.sampling:
                sampled_rows.append(len(token_ids) - 1)
        self._longest = max(tiles[1::3], default=1), max(positions, default=0) + 1
        self._lengths = [len(field) for field in fields[:-1]]
        for field in fields:
            field += [0] * (len(field) % 2)  # Triton recompiles for each new pointer alignment.
        self._starts = list(accumulate(map(len, fields[:-1]), initial=0))
        self.values = torch.from_numpy(np.concatenate([np.array(f, np.int64) for f in fields]))

    def over(self, buffer: torch.Tensor) -> DeviceLayout:
        """Return views of `buffer`, which must begin with `values` when a kernel reads it."""
        *starts, blocks_start = self._starts
        views = [buffer[at : at + size] for at, size in zip(starts, self._lengths, strict=True)]
        return DeviceLayout._make([*views, buffer[blocks_start:], *self._longest])
