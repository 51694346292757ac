"""The engine behind `EngineClient`: a scheduler and its control plane. Use it from one loop."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence

from cluster.config import PipelineSettings
from cluster.engine.intake import request_for, token_output
from cluster.engine.logits_processor import Constraint
from cluster.engine.request import Output, Request
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.registry import DRAFTERS
from cluster.engine.speculation.speculator import Speculator
from cluster.engine_client import Grammar, Submission, TokenOutput
from cluster.engine_status import (
    BatchTrace,
    Description,
    DraftDescription,
    EngineStatus,
    Event,
)
from cluster.errors import PipelineError, StagecoachError, one_line
from cluster.messages import BLOCK_TOKENS
from cluster.plan.choosing.context_fit import lowering
from cluster.plan.choosing.planner import context_length
from cluster.plan.nodes import Node
from cluster.runtime.control import resumption, stuck_steps
from cluster.runtime.control.chain_report import describe_mirror, describe_process, describe_stages
from cluster.runtime.control.cover import Cover, not_covered
from cluster.runtime.control.node_report import describe_nodes
from cluster.runtime.control.ratings import Ratings
from cluster.runtime.control.rebalancer import Rebalancer
from cluster.runtime.control.recovery import recover_forever
from cluster.runtime.control.speed_moves import SpeedMoves
from cluster.runtime.control.status import State, Status
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.control.tasks import Tasks
from cluster.runtime.draft_host import DraftHost
from cluster.runtime.engine_loop import EngineLoop, OnOutput
from cluster.runtime.executor.base import Executor
from cluster.runtime.executor.chain import Chain
from cluster.runtime.model_info import ModelInfo

_TRANSIENT = "recovering", "moving"  # The states in which requests wait.
_HASHED_AT_ONCE = 4096  # Tokens of a prompt. Streams have a turn between these.


class Pipeline:
    constraint_for: Callable[[Grammar], Awaitable[Constraint]]  # Whoever starts it provides this.

    def __init__(
        self, model: ModelInfo, settings: PipelineSettings, executor: Executor, replica: int = 0
    ) -> None:
        self.model, self.settings, self.replica = model, settings, replica
        self.max_model_len = context_length(model.description, settings)
        self.scheduler = Scheduler(0, 1, 1, settings.scheduler.max_seqs)  # A chain brings its pool.
        self._executor, self._clock = executor, executor.clock
        self._status, self._tasks = Status(self._clock), Tasks(lambda why: self._end("failed", why))
        self._engine_loop = EngineLoop(self.scheduler, self._clock, self._tasks.spawn)
        self.timeline = self._engine_loop.stats.timeline
        self._supervisor: Supervisor | None = None
        self._rebalancer: Rebalancer | None = None  # Once it has served.
        self._draft: DraftHost | None = None
        self._cover: Cover | None = None
        self._stopping: str | None = None
        self._kv_scope = b""
        self._open: dict[int, Request] = {}  # By id.

    @property
    def state(self) -> str:
        return "stopping" if self._stopping and not self._status.has_ended else self._status.state

    @property
    def detail(self) -> str:
        return str(self._stopping) if self.state == "stopping" else self._status.detail

    @property
    def chain(self) -> Chain | None:
        """The chain that serves or last did. During start-up, the one that is starting."""
        return (self._supervisor.chain or self._supervisor.next) if self._supervisor else None

    async def start(
        self,
        also: Callable[[], None] = lambda: None,
        events: Sequence[Event] = (),
        resumes: bool = False,
    ) -> None:
        """`also` is other slow work to finish before being ready. It runs while stages load.

        If it `resumes` a model that was being served, it starts as a recovery does, and tries
        until it is closed. It carries on the `events` of a lost replica.
        """
        self._status.events.extend(events)
        try:
            supervisor = await (self._resume(also) if resumes else self._start_as_asked(also))
        except Exception as error:
            self._end("failed", one_line(error))
            if isinstance(error, StagecoachError):
                raise
            raise PipelineError(self.detail) from error
        ratings = Ratings(supervisor, self.replica)
        self._rebalancer = Rebalancer(supervisor, ratings)
        supervisor.set_ready()
        self._tasks.spawn(recover_forever(supervisor))
        self._tasks.spawn(self._rebalancer.watch_nodes())
        self._tasks.spawn(self._fail_with_the_cluster())
        self._cover = Cover(supervisor, self._tasks.spawn, self.replica)
        self._tasks.spawn(self._cover.run_forever())
        if self._draft:
            self._tasks.spawn(self._draft.replace_forever())
        if self.settings.cluster.rebalance == "auto":
            self._tasks.spawn(SpeedMoves(supervisor, ratings).run_forever())

    async def _start_as_asked(self, also: Callable[[], None]) -> Supervisor:
        plan, nodes, settings, upgraded = await self._executor.cluster.first_plan(
            self.model, self.settings, self.replica, self._report
        )
        # Stages are pinned to their shards only at the start. Later plans look afresh.
        settings = settings.updated(nodes=self.settings.split.nodes)
        supervisor = self._supervise(settings, nodes)
        supervisor.registry.upgraded.update(upgraded)
        supervisor.size_for(plan, settings)
        self._adopt(supervisor)
        starting = supervisor.start(plan, self._report, self._start_draft)
        await asyncio.gather(starting, self._executor.run_blocking(also))
        self._report("")
        return supervisor

    async def _resume(self, also: Callable[[], None]) -> Supervisor:
        self._status.set("recovering", resumption.CAUSE)
        supervisor = self._supervise(self.model.with_stored_split(self.settings), ())
        has_folder = asyncio.Event()

        async def once_it_has_the_folder() -> None:
            await has_folder.wait()
            await self._executor.run_blocking(also)

        recovery = resumption.Resumption(supervisor, self.replica, has_folder.set)
        both = recovery.run(), once_it_has_the_folder()
        await asyncio.gather(*map(self._tasks.run_shielded, both))
        self._adopt(supervisor)
        return supervisor

    def _supervise(self, settings: PipelineSettings, nodes: Sequence[Node]) -> Supervisor:
        parts = self._engine_loop, self._status, self._tasks.spawn
        self._supervisor = Supervisor(self._executor, self.model, settings, nodes, *parts)
        self._tasks.spawn(self._supervisor.watch_machines())
        self._tasks.spawn(stuck_steps.watch_forever(self._supervisor))
        return self._supervisor

    def _adopt(self, supervisor: Supervisor) -> None:
        """What follows from the first plan."""
        model, settings = self.model, supervisor.settings
        self.max_model_len = context_length(model.description, settings)
        self._kv_scope = model.kv_scope(settings)  # The survey has completed its identity.
        if lowered := lowering(model.description, self.settings, settings):
            self._status.record("context_lowered", lowered)
        if model.draft:
            self._draft = DraftHost(model.draft, supervisor, self._tasks)
            self.scheduler.speculator = self._draft.speculator
        elif settings.model.draft:
            self.scheduler.speculator = Speculator(DRAFTERS[settings.model.draft]())

    def _check_ready(self) -> None:
        if self.state != "ready":
            raise PipelineError(f"the pipeline is not ready ({self.state}): {self.detail}")

    async def available(self) -> None:
        """Wait for a recovery or a move to end. Gives up on a stuck one after `recovery_wait`.

        A request that is already waiting when a shutdown begins counts as open, and goes on.
        """
        status = self._status
        deadline = self._clock.monotonic() + self.settings.cluster.recovery_wait
        if self._stopping:
            self._check_ready()
        while status.state in _TRANSIENT:
            if status.is_stuck and self._clock.monotonic() >= deadline:
                break
            await status.changed()
        if status.state != "ready":
            self._check_ready()

    def submit(self, request: Request, listener: OnOutput) -> None:
        """Call `available` first. A recovery or a shutdown that began since does not refuse it."""
        if not (self._rebalancer and self._status.state in ("ready", *_TRANSIENT)):
            self._check_ready()
        self._engine_loop.submit(request, listener)

    def abort(self, *requests: Request) -> None:
        self._engine_loop.abort(*requests)

    async def generate(
        self, submissions: Sequence[Submission]
    ) -> AsyncGenerator[list[TokenOutput], None]:
        requests = {asked.id: await self._request_for(asked) for asked in submissions}
        arrivals: asyncio.Queue[Output | PipelineError] = asyncio.Queue()
        self._open |= requests
        try:
            for request in requests.values():
                self.submit(request, arrivals.put_nowait)
            while True:
                arrived = [await arrivals.get()]
                arrived += (arrivals.get_nowait() for _ in range(arrivals.qsize()))
                yield [token_output(one) for one in arrived if isinstance(one, Output)]
                if isinstance(arrived[-1], PipelineError):
                    raise arrived[-1]
        finally:
            self.cancel(*requests)

    def cancel(self, *ids: int) -> None:
        self.abort(*(self._open.pop(id_) for id_ in ids if id_ in self._open))

    async def repartition(self, split: Mapping[str, object]) -> None:
        self._check_ready()
        assert self._rebalancer
        await self._tasks.run_shielded(self._rebalancer.repartition(split))

    async def drain(self, node: str, undo: bool = False) -> None:
        # A recovery may be waiting for this node.
        if not (undo and self._rebalancer and self.state in _TRANSIENT):
            self._check_ready()
        assert self._rebalancer
        await self._tasks.run_shielded(self._rebalancer.drain(node, undo))

    def stop_admitting(self, why: str) -> None:
        if self._stopping != why:
            self._stopping = why
            self._status.record("stopping", why)

    def close(self, why: str = "the pipeline was closed") -> None:
        self._end("closed", why)

    def status(self) -> EngineStatus:
        since = self._supervisor.down_since if self._supervisor else None
        has_given_up = self.state == "failed"
        if since is not None and self._status.is_stuck:
            has_given_up = self._clock.monotonic() - since >= self.settings.cluster.recovery_wait
        scheduler, length = self.scheduler, self.max_model_len
        context = min(length, scheduler.capacity_tokens or length)  # 0 until there is a plan.
        sizes = length, context, scheduler.max_running, len(scheduler.waiting)
        return EngineStatus(self.state, self.detail, has_given_up, *sizes)

    def trace(self) -> list[BatchTrace]:
        return list(self.timeline)

    def describe(self) -> Description:
        scheduler, chain, supervisor = self.scheduler, self.chain, self._supervisor
        workers = supervisor.pool.workers if supervisor and supervisor.chain else []
        stats, copies = self._engine_loop.stats, supervisor.copies if supervisor else None
        return {
            "state": self.state,
            "detail": self.detail,
            "model": self.settings.model.name,
            "replica": self.replica,
            "replicas": self.settings.cluster.replicas,
            "stages": describe_stages(chain, stats, self.state == "starting") if chain else [],
            "nodes": describe_nodes(supervisor, self.replica) if supervisor else [],
            "spares": [describe_process(worker) for worker in workers if not worker.layers],
            "idle_nodes": [
                {"node_id": n.id, "address": n.address, "cpus": n.cores, "gpus": n.gpus}
                for n in (supervisor.registry.idle if supervisor else ())
                if not chain or n.id not in chain.plan.node_ids
            ],
            "resident_bytes": sum(worker.heartbeat.resident_bytes for worker in workers),
            "drained": sorted(supervisor.registry.drained.values()) if supervisor else [],
            "max_model_len": self.max_model_len,
            "kv_cache_tokens": chain.plan.kv_tokens if chain else 0,
            "kv_used_tokens": (scheduler.kv.main.total - scheduler.kv.main.free) * BLOCK_TOKENS,
            "kv_mirror": describe_mirror(chain, copies, scheduler),
            "cover": self._cover.description if self._cover else not_covered(),
            "degraded": chain.plan.degraded or None if chain else None,
            "requests_running": len(scheduler.running),
            "requests_waiting": len(scheduler.waiting),
            "preemptions": scheduler.preemptions,
            "prefix_cache_queries": scheduler.prefix_queries,
            "prefix_cache_hits": scheduler.prefix_hits,
            "draft": self._describe_draft(),
            "steps": stats.steps,
            "recoveries": self._status.counts["recovered"],
            "moves": self._status.counts["moved"],
            "events": list(self._status.events),
        }

    def _describe_draft(self) -> DraftDescription | None:
        if not self.settings.model.draft:
            return None
        speculator = self.scheduler.speculator  # None until there is a plan.
        return {
            "model": self.settings.model.draft,
            "is_ready": self._draft.is_ready if self._draft else not self.model.draft,
            "pid": self._draft.pid if self._draft else None,
            "drafted_tokens": speculator.drafted if speculator else 0,
            "accepted_tokens": speculator.accepted if speculator else 0,
            "cancelled_batches": self.scheduler.cancelled,
        }

    async def _request_for(self, asked: Submission) -> Request:
        constraint = asked.grammar and await self.constraint_for(asked.grammar)
        request = request_for(asked, constraint, self._kv_scope)
        if self.scheduler.kv.cached:  # Hashed all at once, it would hold up every stream.
            for start in range(0, length := len(request.tokens), _HASHED_AT_ONCE):
                request.block_hashes.within(request.tokens, min(length, start + _HASHED_AT_ONCE))
                await asyncio.sleep(0)
        return request

    async def _fail_with_the_cluster(self) -> None:
        self._end("failed", await self._executor.cluster.loss())

    async def _start_draft(self, chain: Chain) -> None:
        if self._draft:
            await self._draft.start(chain)

    def _report(self, detail: str) -> None:
        """Start-up calls this between its steps, from any thread. It raises to stop start-up."""
        if self._status.state != "starting":
            raise PipelineError(self.detail)
        self._status.detail = detail

    def _end(self, state: State, detail: str) -> None:
        if not self._status.has_ended:
            self._status.set(state, detail)
            self._tasks.cancel()
            self._engine_loop.detach(None)
            self._engine_loop.fail_all(detail)
        if self._draft:
            self._draft.close()
        if self._cover:
            self._cover.close()
        if self._supervisor:
            self._supervisor.close()
