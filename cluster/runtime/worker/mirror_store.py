"""A mirror keeps one rank's KV in memory, on another node if there is one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from cluster.errors import PipelineError
from cluster.kv_messages import Key, KVData, KVForm, KVQuery, Part, Pool, overlap
from cluster.plan.nodes import Node
from cluster.plan.plan import PlannedStage
from cluster.runtime.worker.shard_table import CopyStore


class MirrorStore(CopyStore):
    """A block is one array for all layers, since a mirror may hold a million blocks."""

    name = "KV mirror"

    def __init__(self) -> None:
        self.blocks: dict[Key, np.ndarray] = {}
        # Each part's form, and its place in a block.
        self._layouts = defaultdict[Pool, dict[Part, tuple[KVForm, slice]]](dict)
        # Dropped blocks' arrays. Filling new memory takes several times as long.
        self._unused = defaultdict[Pool, list[np.ndarray]](list)

    @staticmethod
    def node_for(stage: PlannedStage) -> Node | None:
        return stage.mirror

    def get(self, query: KVQuery) -> list[KVData]:
        try:
            blocks = [self.blocks[query.pool, block_hash] for block_hash in query.hashes]
        except KeyError:
            raise PipelineError("its mirror lacks a block") from None
        layout = self._layouts[query.pool]
        return [
            KVData(form, np.stack([block[place] for block in blocks]))
            if overlap(form.heads, query.heads or form.heads)
            else KVData(form)
            for form, place in map(layout.__getitem__, [query.part] if query.part else layout)
        ]

    def put(self, query: KVQuery, parts: Sequence[KVData]) -> None:
        size, unused = 0, self._unused[query.pool]
        for form, rows in parts:
            self._layouts[query.pool][form.part] = form, slice(size, size + rows.shape[1])
            size += rows.shape[1]
        for row, block_hash in enumerate(query.hashes):
            block = unused.pop() if unused else np.empty(size, np.uint8)
            if parts:  # A stage may have no layer in this pool.
                np.concatenate([data.rows[row] for data in parts], out=block)
            self.blocks[query.pool, block_hash] = block

    def drop(self, keys: Iterable[Key]) -> None:
        for key in self.blocks.keys() & keys:
            self._unused[key[0]].append(self.blocks.pop(key))
