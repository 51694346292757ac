"""Named memories, and the one account of what each holds. Plans, mirrors and moves all read it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cluster.cache_spec import PoolSpec, Size

NO_KV = 0, 0
Seconds = TypeVar("Seconds", float, np.ndarray)


class Load(NamedTuple, Generic[Size, Seconds]):
    """What some layers ask of one rank. Its device says in which memories the bytes lie."""

    weight_bytes: Size  # With `state_bytes`, which is fixed too.
    state_bytes: Size
    token_bytes: tuple[Size, Size]  # In the main pool and the window pool.
    compute_s: Seconds
    step_s: Seconds  # With the time on its links.


StageLoad = Load[int, float]
LoadTable = Load[np.ndarray, np.ndarray]  # Indexed by a range's start, then its end.


@dataclass(frozen=True)
class Memory:
    """What a plan may fill of one GPU or of a host, as an even part for each worker in it.

    Two surveys of it are equal, whatever they found free.
    """

    node_id: str
    gpu: int | None  # None is the host's.
    part_bytes: int = field(compare=False)
    parts: int = field(default=1, compare=False)


class Holding(NamedTuple, Generic[Size]):
    """The same bytes in each of `memories`. Ranks that share a memory each name it."""

    memories: tuple[Memory, ...]
    fixed_bytes: Size
    token_bytes: tuple[Size, Size]  # As `PoolSpec`'s methods take them.

    @property
    def room(self) -> Size:
        """For KV, in one worker's part."""
        return self.memories[0].part_bytes - self.fixed_bytes


class Account:
    def __init__(self, pools: PoolSpec, holdings: Iterable[Holding[int]]) -> None:
        self._pools = pools
        self._held = defaultdict[Memory, np.ndarray](lambda: np.zeros(3, np.int64))
        self.add(*holdings)

    def add(self, *holdings: Holding[int]) -> None:
        for memories, fixed_bytes, token_bytes in holdings:
            for memory in memories:
                self._held[memory] += fixed_bytes, *token_bytes

    def left(self, memory: Memory, tokens: int = 0) -> int:
        """Bytes, once it holds KV for `tokens`. A token counts as at least one."""
        fixed, main, window = self._held[memory].tolist()
        kv_bytes = self._pools.nbytes(tokens, max(1, main), window)
        return memory.parts * memory.part_bytes - fixed - kv_bytes

    def tokens_beside(self, more: Holding[int]) -> int:
        """Tokens of KV that would fit if `more` were added. Below zero, the rest would not."""
        memories, added = set(more.memories), np.array([more.fixed_bytes, *more.token_bytes])
        held = sum((self._held[memory] for memory in memories), len(more.memories) * added)
        fixed, *token_bytes = held.tolist()
        room = sum(memory.parts * memory.part_bytes for memory in memories) - fixed
        return int(self._pools.tokens_within(room, *token_bytes))
