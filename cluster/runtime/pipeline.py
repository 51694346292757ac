"""A pipeline as its users see it: start, submit, look, move and close. Use it from one loop."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from cluster.config import Settings
from cluster.engine.request import Request
from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.messages import BLOCK_TOKENS
from cluster.plan.planner import context_length
from cluster.runtime.control.rebalancer import Rebalancer
from cluster.runtime.control.recovery import supervise
from cluster.runtime.control.status import State, Status, Tasks
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.draft_host import DraftHost, scheduler_for
from cluster.runtime.engine_loop import EngineLoop, OnOutput
from cluster.runtime.executor.chain import Chain
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes import startup_plan
from cluster.runtime.nodes.registry import NodeRegistry

_PASSING = "recovering", "moving"


class Pipeline:
    def __init__(self, model: ModelInfo, settings: Settings, replica: int = 0) -> None:
        self.model, self.settings, self.replica = model, settings, replica
        self.max_model_len = context_length(model.description, settings)
        self._status, self._tasks = Status(), Tasks(lambda why: self._end("failed", why))
        self._engine_loop = EngineLoop(scheduler_for(model, settings), self._tasks)
        self._draft = DraftHost(model.draft, settings, self._engine_loop, self._status, self._tasks)
        self.scheduler, self.timeline = self._engine_loop.scheduler, self._engine_loop.timeline
        self._supervisor: Supervisor | None = None
        self._stopping: str | None = None

    @property
    def state(self) -> str:
        return "stopping" if self._stopping and not self._status.has_ended else self._status.state

    @property
    def detail(self) -> str:
        return str(self._stopping) if self.state == "stopping" else self._status.detail

    @property
    def chain(self) -> Chain | None:
        """The one that serves or last did or, at the start, the one that will."""
        return (self._supervisor.chain or self._supervisor.next) if self._supervisor else None

    @property
    def has_given_up(self) -> bool:
        """Whether it has failed, or has been unable to recover for as long as requests wait."""
        since = self._supervisor.down_since if self._supervisor else None
        is_overdue = bool(since and time.monotonic() - since >= self.settings.recovery_wait)
        return self.state == "failed" or (self._status.is_stuck and is_overdue)

    async def start(self, also: Callable[[], None] = lambda: None) -> None:
        """`also` is other slow work to finish before being ready. It runs while stages load."""
        status, engine_loop = self._status, self._engine_loop
        try:
            plan, nodes, terms = await asyncio.to_thread(
                startup_plan.find_plan, self.model, self.settings, self.replica, self._report
            )
            terms = terms.model_copy(update={"nodes": self.settings.nodes})
            supervisor = Supervisor(
                self.model, terms, NodeRegistry(terms, nodes), engine_loop, status
            )
            self._supervisor, self._rebalancer = supervisor, Rebalancer(supervisor, self.replica)
            starting = supervisor.start(plan, self._report, self._draft.start)
            await asyncio.gather(starting, asyncio.to_thread(also))
            self._report("")
        except Exception as error:
            self._end("failed", one_line(error))
            if isinstance(error, StagecoachError):
                raise
            raise PipelineError(self.detail) from error
        status.set("ready")
        self._tasks.spawn(supervise(supervisor))
        self._tasks.spawn(self._draft.keep(supervisor))
        self._tasks.spawn(self._rebalancer.watch_nodes())
        if self.settings.rebalance == "auto":
            self._tasks.spawn(self._rebalancer.rebalance())

    def check_ready(self) -> None:
        if self.state != "ready":
            raise PipelineError(f"the pipeline is not ready ({self.state}): {self.detail}")

    async def available(self) -> None:
        """Wait out a recovery or a move. One that is stuck is waited on for `recovery_wait`."""
        deadline = time.monotonic() + self.settings.recovery_wait
        while self.state in _PASSING:
            if self._status.is_stuck and time.monotonic() >= deadline:
                break
            await self._status.changed()
        self.check_ready()

    def submit(self, request: Request, listener: OnOutput) -> None:
        """For a request that found the pipeline `available`, whatever has happened since."""
        if self._status.state not in ("ready", *_PASSING):
            self.check_ready()
        self._engine_loop.submit(request, listener)

    def abort(self, *requests: Request) -> None:
        """Harmless for a request that has finished."""
        self._engine_loop.abort(*requests)

    async def repartition(self, split: Mapping[str, Any]) -> None:
        self.check_ready()
        await self._tasks.see_through(self._rebalancer.repartition(split))

    async def drain(self, node: str, undo: bool = False) -> None:
        if not undo or self.state not in _PASSING:  # A drained node may be what recovery lacks.
            self.check_ready()
        await self._tasks.see_through(self._rebalancer.drain(node, undo))

    def stop_admitting(self, why: str) -> None:
        """Open requests go on, through a recovery if need be."""
        if not self._stopping:
            self._stopping = why
            self._status.record("stopping", why)

    def close(self, why: str = "the pipeline was closed") -> None:
        self._end("closed", why)

    def describe(self) -> dict[str, Any]:
        """The answer to `GET /v1/pipeline`."""
        scheduler, chain, status, supervisor = (
            self.scheduler,
            self.chain,
            self._status,
            self._supervisor,
        )
        idle = (
            [w for w in supervisor.pool.workers if not w.layers]
            if supervisor and supervisor.chain
            else []
        )
        return {
            "state": self.state,
            "detail": self.detail,
            "model": self.settings.model_name,
            "replica": self.replica,
            "replicas": self.settings.replicas,
            "stages": self._describe_stages(chain) if chain else [],
            "spares": [
                {"node_id": w.node_id, "address": w.device.node.address, "pid": w.facts.get("pid")}
                for w in idle
            ],
            "drained": sorted(supervisor.registry.drained.values()) if supervisor else [],
            "max_model_len": self.max_model_len,
            "kv_cache_tokens": chain.plan.kv_tokens if chain else 0,
            "kv_used_tokens": (scheduler.pool.total - scheduler.pool.free) * BLOCK_TOKENS,
            "requests_running": len(scheduler.running),
            "requests_waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "prefix_cache_queries": scheduler.prefix_queries,
            "prefix_cache_hits": scheduler.prefix_hits,
            "draft": self._draft.describe(),
            "steps": self._engine_loop.steps,
            "recoveries": status.counts["recovered"],
            "moves": status.counts["moved"],
            "events": list(status.events),
        }

    def _describe_stages(self, chain: Chain) -> list[dict[str, Any]]:
        stages = chain.plan.describe()
        for position, entry in enumerate(stages):
            ranks = [member.worker for member in chain.ranks_of(entry["stage"])]
            entry["pids"] = [worker.facts["pid"] for worker in ranks if worker.facts]
            entry["interface"] = ranks[0].facts.get("interface")
            entry["link"] = chain.links[position - 1] if position else None
            entry["link_bytes"] = self._engine_loop.link_bytes[position]
            entry["busy_s"] = round(self._engine_loop.busy_s.get(position, 0.0), 6)
            if self.state == "starting":
                progress = ranks[0].heartbeat.progress
                entry["progress"] = dict(zip(("what", "done", "total"), progress, strict=True))
        return stages

    def _report(self, detail: str) -> None:
        """Start-up calls it between steps, from any thread, and so learns if it should stop."""
        if self._status.state != "starting":
            raise PipelineError(self.detail)
        self._status.detail = detail

    def _end(self, state: State, detail: str) -> None:
        if not self._status.has_ended:
            self._status.set(state, detail)
            self._tasks.cancel()
            self._engine_loop.detach(None)
            self._engine_loop.fail_all(detail)
        if self._supervisor:
            self._draft.close()
            self._supervisor.close()
