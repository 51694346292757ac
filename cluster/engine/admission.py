"""Which waiting request runs next: the first by priority and arrival that has room."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Sequence

from cluster.engine.kv_cache import Allocation, KVCacheManager
from cluster.engine.request import Request, rank
from cluster.messages import BLOCK_TOKENS

_MOST_TRIED = 16  # Requests without room that a smaller one may pass at once.
MOST_OVERTAKES = 64  # After this many, the oldest request goes first, whatever its priority.


class WaitingQueue:
    def __init__(self) -> None:
        self.requests: list[Request] = []  # By rank.
        self._arrivals = itertools.count(1)
        # For a request that waits for a prefix: who computes it, and how many blocks it has.
        self._follows: dict[Request, tuple[Allocation, int]] = {}

    def add(self, request: Request) -> None:
        """One that has run before keeps its place."""
        request.arrival = request.arrival or next(self._arrivals)
        insort(self.requests, request, key=rank)

    def remove(self, request: Request) -> None:
        self.requests.remove(request)
        self._follows.pop(request, None)

    def take(self, kv: KVCacheManager, running: Sequence[Request]) -> Request | None:
        too_large = list[Request]()
        for request in self.requests:
            if too_large and request.priority > too_large[0].priority:
                break
            if self._is_following(request):
                continue
            hashes = request.reusable() if kv.cached else []
            if self._follow(request, hashes, kv, running):
                continue
            if kv.has_room_for(len(request.tokens), hashes):
                self._note_overtake(request)
                self.remove(request)
                return request
            too_large.append(request)
            # One that was preempted shows that the pool is full, and others would only thrash it.
            if request.is_overdue or request.attempt or len(too_large) == _MOST_TRIED:
                break
        return None

    def _is_following(self, request: Request) -> bool:
        allocation, blocks = self._follows.get(request, (None, 0))
        return bool(allocation and not allocation.released and allocation.offered < blocks)

    def _follow(
        self, request: Request, hashes: list[bytes], kv: KVCacheManager, running: Sequence[Request]
    ) -> bool:
        """Wait for blocks that a running request is about to compute, and so share them."""
        cached = bisect_left(hashes, True, key=lambda one: not kv.main.prefixes.has(one))
        for leader in running if cached < len(hashes) else ():
            allocation, length = leader.allocation, len(leader.tokens)
            is_next = allocation.offered <= cached < length // BLOCK_TOKENS
            if not is_next or leader.priority > request.priority:
                continue
            shared = _in_common(hashes, leader.block_hashes.within(leader.tokens, length))
            if shared > cached:
                self._follows[request] = allocation, shared
                if (end := shared * BLOCK_TOKENS) > leader.sent:
                    allocation.checkpoints |= {end}
                    allocation.awaited.add(end)
                return True
        return False

    def _note_overtake(self, request: Request) -> None:
        first, last = self.requests[0], self.requests[-1]
        if request is first and first.priority == last.priority:
            return
        if (oldest := min(self.requests, key=lambda one: one.arrival)) is not request:
            oldest.overtakes += 1
            if oldest.overtakes == MOST_OVERTAKES:
                oldest.is_overdue = True
                self.requests.sort(key=rank)


def _in_common(these: list[bytes], those: list[bytes]) -> int:
    """A hash covers all the blocks before it, so once two differ, all the rest do."""
    indices = range(min(len(these), len(those)))
    return bisect_left(indices, True, key=lambda index: these[index] != those[index])
