"""Feed the engine's batches to a chain, and hand what comes back to those who listen."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from cluster.engine.request import Output, Request
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.scheduler import SpeculativeScheduler
from cluster.errors import PipelineError
from cluster.messages import Batch, BatchResult
from cluster.plan.balance import DecodeWindow
from cluster.runtime.control.status import Tasks
from cluster.runtime.executor.chain import Chain
from cluster.runtime.stats import KEPT_BATCHES, BatchTrace
from cluster.runtime.transport.messages import CANCELLED

logger = logging.getLogger("stagecoach")

# Hears each of a request's tokens, or why there will be no more.
OnOutput = Callable[[Output | PipelineError], None]


class EngineLoop:
    """Requests stay with it while chains come and go."""

    def __init__(self, scheduler: Scheduler, tasks: Tasks) -> None:
        self.scheduler = scheduler
        self.on_fed: Callable[[], None] = lambda: None
        self.steps = 0
        self.timeline = deque[BatchTrace](maxlen=KEPT_BATCHES)
        # By position in the order of execution, since the split last changed.
        self.busy_s: dict[int, float] = {}
        self.link_bytes = Counter[int]()
        self.window = DecodeWindow()
        self._tasks, self._listeners = tasks, dict[Request, OnOutput]()
        self._chain: Chain | None = None
        self._collecting: asyncio.Task[None] | None = None
        self._sent: dict[int, tuple[Batch, float]] = {}  # Each with when it left.
        self._disturbed_s = 0.0
        self._is_paused, self._landed = True, asyncio.Event()

    def submit(self, request: Request, listener: OnOutput) -> None:
        self.scheduler.add(request)
        self._listeners[request] = listener
        asyncio.get_running_loop().call_soon(self._feed)  # Requests that came together go together.

    def abort(self, *requests: Request) -> None:
        for request in requests:
            if self._listeners.pop(request, None):
                self.scheduler.abort(request)
        self._feed()

    def fail_all(self, why: str) -> None:
        listeners, self._listeners = self._listeners, {}
        for request, listener in listeners.items():
            self.scheduler.abort(request)
            listener(PipelineError(why))

    async def pause(self) -> None:
        """Returns between two steps, once no batch is in flight."""
        self._is_paused = True
        while self.scheduler.in_flight:
            self._landed.clear()
            await self._landed.wait()

    def resume(self) -> None:
        self._is_paused = False
        self._feed()

    def detach(self, crash: str | None) -> None:
        """The chain's KV is lost, and whatever it has yet to answer."""
        self._stop_collecting()
        self._deliver(self.scheduler.lose(crash))

    def attach(self, chain: Chain, moved: Sequence[int] = ()) -> None:
        self._stop_collecting()
        plan = chain.plan
        if not self._chain or self._chain.plan.ranges != plan.ranges:
            self.busy_s, self.link_bytes = {}, Counter()
        self._chain, self.window = chain, DecodeWindow()
        shape = plan.kv_blocks, len(plan.stages), chain.token_budget
        self.scheduler.switch(*shape, moved, chain.cached_blocks)
        self._collecting = self._tasks.spawn(self._collect(chain))
        self.resume()

    def draft_worked(self) -> None:
        """There may be guesses to send. Steps in flight may have shared their cores."""
        self._disturbed_s = time.time()
        self._feed()

    def _stop_collecting(self) -> None:
        self._is_paused = True
        self._sent.clear()
        if self._collecting:
            self._collecting.cancel()

    def _feed(self) -> None:
        guessing = self.scheduler if isinstance(self.scheduler, SpeculativeScheduler) else None
        if self._chain and guessing and (void := guessing.newly_void()):
            self._chain.cancel(void)
        while self._chain and not self._is_paused and (batch := self.scheduler.next_batch()):
            self._sent[batch.id] = batch, time.time()
            self._chain.send(batch)
        self.on_fed()

    async def _collect(self, chain: Chain) -> None:
        while not chain.fault.done():
            results = await chain.results()
            back_s = time.time()
            outputs = [output for result in results for output in self.scheduler.complete(result)]
            self._feed()  # Before anything else, since stages may be waiting.
            for result in results:
                self._record(result, back_s, chain)
            self._deliver(outputs)
            self._landed.set()

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._listeners[output.request](output)
            if output.finish:
                del self._listeners[output.request]

    def _record(self, result: BatchResult, back_s: float, chain: Chain) -> None:
        self.steps += 1
        for position, span in enumerate(result.spans):
            self.busy_s[position] = self.busy_s.get(position, 0.0) + span.end_s - span.start_s
            self.link_bytes[position] += span.received_bytes
        batch, sent_s = self._sent.pop(result.batch_id)
        trip = BatchTrace.of(batch, sent_s, back_s, result.spans, chain.plan.ranges)
        self.timeline.append(trip)
        if result.error == CANCELLED:
            return
        if result.error:
            logger.warning("%s. Its work is tried again in smaller batches.", result.error)
            return
        if sent_s > self._disturbed_s:  # Or the rebalancer would flee the draft, which follows.
            self.window.add(batch, result.spans)
        if isinstance(self.scheduler, SpeculativeScheduler):
            work_s = sum(span.end_s - span.start_s for span in result.spans)
            self.scheduler.timings.add(trip.tokens, work_s, back_s - sent_s)
