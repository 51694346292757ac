"""Send the scheduler's batches down a chain, and pass the tokens that come back to listeners."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from cluster.engine.request import Output, Request
from cluster.engine.scheduler import Scheduler
from cluster.engine_status import BatchTrace
from cluster.errors import PipelineError
from cluster.kv_messages import NO_KV, KVManifest
from cluster.messages import Batch, BatchResult
from cluster.plan.running.steps import StepWindow
from cluster.runtime.clock import Clock
from cluster.runtime.executor.chain import Chain
from cluster.runtime.stats import StepStats, size_of
from cluster.runtime.transport.messages import CANCELLED

logger = logging.getLogger("stagecoach")

# Called with each of a request's tokens, or with the reason that there will be no more.
OnOutput = Callable[[Output | PipelineError], None]
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class EngineLoop:
    """It keeps the requests while chains are attached and detached."""

    def __init__(self, scheduler: Scheduler, clock: Clock, spawn: Spawn) -> None:
        self.scheduler, self._clock, self._spawn = scheduler, clock, spawn
        self.after_scheduling: Callable[[], None] = lambda: None
        self.stats, self.window = StepStats(), StepWindow()
        self._listeners: dict[Request, OnOutput] = {}
        self._chain: Chain | None = None
        self._collecting: asyncio.Task[None] | None = None
        # By id, with when each was sent and how many were then in flight.
        self._sent: dict[int, tuple[Batch, float, int]] = {}
        self._dropped: list[Batch] = []  # They were in flight when the last chain was halted.
        self._disturbed_s = float("-inf")  # Steps sent before this had to share their cores.
        self._is_paused, self._batch_returned = True, asyncio.Event()

    @property
    def unfinished(self) -> list[Batch]:
        """The batches that a worker may be running."""
        return [*self._dropped, *(batch for batch, *_ in self._sent.values())]

    def submit(self, request: Request, listener: OnOutput) -> None:
        self.scheduler.add(request)
        self._listeners[request] = listener
        self._spawn(self._schedule_soon())

    def abort(self, *requests: Request) -> None:
        if open_requests := [request for request in requests if self._listeners.pop(request, None)]:
            for request in open_requests:
                self.scheduler.abort(request)
            self._spawn(self._schedule_soon())

    def fail_all(self, why: str) -> None:
        listeners, self._listeners = self._listeners, {}
        for request, listener in listeners.items():
            self.scheduler.abort(request)
            listener(PipelineError(why))

    async def pause(self) -> None:
        """Stops sending batches, and returns once none is in flight."""
        self._is_paused = True
        while self.scheduler.in_flight:
            self._batch_returned.clear()
            await self._batch_returned.wait()

    def resume(self) -> None:
        self._is_paused = False
        self._schedule()

    def detach(self, crash: str | None) -> None:
        """The chain's batches in flight are lost. See `Scheduler.interrupt`."""
        self._dropped = self.unfinished
        self._stop_collecting()
        self._deliver(self.scheduler.interrupt(crash))

    def attach(self, chain: Chain, moved: KVManifest = NO_KV) -> None:
        """`moved` is what was copied from the old chain to this one."""
        self._stop_collecting()
        plan = chain.plan
        if not self._chain or self._chain.plan.ranges != plan.ranges:
            self.stats.split_changed()
        self._chain, self.window, self._dropped = chain, StepWindow(), []
        shape = plan.kv_blocks, len(plan.stages), chain.token_budget
        self.scheduler.switch(*shape, moved, chain.cached_blocks)
        self._collecting = self._spawn(self._collect(chain))
        self.resume()

    def draft_changed(self) -> None:
        """The draft model has run a step or has been lost, so there may be batches to send."""
        self._disturbed_s = self._clock.monotonic()
        self._schedule()

    def forget_steps(self) -> None:
        """Something else has held up the stages, so recent steps say nothing of their speed."""
        self.window, self._disturbed_s = StepWindow(), self._clock.monotonic()

    def _stop_collecting(self) -> None:
        self._is_paused = True
        self._sent.clear()
        if self._collecting:
            self._collecting.cancel()

    async def _schedule_soon(self) -> None:
        """As a task, so that requests that arrive together share a batch."""
        self._schedule()

    def _schedule(self) -> None:
        scheduler, chain = self.scheduler, self._chain
        if chain and scheduler.in_flight and (stale := scheduler.newly_stale()):
            chain.cancel(stale)
        while chain and not self._is_paused and (batch := scheduler.next_batch()):
            self._sent[batch.id] = batch, self._clock.monotonic(), len(self._sent) + 1
            chain.send(batch)
        self.after_scheduling()

    async def _collect(self, chain: Chain) -> None:
        while not chain.fault.done():
            results = await chain.results()
            back_s = self._clock.monotonic()
            outputs = [output for result in results for output in self.scheduler.complete(result)]
            self._schedule()  # Before anything else, since stages may be idle.
            for result in results:
                self._record(result, back_s, chain)
            self._deliver(outputs)
            self._batch_returned.set()

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._listeners[output.request](output)
            if output.finish:
                del self._listeners[output.request]

    def _record(self, result: BatchResult, back_s: float, chain: Chain) -> None:
        batch, sent_s, in_flight = self._sent.pop(result.batch_id)
        to_timestamp = self._clock.time() - self._clock.monotonic()
        times = sent_s + to_timestamp, back_s + to_timestamp
        trace = BatchTrace(batch.id, *size_of(batch), *times, result.spans, chain.plan.ranges)
        self.stats.add(trace)
        if result.error == CANCELLED:
            return
        if result.error:
            logger.warning("%s. Its work is tried again in smaller batches.", result.error)
            return
        if sent_s > self._disturbed_s:
            turn_s = (back_s - sent_s) / max(in_flight, len(chain.plan.stages))
            self.window.add(batch, result, turn_s)
        if speculator := self.scheduler.speculator:
            work_s = sum(span.end_s - span.start_s for span in result.spans)
            speculator.timings.add(trace.tokens, work_s, back_s - sent_s)
