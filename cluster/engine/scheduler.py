"""Continuous batching for a pipeline.

There is no prefill or decode phase. The tokens sent for each request catch up with the tokens
it has, under one budget: decodes first, and then prompts in the order of `turns.py`.
"""

from collections.abc import Container

from cluster.cache_spec import PoolSpec
from cluster.engine import kv_manifest
from cluster.engine.admission import WaitingQueue
from cluster.engine.kv_cache import Allocation, KVCacheManager
from cluster.engine.request import Output, Request, ScheduledChunk, rank
from cluster.engine.speculation.policy import Timings
from cluster.engine.speculation.speculator import Load, Speculator
from cluster.engine.turns import PromptTurns
from cluster.engine_client import Finish
from cluster.errors import RequestError
from cluster.kv_messages import NO_KV, KVManifest
from cluster.messages import BLOCK_TOKENS, Batch, BatchResult, Chunk, Sample, blocks_for

_STEPS_TO_REGROW = 64  # After a failure halves the token budget, this many steps double it.
_LONE_TRIES = 3  # A token that fails this often in a batch of its own fails its request.
# A request that was in flight for this many crashes in a row runs alone, and then is failed.
_CRASHES_TO_ISOLATE, _CRASHES_TO_FAIL = 2, 4
_MAIN_POOL_ONLY = PoolSpec()
_STEPS_PER_SNAPSHOT, _LEAST_SNAPSHOT_TOKENS = 4, 256  # Within a prompt.
# The first stage decodes images between its steps, so every stream waits for those in flight.
_PIXELS_IN_FLIGHT = 8_000_000


