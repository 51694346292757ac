"""Copies of KV as they travel between stages and mirrors. A mirror reads them without torch."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Pool(IntEnum):
    """The pools of `cache_spec.py`. Here a slot of recurrent state counts as a block."""

    MAIN = 0
    WINDOW = 1
    STATES = 2


class KeptBlocks(NamedTuple):
    """Blocks of one pool: their ids in the old chain and the new, and their numbers in mirrors."""

    old: Sequence[int] = ()
    new: Sequence[int] = ()
    serials: Sequence[int] = ()


# What the next chain takes over, by `Pool`. If a pool's size stays, so do its ids.
KVManifest = tuple[KeptBlocks, ...]
NO_KV: KVManifest = (KeptBlocks(),) * len(Pool)


class KVQuery(NamedTuple):
    """Some blocks of one of a layer's caches or states. A mirror knows them by their `serials`."""

    layer: int
    part: int
    heads: range  # Numbered as in the whole model.
    blocks: Sequence[int]
    serials: Sequence[int] = ()


class KVData(NamedTuple):
    """One rank's heads of one cache or state. `rows` has each block's bytes."""

    heads: range
    dtype: str
    shape: tuple[int, ...]  # Of a block. The second axis is the heads'.
    rows: np.ndarray


# Whole blocks of one rank, by layer and part.
KVParts = dict[tuple[int, int], KVData]


class MirrorOrder(NamedTuple):
    """What a mirror should forget of one rank's KV, and what it should copy."""

    shard: int
    number: int  # It rises with each order, so that a late one can be told.
    pool: Pool
    blocks: list[int]
    serials: list[int]
    dropped: list[int]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
