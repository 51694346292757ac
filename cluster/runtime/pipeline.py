"""Drive the engine over a chain of actors, and watch their health. Use it from one event loop."""

import asyncio
import logging
import pickle
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Literal

import ray

from cluster.config import Settings
from cluster.engine.request import Output, Request
from cluster.engine.scheduler import Engine
from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.messages import BLOCK_TOKENS, BatchResult, Span
from cluster.plan.planner import context_length
from cluster.runtime import placement
from cluster.runtime.chain import Chain, Member
from cluster.runtime.connection import failure
from cluster.runtime.model import Model

logger = logging.getLogger("stagecoach")

# Hears each of a request's tokens, or why there will be no more.
Listener = Callable[[Output | PipelineError], None]

_PULSE_S = 1.0


class Pipeline:
    def __init__(self, model: Model, settings: Settings, replica: int = 0) -> None:
        self.model, self.settings, self.replica = model, settings, replica
        self.max_model_len = context_length(model.description, settings)
        self.state: Literal["starting", "ready", "failed", "closed"] = "starting"
        self.detail = "planning"
        self.chain: Chain | None = None
        self.engine = Engine(0, 1, 1, 1)  # Replaced once there is a plan.
        self.timeline: deque[list[Span]] = deque(maxlen=256)  # Of the latest batches.
        self._listeners: dict[Request, Listener] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy_s: dict[int, float] = {}
        self._steps = 0

    async def start(self, also: Callable[[], None] = lambda: None) -> None:
        """`also` is other slow work to finish before being ready. It runs while stages load."""
        try:
            chain = self.chain = await asyncio.to_thread(self._plan)
            await asyncio.gather(
                asyncio.to_thread(chain.start, self._report), asyncio.to_thread(also)
            )
        except Exception as error:
            self._stop("failed", one_line(error))
            if isinstance(error, StagecoachError):
                raise
            raise PipelineError(self.detail) from error
        plan, most_running = chain.plan, self.settings.max_num_seqs
        slots = most_running if self.model.description.has_state else 0
        self.engine = Engine(
            plan.kv_blocks, len(plan.stages), chain.token_budget, most_running, slots
        )
        self._report("")
        self.state = "ready"
        self._spawn(self._collect(chain))
        for member in chain.members:
            self._spawn(self._watch(member))

    def check_ready(self) -> None:
        if self.state != "ready":
            raise PipelineError(f"the pipeline is not ready ({self.state}): {self.detail}")

    async def available(self) -> None:
        self.check_ready()

    def submit(self, request: Request, listener: Listener) -> None:
        self.check_ready()
        self.engine.add(request)
        self._listeners[request] = listener
        asyncio.get_running_loop().call_soon(self._feed)  # Requests that came together go together.

    def abort(self, *requests: Request) -> None:
        """Harmless for a request that has finished."""
        for request in requests:
            if self._listeners.pop(request, None):
                self.engine.abort(request)
        self._feed()

    def close(self) -> None:
        self._stop("closed", "the pipeline was closed")

    def describe(self) -> dict[str, Any]:
        """The answer to `GET /v1/pipeline`."""
        engine, chain = self.engine, self.chain
        return {
            "state": self.state,
            "detail": self.detail,
            "model": self.settings.model_name,
            "replica": self.replica,
            "replicas": self.settings.replicas,
            "stages": self._describe_stages(chain) if chain else [],
            "max_model_len": self.max_model_len,
            "kv_cache_tokens": chain.plan.kv_tokens if chain else 0,
            "kv_used_tokens": (engine.pool.total - engine.pool.free) * BLOCK_TOKENS,
            "requests_running": len(engine.running),
            "requests_waiting": len(engine.waiting),
            "preemptions": engine.preemptions,
            "steps": self._steps,
            "recoveries": 0,
            "moves": 0,
            "events": [],
        }

    def _describe_stages(self, chain: Chain) -> list[dict[str, Any]]:
        stages = chain.plan.describe()
        for position, entry in enumerate(stages):
            ranks = chain.ranks_of(entry["stage"])
            entry["pids"] = [member.facts["pid"] for member in ranks if member.facts]
            entry["interface"] = ranks[0].facts.get("interface") if ranks else None
            entry["link"] = chain.links[position - 1] if position else None
            entry["busy_s"] = round(self._busy_s.get(position, 0.0), 6)
            entry["link_bytes"] = 0
            if self.state == "starting":
                progress = ranks[0].progress if ranks else ("starting", 0, 0)
                entry["progress"] = dict(zip(("what", "done", "total"), progress, strict=True))
        return stages

    def _plan(self) -> Chain:
        found = placement.find_plan(self.model, self.settings, self.replica, self._report)
        return Chain(self.model.source, found.plan, self.settings)

    def _report(self, detail: str) -> None:
        if self.state != "starting":
            raise PipelineError(self.detail)
        self.detail = detail

    def _feed(self) -> None:
        while self.state == "ready" and self.chain and (batch := self.engine.next_batch()):
            self.chain.send(batch)

    async def _collect(self, chain: Chain) -> None:
        pending = chain.results()
        while True:
            try:
                results: list[BatchResult] = pickle.loads(await pending)
            except ray.exceptions.RayError as error:
                return self._lose(chain.last, failure(error))
            outputs = [output for result in results for output in self.engine.complete(result)]
            self._feed()  # Before anything else, since stages may be waiting.
            pending = chain.results()
            for result in results:
                self._record(result)
            for output in outputs:
                self._listeners[output.request](output)
                if output.finish:
                    del self._listeners[output.request]

    def _record(self, result: BatchResult) -> None:
        self._steps += 1
        self.timeline.append(result.spans)
        for position, span in enumerate(result.spans):
            self._busy_s[position] = self._busy_s.get(position, 0.0) + span.end_s - span.start_s
        if result.error:
            logger.warning("%s. Its work is tried again in smaller batches.", result.error)

    async def _watch(self, member: Member) -> None:
        """A slow step does not delay a pulse. A dead, frozen or cut-off stage does."""
        timeout_s, problem = self.settings.stage_timeout, None
        while not problem:
            call = member.actor.pulse.remote(_PULSE_S)
            try:
                async with asyncio.timeout(timeout_s + _PULSE_S):
                    _, problem = await call
            except TimeoutError:
                problem = f"it has not answered for {timeout_s:g} s"
            except ray.exceptions.RayError as error:
                problem = failure(error)
        self._lose(member, problem)

    def _lose(self, member: Member, problem: str) -> None:
        self._stop("failed", f"{member.assignment.name} is lost: {problem}")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                logger.error("The engine failed.", exc_info=error)
                self._stop("failed", f"the engine failed: {one_line(error)}")

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)

    def _stop(self, state: Literal["failed", "closed"], detail: str) -> None:
        if self.state in ("failed", "closed"):
            return
        if state == "failed" and self.state == "ready":
            logger.error("%s", detail)
        self.detail, self.state = detail, state
        for task in self._tasks:
            task.cancel()
        listeners, self._listeners = self._listeners, {}
        for request, listener in listeners.items():
            self.engine.abort(request)
            listener(PipelineError(detail))
        if self.chain:
            self.chain.close()
