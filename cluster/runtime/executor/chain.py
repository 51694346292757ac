"""One plan on some workers: load it, link it, prove that a token passes, and notice a fault."""

import asyncio
import itertools
import os
from collections import ChainMap
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import ray

from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.engine.scheduler import KVManifest
from cluster.errors import CapacityError, PipelineError
from cluster.messages import BLOCK_TOKENS, Batch, BatchResult, Chunk, Sampling, blocks_for
from cluster.plan.devices import GPU_STEP_BYTES, Device
from cluster.plan.plan import Place, Plan
from cluster.runtime.executor.worker_pool import StageError, WorkerHandle
from cluster.runtime.ray_env.connect import failure
from cluster.runtime.transport.engine_channel import EngineChannel
from cluster.runtime.transport.messages import Hop, LinkKind, SessionSpec
from cluster.runtime.transport.tcp import Address

_T = TypeVar("_T")
_CACHED_REQUESTS = 2  # Of full length.
_TOKENS_A_THREAD, _MOST_TOKENS, _GPU_TOKENS = 48, 512, 2048


class Member(NamedTuple):
    job: SessionSpec
    worker: WorkerHandle


def link_between(sender: Device, receiver: Device, setting: str) -> LinkKind:
    # NCCL refuses two ranks on one GPU.
    own_gpus = all(device.is_gpu and device.share == 1 for device in (sender, receiver))
    if setting == "ray" or (setting == "auto" and not own_gpus):
        return "socket" if lays_wires(setting) else "ray"
    return "nccl" if own_gpus else "gloo"


def lays_wires(setting: str) -> bool:
    """Where Ray encrypts its calls, prompts stay in them."""
    return setting != "ray" and os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true")


