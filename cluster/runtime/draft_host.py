"""Run a draft model in a worker of its own, beside the first stage. Streams never depend on it."""

import asyncio
import contextlib
from dataclasses import replace

from cluster.engine.speculation.model import ModelDrafter
from cluster.engine.speculation.speculator import Speculator
from cluster.errors import PipelineError
from cluster.messages import Batch
from cluster.model.spec import StageSpec, activations_for
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.control.tasks import Tasks
from cluster.runtime.draft_info import DraftInfo
from cluster.runtime.executor.base import Channel
from cluster.runtime.executor.chain import Chain
from cluster.runtime.executor.worker_handle import WorkerHandle
from cluster.runtime.transport import calls
from cluster.runtime.transport.messages import SessionSpec
from cluster.runtime.transport.peer import LinkError, WorkerError

_EPOCH = 1  # The draft's worker has one session for its whole life.
_MIN_STALL_S = 0.5  # After a step this long, the scheduler stops waiting for draft tokens.
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 1, 300  # Before a lost draft is replaced.
_THREADS_BESIDE_A_GPU = 8


class DraftHost:
    def __init__(self, draft: DraftInfo, supervisor: Supervisor, tasks: Tasks) -> None:
        self._draft, self._supervisor, self._tasks = draft, supervisor, tasks
        self._engine_loop, self._clock = supervisor.engine_loop, supervisor.clock
        self._settings = supervisor.settings.cluster
        vocab_sizes = draft.description.vocab_size, supervisor.model.description.vocab_size
        caches = supervisor.settings.cache.prefix_cache_tokens != 0
        self._drafter = ModelDrafter(draft.context, *vocab_sizes, caches)
        self.speculator = Speculator(self._drafter)
        self._worker: WorkerHandle | None = None
        self._channel: Channel | None = None
        self._stepping: asyncio.Task[None] | None = None
        self._engine_loop.after_scheduling = self._begin_step

    @property
    def is_ready(self) -> bool:
        return self._drafter.is_answering

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker and not self._worker.loss else None

    async def start(self, chain: Chain) -> None:
        executor, host, draft = self._supervisor.executor, chain.first.worker, self._draft
        device = replace(host.device, memories=(host.device.node.host,))
        threads, timeout_s = device.threads, self._settings.stage_timeout
        if host.device.is_gpu:
            threads = max(1, min(device.node.cores, _THREADS_BESIDE_A_GPU))
        name, layers = f"the draft on node {device.node.address}", len(draft.description.layers)
        stage_spec = StageSpec(
            draft.source,
            [(0, layers)],
            threads=threads,
            quantize=draft.quantize,
            activations=activations_for(draft.source),
        )
        spec = SessionSpec(_EPOCH, name, stage_spec, (0,), 1, timeout_s, link=self._settings.link)
        self._worker = worker = WorkerHandle(executor, device, host.reservation, self._settings)
        client = worker.client
        self._channel = channel = executor.channel()
        await asyncio.wait([worker.prepared])
        try:
            await client.call(calls.OpenSession(spec))
            await client.call(calls.Load(_EPOCH))
            await client.call(calls.Allocate(_EPOCH, self._drafter.blocks))
            await channel.connect(client, spec)
        except WorkerError as error:
            worker.lose(str(error))
        if worker.loss:
            raise PipelineError(f"{name} did not start: {worker.loss}")
        self._drafter.is_answering = True

    async def replace_forever(self) -> None:
        """Start a new worker whenever this one is lost, or the first stage moves away."""
        status, backoff_s = self._supervisor.status, _FIRST_BACKOFF_S
        if not self._worker:  # Streams that resume did not wait for it.
            with contextlib.suppress(PipelineError):
                await self.start(self._supervisor.serving)
        while worker := self._worker:
            began = self._clock.monotonic()
            await self._until_lost(worker)
            if self._stepping:
                self._stepping.cancel()
            self.close()
            self._drafter.lose_kv()
            self._engine_loop.draft_changed()
            status.record("draft_lost", f"{worker.loss}; going on without draft tokens")
            if self._clock.monotonic() - began > _MAX_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            while status.state != "ready":
                await status.changed()
            try:
                await self.start(chain := self._supervisor.serving)
            except PipelineError:
                continue  # The new worker is lost, and the next round records why.
            status.record("draft_replaced", f"on node {chain.first.worker.device.node.address}")

    def close(self) -> None:
        if self._worker:
            self._worker.lose("the pipeline was closed")
        if self._channel:
            self._channel.close()

    async def _until_lost(self, worker: WorkerHandle) -> None:
        changed = asyncio.Event()
        worker.listeners.append(changed.set)
        while not worker.loss:
            await changed.wait()
            changed.clear()
            if worker.reservation is not self._supervisor.serving.first.worker.reservation:
                worker.lose("the first stage has moved")

    def _begin_step(self) -> None:
        worker, channel = self._worker, self._channel
        if worker and channel and not worker.loss and (chunks := self._drafter.next_step()):
            channel.send(Batch(0, chunks))  # One is in flight at a time, so it needs no id.
            began = self._clock.monotonic()
            self._stepping = self._tasks.spawn(self._end_step(worker, channel, began))

    async def _end_step(self, worker: WorkerHandle, channel: Channel, began: float) -> None:
        def on_stall() -> None:
            self._drafter.is_answering = False
            self._engine_loop.draft_changed()

        stall_s = max(_MIN_STALL_S, self.speculator.timings.trip_s)
        timer = asyncio.get_running_loop().call_later(stall_s, on_stall)
        try:
            async with asyncio.timeout(stall_s + self._settings.stage_timeout):
                [result] = await channel.results()
        except TimeoutError:
            return worker.lose("it did not answer in time")
        except WorkerError as error:
            if isinstance(error, LinkError):
                await worker.check()  # If its process has died, that is the better reason.
            return worker.lose(str(error))
        finally:
            timer.cancel()
        if result.error:
            return worker.lose(result.error)
        self._drafter.complete(result.samples, self._clock.monotonic() - began)
        self._drafter.is_answering = True
        return self._engine_loop.draft_changed()
