"""Run a draft model in a worker of its own, beside the first stage. Streams never depend on it."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import ray

from cluster.config import Settings
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.model import ModelDrafter
from cluster.engine.speculation.ngram import NgramDrafter
from cluster.engine.speculation.scheduler import SpeculativeScheduler
from cluster.errors import PipelineError
from cluster.messages import Batch
from cluster.runtime.control.status import Status, Tasks
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.draft_info import DraftInfo
from cluster.runtime.engine_loop import EngineLoop
from cluster.runtime.executor.chain import Chain, lays_wires
from cluster.runtime.executor.worker_pool import WorkerHandle
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.ray_env.connect import failure
from cluster.runtime.transport.engine_channel import EngineChannel
from cluster.runtime.transport.messages import SessionSpec

_EPOCH = 1  # A draft's worker has one duty, for life.
_LEAST_PATIENCE_S = 0.5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 300  # Before a lost draft is replaced.
_THREADS_BESIDE_A_GPU = 8


def scheduler_for(model: ModelInfo, settings: Settings) -> Scheduler:
    """It has no pool until a chain is attached."""
    most, target = settings.max_num_seqs, model.description
    if draft := model.draft:
        vocabularies = draft.description.vocab_size, target.vocab_size
        drafter = ModelDrafter(draft.context, *vocabularies, settings.prefix_cache_tokens != 0)
        return SpeculativeScheduler(drafter, 0, 1, 1, most)
    if settings.draft:
        return SpeculativeScheduler(NgramDrafter(), 0, 1, 1, most)
    return Scheduler(0, 1, 1, most, most * target.has_state)


class DraftHost:
    """Without a draft model, it has nothing to do."""

    def __init__(
        self,
        draft: DraftInfo | None,
        settings: Settings,
        engine_loop: EngineLoop,
        status: Status,
        tasks: Tasks,
    ) -> None:
        self._draft, self._settings, self._engine_loop = draft, settings, engine_loop
        self._status, self._tasks = status, tasks
        self._worker: WorkerHandle | None = None
        self._ends: EngineChannel | None = None
        self._stepping: asyncio.Task[None] | None = None
        if draft:
            engine_loop.on_fed = self._begin_step

    @property
    def _scheduler(self) -> SpeculativeScheduler:
        assert isinstance(self._engine_loop.scheduler, SpeculativeScheduler)
        return self._engine_loop.scheduler

    @property
    def _drafter(self) -> ModelDrafter:
        assert isinstance(self._scheduler.drafter, ModelDrafter)
        return self._scheduler.drafter

    async def start(self, chain: Chain) -> None:
        if not (draft := self._draft):
            return
        host = _host(chain)
        device = replace(host.device, node=replace(host.device.node, gpus=0))
        threads = device.threads
        if host.device.is_gpu:
            threads = max(1, min(device.node.cores, _THREADS_BESIDE_A_GPU))
        name, layers = f"the draft on node {device.node.address}", len(draft.description.layers)
        job = SessionSpec(
            _EPOCH, name, draft.source, draft.settings, {0: (0, layers)}, "cpu", threads, 0, 0, 1
        )
        self._worker = worker = WorkerHandle(device, host.seat, self._settings)
        self._ends = ends = EngineChannel(_EPOCH, worker.actor, worker.actor)
        await asyncio.wait([worker.prepared])
        try:
            await worker.actor.begin.remote(job, None)
            await worker.actor.call.remote(_EPOCH, "load")
            await worker.actor.call.remote(_EPOCH, "allocate", self._drafter.blocks)
            if lays_wires(self._settings.link):
                doors = await worker.actor.call.remote(_EPOCH, "open_doors", 1)
                await ends.lay_wires(doors.get(0), doors.get(1), self._settings.stage_timeout)
        except ray.exceptions.RayError as error:
            worker.lose(failure(error))
        if worker.loss:
            raise PipelineError(f"{name} did not start: {worker.loss}")
        self._drafter.is_answering = True

    async def keep(self, supervisor: Supervisor) -> None:
        """Replace it when it is lost, or when the first stage has gone elsewhere."""
        pause_s = _FIRST_PAUSE_S
        while worker := self._worker:
            began = time.monotonic()
            await _until_lost(worker, supervisor)
            if self._stepping:
                self._stepping.cancel()
            self.close()
            self._drafter.lose()
            self._engine_loop.draft_worked()
            self._status.record("draft_lost", f"{worker.loss}; going on without guesses")
            if time.monotonic() - began > _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            while self._status.state != "ready":
                await self._status.changed()
            try:
                await self.start(supervisor.serving)
            except PipelineError:
                continue  # Its worker is lost, and says why.
            self._status.record(
                "draft_replaced", f"on node {_host(supervisor.serving).device.node.address}"
            )

    def describe(self) -> dict[str, Any] | None:
        if not self._settings.draft:
            return None
        scheduler, worker = self._scheduler, self._worker
        return {
            "model": self._settings.draft,
            "is_ready": self._drafter.is_answering if self._draft else True,
            "pid": worker.facts.get("pid") if worker and not worker.loss else None,
            "drafted_tokens": scheduler.drafted,
            "accepted_tokens": scheduler.accepted,
            "cancelled_batches": scheduler.cancelled,
        }

    def close(self) -> None:
        if self._worker:
            self._worker.lose("the pipeline was closed")
        if self._ends:
            self._ends.close()

    def _begin_step(self) -> None:
        worker, ends = self._worker, self._ends
        if worker and ends and not worker.loss and (chunks := self._drafter.next_step()):
            ends.send(Batch(0, chunks))  # One is in flight at a time, so it needs no id.
            self._stepping = self._tasks.spawn(self._end_step(worker, ends, time.monotonic()))

    async def _end_step(self, worker: WorkerHandle, ends: EngineChannel, began: float) -> None:
        def stop_waiting() -> None:
            self._drafter.is_answering = False
            self._engine_loop.draft_worked()

        patience_s = max(_LEAST_PATIENCE_S, self._scheduler.timings.trip_s)
        timer = asyncio.get_running_loop().call_later(patience_s, stop_waiting)
        try:
            async with asyncio.timeout(patience_s + self._settings.stage_timeout):
                [result] = await ends.results()
        except (ray.exceptions.RayError, TimeoutError) as error:
            return worker.lose(failure(error))
        except (OSError, EOFError):
            await worker.answers()  # If its process has died, that is the better reason.
            return worker.lose("its link to the engine is cut")
        finally:
            timer.cancel()
        if result.error:
            return worker.lose(result.error)
        self._drafter.complete(result.samples, time.monotonic() - began)
        self._drafter.is_answering = True
        return self._engine_loop.draft_worked()


def _host(chain: Chain) -> WorkerHandle:
    return chain.staff[chain.plan.ranges[0].stage, 0]


async def _until_lost(worker: WorkerHandle, supervisor: Supervisor) -> None:
    news = asyncio.Event()
    worker.listeners.add(news.set)  # At every heartbeat, and at its loss.
    while not worker.loss:
        await news.wait()
        news.clear()
        if worker.seat is not _host(supervisor.serving).seat:
            worker.lose("the first stage has moved")
