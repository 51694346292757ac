"""The interface of a KV store, and the copies of KV that stores exchange. None needs torch."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np


class Pool(IntEnum):
    """The pools of `cache_spec.py`. Here a slot of recurrent state counts as a block."""

    MAIN = 0
    WINDOW = 1
    STATES = 2


Key = tuple[Pool, bytes]  # A cached block's pool and content hash.
Part = tuple[int, int]  # A layer, and one of its caches or states.


class KeptBlocks(NamedTuple):
    """Blocks of one pool: their ids in the old chain and the new. One not cached has no hash."""

    old: Sequence[int] = ()
    new: Sequence[int] = ()
    hashes: Sequence[bytes] = ()


# What the next chain takes over, by `Pool`. If a pool's size stays, so do its ids.
KVManifest = tuple[KeptBlocks, ...]
NO_KV: KVManifest = (KeptBlocks(),) * len(Pool)


class KVQuery(NamedTuple):
    """Some blocks of one pool. The scheduler places a worker's, so those go by their ids."""

    pool: Pool
    hashes: Sequence[bytes]
    blocks: Sequence[int]
    part: Part | None = None  # None for all that the store has in that pool.
    heads: range | None = None  # Numbered as in the whole model.


class KVForm(NamedTuple):
    """One rank's heads of one part."""

    part: Part
    heads: range
    dtype: str = "uint8"
    shape: tuple[int, ...] = ()  # Of a block. The second axis is the heads'.


class KVData(NamedTuple):
    form: KVForm
    rows: np.ndarray = np.empty((0, 0), np.uint8)  # Each block's bytes.


class KVStore(Protocol):
    """One rank's KV. Its methods may be called on several threads at once."""

    def get(self, query: KVQuery) -> list[KVData]:
        """Each part that was asked for. One with none of the heads need have no rows."""

    def put(self, query: KVQuery, parts: Sequence[KVData]) -> None: ...


class Receipt(NamedTuple):
    """The engine's verdict on a shard's last order, without which none of its copies is kept."""

    shard: int
    order: int = 0
    torn: Sequence[int] = ()  # Rows whose blocks were evicted meanwhile, and so maybe overwritten.


class CopyOrder(NamedTuple):
    """What the copy of one rank's KV should keep, what it should forget, and what it gets next."""

    number: int  # It rises with each order, so that a late one can be told.
    receipt: Receipt
    dropped: list[Key]
    query: KVQuery


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