class Chain:
    """A chain is never mended. After its `fault`, the next epoch's takes its place."""

    def __init__(
        self,
        epoch: int,
        source: ModelSource,
        plan: Plan,
        settings: Settings,
        staff: Mapping[Place, WorkerHandle],
    ) -> None:
        self.epoch, self.plan, self.staff, self._settings = epoch, plan, staff, settings
        self.fault: asyncio.Future[PipelineError] = asyncio.get_running_loop().create_future()
        devices = [stage.device for stage in plan.stages]
        # Small steps fill the pipe sooner, and large ones use a fast device better.
        self.token_budget = settings.max_num_batched_tokens or min(
            _GPU_TOKENS if d.is_gpu else min(_MOST_TOKENS, _TOKENS_A_THREAD * d.threads * d.ranks)
            for d in devices
        )
        self.links: list[LinkKind] = [
            "direct" if a == b else link_between(devices[a], devices[b], settings.link)
            for a, b in itertools.pairwise(part.stage for part in plan.ranges)
        ]
        self.members = [Member(self._job(source, *place), staff[place]) for place in plan.places]
        self._first, self._last = (self.ranks_of(plan.ranges[i].stage)[0] for i in (0, -1))
        self._ends = EngineChannel(epoch, self._first.worker.actor, self._last.worker.actor)
        self._is_open = False
        self._inquiry: asyncio.Task[None] | None = None
        for worker in staff.values():
            worker.listeners.add(self._check)
        self._check()

    @property
    def cached_blocks(self) -> int:
        """A GPU's pool is taken in any case. On a CPU, a cache is memory that could stay free."""
        if (tokens := self._settings.prefix_cache_tokens) is not None:
            return blocks_for(tokens)
        on_gpus = all(stage.device.is_gpu for stage in self.plan.stages)
        return self.plan.kv_blocks if on_gpus else _CACHED_REQUESTS * self.plan.least_blocks

    def ranks_of(self, stage: int) -> list[Member]:
        return [member for member in self.members if member.job.stage == stage]

    async def load(self, beside: "Chain | None" = None) -> None:
        """The slow part. The chain `beside` goes on serving meanwhile."""
        members, serving = self.members, beside.epoch if beside else None
        await self.unless_it_fails(asyncio.wait([worker.prepared for _, worker in members]))
        for job, worker in members:
            worker.layers = self.plan.layer_set(job.stage) | (worker.layers if beside else set())
            worker.rank = job.rank
        await self._all([(m, m.worker.actor.begin.remote(m.job, serving)) for m in members])
        if len(members) > len(self.plan.stages) or {"gloo", "nccl"} & set(self.links):
            await self._each("meet", *await self._all([self._call(self._first, "meet")]))
        await self._each("load")
        await self._connect()

    async def open(self) -> None:
        """No other chain may have a batch on these workers."""
        await self._each("warm_up")
        await self._size_pool()
        await self._each("allocate", self.plan.kv_blocks)
        self.send(Batch(0, [Chunk([0], 0, [0], Sampling(), slot=0)]))
        [result] = await self.unless_it_fails(self.results())
        if result.error:
            raise PipelineError(f"during warm-up, {result.error}")
        self._is_open = True

    async def make_way(self, cargo: KVManifest) -> None:
        """Leave any GPUs to the next chain, after which this one cannot serve again."""
        await self._each("make_way", cargo)

    async def take_over(self, old: "Chain", cargo: KVManifest) -> None:
        holders = [
            [member.worker.actor for member in old.ranks_of(part.stage)]
            for part in old.plan.ranges
            for _ in range(part.start, part.end)
        ]
        terms = self.epoch, cargo, old.epoch, holders
        await self._all([(m, m.worker.actor.take.remote(*terms)) for m in self.members])

    def send(self, batch: Batch) -> None:
        self._ends.send(batch)

    def cancel(self, batch_ids: list[int]) -> None:
        """Stages that have not begun these batches pass them on untouched."""
        for job, worker in self.members:
            if not job.rank:
                worker.actor.cancel.remote(self.epoch, batch_ids)

    async def results(self) -> list[BatchResult]:
        """The next finished batches, or none once the chain has failed."""
        try:
            if results := await self._ends.results():
                return results
        except ray.exceptions.RayError as error:
            self._complain(self._last, failure(error))
        except (OSError, EOFError):
            self._complain(self._last, "its link to the engine is cut")
        await asyncio.wait([self.fault])
        return []

    def halt(self, why: PipelineError) -> None:
        """Workers drop its batches and links, and keep its weights for the next chain."""
        if self.fault.done():
            return
        self.fault.set_result(why)
        self._ends.close()
        for worker in self.staff.values():
            worker.listeners.discard(self._check)
            if not worker.loss and ray.is_initialized():
                worker.actor.halt.remote(self.epoch)

    async def roll_call(self) -> None:
        """By its end, a worker that is dead or frozen has halted the chain."""
        await asyncio.gather(*(worker.answers() for worker in self.staff.values()))

    def losses(self) -> list[StageError]:
        return [self._blame(m, m.worker.loss) for m in self.members if m.worker.loss]

    async def unless_it_fails(self, work: Awaitable[_T]) -> _T:
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.fault], return_when=asyncio.FIRST_COMPLETED)
            if self.fault.done():
                raise self.fault.result()
            return task.result()
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Or asyncio logs that nobody looked.

    def _job(self, source: ModelSource, stage: int, rank: int) -> SessionSpec:
        plan, device = self.plan, self.plan.stages[stage].device
        ranges = {i: (p.start, p.end) for i, p in enumerate(plan.ranges) if p.stage == stage}
        return SessionSpec(
            self.epoch, f"rank {rank} of " * (device.ranks > 1) + plan.stage_name(stage),
            source, self._settings, ranges,
            "cuda:0" if device.is_gpu else "cpu",  # Ray shows each actor only its own GPU.
            device.threads, stage, rank, device.ranks,
        )  # fmt: skip

    async def _connect(self) -> None:
        end, doors = len(self.plan.ranges), dict[int, Address]()
        if lays_wires(self._settings.link):
            doors = dict(ChainMap(*await self._each("open_doors", end)))
        timeout_s = self._settings.stage_timeout
        await self.unless_it_fails(self._ends.lay_wires(doors.get(0), doors.get(end), timeout_s))
        calls = [self._call(m, "connect", *self._neighbours(m.job, doors)) for m in self.members]
        for position in itertools.chain(*await self._all(calls)):
            if self.links[position - 1] == "socket":
                self.links[position - 1] = "ray"

    def _neighbours(
        self, job: SessionSpec, doors: dict[int, Address]
    ) -> tuple[list[Hop], list[Any]]:
        if job.rank:
            return [], []
        hops = [
            Hop(at, kind, self.staff[self.plan.ranges[at].stage, 0].actor, doors.get(at))
            for at, kind in enumerate(self.links, start=1)
            if job.ranges.keys() & {at - 1, at}
        ]
        return hops, [other.worker.actor for other in self.ranks_of(job.stage)[1:]]

    async def _size_pool(self) -> None:
        """The plan guessed what a step takes of a GPU's memory. A trial step measures it."""
        plan, trials, limits = self.plan, [], [self.plan.most_blocks]
        for member in self.members:
            stage = plan.stages[member.job.stage]
            if member.job.device == "cpu":
                limits.append(stage.kv_capacity_tokens // BLOCK_TOKENS)
                continue
            kv_bytes = stage.kv_capacity_tokens * stage.load.kv_bytes_per_token
            budget = stage.load.weight_bytes + kv_bytes + GPU_STEP_BYTES
            trials.append(self._call(member, "blocks_that_fit", budget, self.token_budget))
        for (member, _), blocks in zip(trials, await self._all(trials), strict=True):
            if blocks < plan.least_blocks:
                raise CapacityError(
                    f"after a trial step, {member.job.name} has room for only "
                    f"{blocks * BLOCK_TOKENS} tokens of KV: "
                    "lower --max-num-batched-tokens or --max-model-len"
                )
            limits.append(blocks)
        self.plan = replace(plan, kv_blocks=min(limits))

    def _check(self) -> None:
        for member in self.members:
            if member.worker.loss:
                self.halt(self._blame(member, member.worker.loss))
            elif problem := member.worker.heartbeat.problems.get(self.epoch):
                self._complain(member, problem)

    def _complain(self, member: Member, problem: str) -> None:
        """A neighbour may be the first to notice a death, which is the better thing to report."""

        async def after_a_roll_call(why: StageError) -> None:
            await self.roll_call()
            self.halt(why)

        if not (self._inquiry or self.fault.done()):
            self._inquiry = asyncio.create_task(after_a_roll_call(self._blame(member, problem)))

    def _blame(self, member: Member, problem: str) -> StageError:
        verdict = "is lost" if self._is_open else "did not start"
        if self._is_open and not member.worker.loss:
            verdict = "failed"
        return StageError(f"{member.job.name} {verdict}: {problem}", member.worker.node_id)

    def _call(self, member: Member, method: str, *args: Any) -> tuple[Member, Any]:
        return member, member.worker.actor.call.remote(self.epoch, method, *args)

    async def _each(self, method: str, *args: Any) -> list[Any]:
        return await self._all([self._call(member, method, *args) for member in self.members])

    async def _all(self, calls: list[tuple[Member, Any]]) -> list[Any]:
        """Wait on some calls for as long as every worker has a pulse."""

        async def answer(member: Member, call: Any) -> Any:
            try:
                return await call
            except ray.exceptions.RayError as error:
                self._complain(member, failure(error))
                return await asyncio.wait([self.fault])

        async def answers() -> list[Any]:
            return await asyncio.gather(*itertools.starmap(answer, calls))

        return await self.unless_it_fails(answers())