class Scheduler:
    """Call `next_batch` until it returns None, and `complete` with results in the order sent."""

    def __init__(
        self,
        blocks: int,
        depth: int,
        max_tokens: int,
        max_running: int,
        pools: PoolSpec = _MAIN_POOL_ONLY,
    ) -> None:
        """Recurrent state needs a slot for each running request, and more for snapshots."""
        self.pools, self.kv = pools, KVCacheManager(blocks, pools)
        self.speculator: Speculator | None = None
        self.running: list[Request] = []  # In the order of admission.
        self._queue, self._turns = WaitingQueue(), PromptTurns()
        self.waiting = self._queue.requests
        self.preemptions = 0
        self.prefix_queries = self.prefix_hits = 0  # In prompt tokens.
        self._depth = depth  # Batches it takes to keep every stage busy.
        self._max_tokens = self._budget = max_tokens
        self.max_running = max_running
        self._in_flight: dict[int, list[ScheduledChunk]] = {}
        self._stale: set[int] = set()
        self._batches = self._good_steps = self.cancelled = 0

    @property
    def capacity_tokens(self) -> int:
        return self.kv.main.total * BLOCK_TOKENS

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def add(self, request: Request) -> None:
        # The request that ranks first is never preempted, so whatever fits the pool finishes.
        if request.max_length > self.capacity_tokens:
            raise RequestError(
                f"the request needs {request.max_length} tokens, "
                f"but the whole KV pool holds {self.capacity_tokens}"
            )
        longest = max(map(len, request.images.whole_runs), default=0) if request.images else 0
        needed = min(blocks_for(self.pools.window + longest) + 2, blocks_for(request.max_length))
        if longest and 0 < self.kv.window.total < needed:
            raise RequestError(f"an image of {longest} tokens does not fit the window pool")
        self._queue.add(request)
        if not self.kv.cached:  # Its blocks are cached all the same, for a recovery to find.
            request.block_hashes = request.block_hashes.under(request.arrival.to_bytes(8))

    def abort(self, request: Request) -> None:
        """Forget a request. Harmless if it has already finished."""
        if request in self.running:
            self._evict(request)
        elif request in self.waiting:
            self._queue.remove(request)

    def next_batch(self) -> Batch | None:
        if speculator := self.speculator:
            sizes = self.in_flight, self._depth, self._budget, self.max_running
            entries = self._fill(speculator.draft(Load(self.running, len(self.waiting), *sizes)))
            entries += speculator.chunks_behind(entries, self.kv)
        else:
            entries = self._fill()
        if not entries:
            return None
        self._batches += 1
        self._in_flight[self._batches] = entries
        return Batch(self._batches, [entry.chunk for entry in entries])

    def newly_stale(self) -> list[int]:
        """Batches in flight whose every chunk was rewound or aborted. Stages may skip them."""
        found = [
            batch_id
            for batch_id, entries in self._in_flight.items()
            if batch_id not in self._stale and all(e.attempt != e.request.attempt for e in entries)
        ]
        self._stale.update(found)
        self.cancelled += len(found)
        return found

    def complete(self, result: BatchResult) -> list[Output]:
        if (entries := self._in_flight.pop(result.batch_id, None)) is None:
            return []  # A late result from a chain that has failed.
        for entry in entries:
            self.kv.batch_returned(entry.allocation)
        if result.batch_id in self._stale:
            self._stale.remove(result.batch_id)
            return []
        if result.error:
            return self._retry_smaller(entries, result.error)
        self._regrow(entries)
        if scores := result.samples[sum(bool(entry.chunk.sampling) for entry in entries) :]:
            _deal_scores(entries, scores)
        outputs, samples = [], iter(result.samples)
        for request, attempt, _, chunk in entries:
            sample = next(samples) if chunk.sampling else None
            if attempt == request.attempt:  # A rewind makes the later results stale.
                self._note_progress(request, chunk.end)
                outputs += [self._append(request, sample)] if sample else []
        return outputs

    def interrupt(self, crash: str | None = None) -> list[Output]:
        """The chain is gone, with every batch in flight. `switch` must follow.

        Requests wait to resume from whatever the next chain takes over of the prefix cache.
        `crash` says what went wrong, if a request in flight may have caused it.
        """
        in_flight, self._in_flight, self._stale = self._in_flight, {}, set()
        for pool in self.kv.pools:
            pool.prefixes.keep_all()
        for entry in (entry for entries in in_flight.values() for entry in entries):
            self.kv.batch_returned(entry.allocation)
        flying = dict.fromkeys(entry.request for entries in in_flight.values() for entry in entries)
        outputs = []
        for request in [request for request in flying if crash and request in self.running]:
            request.crashed_at = max(request.sent, request.crashed_at * bool(request.crashes))
            request.crashes += 1
            if request.crashes >= _CRASHES_TO_FAIL and len(flying) == 1:
                error = f"the pipeline crashed on this request {request.crashes} times: {crash}"
                outputs.append(self._append(request, Sample(-1, error=error)))
        if crash and any(map(_is_suspect, flying)):  # Large batches may be what exhausts memory.
            self._budget, self._good_steps = max(1, self._budget // 2), 0
        while self.running:
            self._requeue(self.running[-1])
        return outputs

    def switch(
        self, blocks: int, depth: int, max_tokens: int, moved: KVManifest = NO_KV, cached: int = 0
    ) -> None:
        """Continue on another chain, which has taken over `moved`.

        No batch may be in flight, and the new pool must hold any request that the old one took.
        The prefix cache may keep `cached` blocks.
        """
        old, entries = self.kv, kv_manifest.kept_entries(self.kv, moved)
        for pool in old.pools:
            pool.prefixes.keep_all()  # No entry that is kept may be evicted from here on.
        copied = kv_manifest.renumber([request.allocation for request in self.running], moved)
        for request, is_whole in reversed(list(zip(self.running, copied, strict=True))):
            if not is_whole:
                self._requeue(request)
        allocations, cached = [r.allocation for r in self.running], cached * self._can_resume
        self.kv = KVCacheManager(blocks, self.pools, allocations, cached, entries, old.copies)
        if blocks == old.main.total:  # Stages have kept their pools.
            self.kv.main.touched = old.main.touched
        was_cut = self._budget < self._max_tokens
        self._budget = min(self._budget, max_tokens) if was_cut else max_tokens
        self._depth, self._max_tokens = depth, max_tokens
        if self.speculator:
            self.speculator.timings = Timings()
        self._admit()  # Before the blocks that they wait for count against the prefix cache.
        for pool in self.kv.pools:
            pool.trim()

    @property
    def _can_resume(self) -> bool:
        """Not if there is no slot for a snapshot."""
        return not 0 < self.pools.state_slots <= self.max_running

    def _fill(self, held_back: Container[Request] = ()) -> list[ScheduledChunk]:
        self._admit()
        prompts = [request for request in self.running if request.unsent > bool(request.sent)]
        # One extra batch in flight hides link latency for prompts. For decodes it would only
        # split the same rows over more steps, each of which reads all the weights.
        if self.in_flight >= self._depth + bool(prompts):
            return []
        entries: list[ScheduledChunk] = []
        budget, preemptions = self._budget, self.preemptions
        decodes = [request for request in self.running if request.unsent == 1 and request.sent]
        for turns, most in (
            (decodes, -(-len(self.running) // self._depth)),
            (self._turns.order(prompts), budget),
        ):
            most += len(entries)
            for request in turns:
                if budget <= 0 or len(entries) == most:
                    break
                was_preempted = self.preemptions > preemptions and request not in self.running
                if was_preempted or request in held_back or self._holds_back(request, entries):
                    continue
                if count := self._make_room(request, min(request.unsent, budget), entries):
                    entries.append(self._take(request, count))
                    budget -= count
        return entries

    def _holds_back(self, request: Request, entries: list[ScheduledChunk]) -> bool:
        """A request suspected of crashes, always the last admitted, runs alone to confirm that."""
        if not _is_suspect(suspect := self.running[-1]):
            return False
        in_flight = (entries, *self._in_flight.values())
        others = any(entry.request is not suspect for flight in in_flight for entry in flight)
        return request is not suspect or others

    def _note_progress(self, request: Request, position: int) -> None:
        if position >= request.crashed_at:
            request.crashes = 0
        if self._can_resume and position // BLOCK_TOKENS > request.allocation.offered:
            self.kv.offer(request.allocation, request.block_hashes.within(request.tokens, position))
        self.kv.advance(request.allocation, position)

    def _regrow(self, entries: list[ScheduledChunk]) -> None:
        if self.pools.state_slots:
            for request, attempt, _, chunk in entries:
                if attempt == request.attempt and chunk.end >= request.failed_at:
                    request.failed_at = 0
            # A budget that grew back during a long replay would never isolate the bad token.
            if any(request.failed_at for request in (*self.running, *self.waiting)):
                return
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_REGROW == 0:
            self._budget = min(self._max_tokens, 2 * self._budget)

    def _admit(self) -> None:
        running = self.running
        while self.waiting and len(running) < self.max_running:
            if running and _is_suspect(running[-1]):
                return
            if not (request := self._queue.take(self.kv, running)):
                return
            running.append(request)
            if self._can_resume:
                self._skip_cached(request)
            self.kv.grow(request.allocation, blocks_for(len(request.tokens)))

    def _skip_cached(self, request: Request) -> None:
        request.sent = self.kv.resume(request.allocation, request.reusable(), len(request.tokens))
        step = BLOCK_TOKENS * blocks_for(
            max(_LEAST_SNAPSHOT_TOKENS, _STEPS_PER_SNAPSHOT * self._max_tokens)
        )
        request.allocation.interim = range(step, len(request.tokens), step)
        if self.kv.cached and request.cached_tokens is None:
            request.cached_tokens = request.sent
            self.prefix_queries += len(request.tokens)
            self.prefix_hits += request.sent

    def _make_room(self, request: Request, most: int, entries: list[ScheduledChunk]) -> int:
        """How many tokens it can send, up to `most`. Later ranks are preempted if need be."""
        allocation, start = request.allocation, request.sent
        if 0 < self.kv.window.total < self.kv.main.total:  # Leave room to keep every stage busy.
            room = self.kv.window.total * BLOCK_TOKENS - self.pools.window
            most = min(most, max(BLOCK_TOKENS, room // self._depth))
        if request.images:
            room = _PIXELS_IN_FLIGHT - _image_cost(entries, *self._in_flight.values())
            if not (most := request.images.affordable_end(start, start + most, room) - start):
                return 0
        if request.images and (run := request.images.run_around(start + 1)):
            most = max(most, run.stop - start)  # Past the budget, if it must be.
        while True:
            if self.kv.grow(allocation, blocks_for(len(request.tokens))):
                end = self.kv.chunk_end(allocation, start, start + most, len(self.running) - 1)
                if request.images and (run := request.images.run_around(end)):
                    end = max(start, run.start)
                count = end - start
                # Window blocks and state slots are freed as batches come back.
                if count or self.in_flight or entries:
                    return count
            # The others wait for a suspect, and so would free nothing.
            is_spared = _is_suspect(request) and self.running[1:]
            victim = max(self.running[:-1] if is_spared else self.running, key=rank)
            if self.kv.returning or victim is request:
                return 0
            self._requeue(victim)
            self.preemptions += 1

    def _take(self, request: Request, count: int) -> ScheduledChunk:
        (start, end), tokens = (request.sent, request.sent + count), request.tokens
        request.sent = end
        chunk = Chunk(
            tokens[start:end],
            start,
            sampling=None if request.unsent else request.next_sampling(),
            scoring=request.scores.wanted(tokens, start, end) if request.scores else None,
            next_token=tokens[end] if request.unsent else None,
            **self.kv.place(request.allocation, start, end),
            **request.image_fields(start, end),
        )
        return ScheduledChunk(request, request.attempt, request.allocation, chunk)

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        if self.speculator:
            self.speculator.forget(request)
        self.kv.release(request.allocation)
        request.allocation = Allocation()
        request.rewind(0)

    def _requeue(self, request: Request) -> None:
        self._evict(request)
        self._queue.add(request)

    def _append(self, request: Request, sample: Sample) -> Output:
        finish: Finish | None = None
        if sample.error:
            finish = "error"
        else:
            if self.speculator:
                self._settle_run(request, *self.speculator.verify(request, [sample]))
            request.tokens.append(sample.token_id)
            request.lone_failures = 0
            if sample.token_id in request.stop_ids:
                finish = "stop"
            elif len(request.tokens) >= request.max_length:
                finish = "length"
        if finish:
            self._evict(request)
        return Output(request, sample, finish)

    def _settle_run(self, request: Request, accepted: int, is_wrong: bool) -> None:
        request.sent += accepted
        if is_wrong:
            request.rewind(request.sent)
            self.kv.rewind(request.allocation, request.sent)

    def _retry_smaller(self, entries: list[ScheduledChunk], error: str) -> list[Output]:
        """Halve the budget until the work fits, or until the token at fault stands alone."""
        tokens = sum(len(entry.chunk.token_ids) for entry in entries)
        # No budget divides an image whose tokens all see each other.
        is_lone = tokens == 1 or (len(entries) == self._budget == 1 and entries[0].chunk.images)
        self._budget, self._good_steps = max(1, min(self._budget, tokens // 2)), 0
        outputs, replayed = [], []
        for request, attempt, _, chunk in entries:
            if attempt != request.attempt:
                continue
            # Later chunks in flight read KV that was never written, so they go again too.
            request.rewind(chunk.start)
            request.lone_failures += bool(is_lone)
            if request.lone_failures >= _LONE_TRIES:
                outputs.append(self._append(request, Sample(-1, error=error)))
            elif self.pools.state_slots:  # It has moved on in some layers, and must be built again.
                request.failed_at = chunk.end
                replayed.append(request)
        for request in reversed(replayed):
            self._requeue(request)
        return outputs


def _deal_scores(entries: list[ScheduledChunk], scores: list[Sample]) -> None:
    rest = iter(scores)
    for request, attempt, _, chunk in entries:
        own = [next(rest) for _ in chunk.scoring.targets] if chunk.scoring else []
        if request.scores and attempt == request.attempt:
            request.scores.samples += own


def _image_cost(*batches: list[ScheduledChunk]) -> int:
    return sum(
        request.images.cost_between(chunk.start, chunk.end)
        for entries in batches
        for request, _, _, chunk in entries
        if request.images and chunk.images
    )


def _is_suspect(request: Request) -> bool:
    return request.crashes >= _CRASHES_TO_ISOLATE
