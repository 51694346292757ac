"""Propose tokens with a draft model. This schedules its steps, and `DraftHost` runs them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster.cache_spec import PoolSpec
from cluster.engine.kv_cache import Allocation, KVCacheManager
from cluster.engine.request import Request
from cluster.engine.speculation.drafter import Drafter, DraftToken, Run
from cluster.messages import Chunk, Sample, blocks_for

_STEP_TOKENS = 64  # A long prompt is prefilled in chunks of this size, in the background.
_TIMED_STEPS = 16


@dataclass(eq=False)
class _DraftKV:
    """What the draft's KV holds of one request: `known` of its tokens, and then `tail`."""

    allocation: Allocation
    known: int
    tail: list[int] = field(default_factory=list)
    answer: DraftToken | None = None  # The token proposed to follow `tail`.

    def align(self, tokens: list[int], draft_tokens: Sequence[int]) -> list[int]:
        """Drop what has turned out wrong. Returns the tokens that the KV lacks."""
        wanted = [*tokens[self.known :], *draft_tokens]
        pairs = enumerate(zip(self.tail, wanted, strict=False))
        agreed = next((i for i, (a, b) in pairs if a != b), min(len(self.tail), len(wanted)))
        if agreed < len(self.tail):
            self.answer = None
        # The last true token stays in the tail, since it may have to run again.
        settled = min(agreed, len(tokens) - 1 - self.known)
        self.known, self.tail = self.known + settled, self.tail[settled:agreed]
        return wanted[agreed:]


class ModelDrafter(Drafter):
    """Call `next_step`, then `complete` or `lose_kv`. One step runs at a time."""

    def __init__(
        self, context: int, vocab_size: int, target_vocab_size: int, caches: bool = True
    ) -> None:
        """Its pool holds one `context`, which all requests share. It `caches` their prefixes."""
        self.blocks, self._context, self._caches = blocks_for(context), context, caches
        self._vocab_size, self._target_vocab_size = vocab_size, target_vocab_size
        self._step_s: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._asked: dict[Request, list[int]] = {}
        self._copies: dict[Request, _DraftKV] = {}
        self._running: list[tuple[Request, _DraftKV, Chunk]] = []
        self.lose_kv()

    def propose(self, request: Request, draft_tokens: Sequence[int]) -> Run:
        if (length := len(request.tokens) + len(draft_tokens)) > self._context:
            self.forget(request)
        elif self.is_answering:
            copy = self._copies.get(request) or self._begin(request)
            lacking = copy.align(request.tokens, draft_tokens)
            if not lacking and (answer := copy.answer):
                if 0 <= answer.token_id < self._target_vocab_size:
                    yield answer
                    yield from self.propose(request, [*draft_tokens, answer.token_id])
            elif self.kv.grow(copy.allocation, blocks_for(length)):
                self._asked[request] = list(draft_tokens)
                if len(lacking) <= _STEP_TOKENS:
                    yield "soon"

    def forget(self, request: Request) -> None:
        self._asked.pop(request, None)
        if copy := self._copies.pop(request, None):
            self.kv.release(copy.allocation)

    def next_step(self) -> list[Chunk]:
        """Work on what has been asked since the last step, if that one is back."""
        if self._running:
            return []
        asked, self._asked = self._asked, {}
        for request, draft_tokens in asked.items():
            chunk = self._chunk(request, copy := self._copies[request], draft_tokens)
            self._running.append((request, copy, chunk))
        return [chunk for *_, chunk in self._running]

    def complete(self, samples: list[Sample], took_s: float) -> None:
        running, self._running, rest = self._running, [], iter(samples)
        self._asked.clear()  # The scheduler asks again for the tokens that it still wants.
        if all(len(chunk.token_ids) <= 2 for *_, chunk in running):
            self._step_s.append(took_s)
            self.propose_s = min(self._step_s)
        for request, copy, chunk in running:
            if chunk.sampling:
                sample = next(rest)
                answer = DraftToken(sample.token_id, math.exp(sample.logprob or 0))
                copy.answer = answer if chunk.end == copy.known + len(copy.tail) else None
            if self._caches and not copy.allocation.released:
                self.kv.offer(
                    copy.allocation, request.block_hashes.within(request.tokens, copy.known)
                )
            self.kv.batch_returned(copy.allocation)

    def lose_kv(self) -> None:
        """The draft's KV is gone. It is not asked again until `is_answering` is set."""
        self.is_answering = False
        self.kv = KVCacheManager(self.blocks, PoolSpec(), cached=self.blocks * self._caches)
        self._copies, self._running, self._asked = {}, [], {}

    def _begin(self, request: Request) -> _DraftKV:
        tokens, allocation = request.tokens, Allocation()
        hashes = request.block_hashes.within(tokens, len(tokens) - 1)
        self._copies[request] = _DraftKV(
            allocation, self.kv.resume(allocation, hashes, len(tokens))
        )
        return self._copies[request]

    def _chunk(self, request: Request, copy: _DraftKV, draft_tokens: list[int]) -> Chunk:
        lacking = copy.align(request.tokens, draft_tokens) or [copy.tail.pop()]  # For its logits.
        start, tokens = copy.known + len(copy.tail), lacking[:_STEP_TOKENS]
        copy.tail, copy.answer = copy.tail + tokens, None
        sampling = None
        if len(tokens) == len(lacking):
            # With the target's seed it makes the same draw, and so more often the same choice.
            sampling = request.next_sampling(draft_tokens)._replace(logprobs=0)
        # The target's vocabulary may be padded further. A wrong id only costs a draft token.
        known = [token if token < self._vocab_size else 0 for token in tokens]
        place = self.kv.place(copy.allocation, start, start + len(tokens))
        return Chunk(known, start, sampling=sampling, **place)
