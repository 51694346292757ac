"""One plan on some workers: load it, link it, prove that a token passes, and notice a fault."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.errors import CapacityError, PipelineError
from cluster.kv_messages import KVManifest
from cluster.messages import BLOCK_TOKENS, Batch, BatchResult, Chunk, Sampling
from cluster.plan.devices import WORKER_BYTES
from cluster.plan.plan import Place, Plan
from cluster.runtime.executor import chain_config
from cluster.runtime.executor.base import Executor, StageError
from cluster.runtime.executor.chain_config import NodePair
from cluster.runtime.executor.worker_handle import WorkerHandle
from cluster.runtime.transport import calls, tls
from cluster.runtime.transport.messages import FormedLink, Hop, KVSource, SessionSpec
from cluster.runtime.transport.peer import Call, Peer, WorkerError

_T = TypeVar("_T")
_WORTH_KEEPING = 0.9  # A pool this close to the best size stays, so that no KV is copied for it.


class Rank(NamedTuple):
    spec: SessionSpec
    worker: WorkerHandle

    @property
    def place(self) -> Place:
        return self.spec.stage, self.spec.rank

    @property
    def client(self) -> Peer:
        return self.worker.client


class Chain:
    """A chain is never repaired. After its `fault`, one with a higher epoch takes its place."""

    def __init__(
        self,
        executor: Executor,
        epoch: int,
        source: ModelSource,
        plan: Plan,
        settings: PipelineSettings,
        workers: Mapping[Place, WorkerHandle],
        without_nccl: Collection[NodePair] = (),
    ) -> None:
        self.epoch, self.plan, self.workers, self._settings = epoch, plan, workers, settings
        self.fault: asyncio.Future[PipelineError] = asyncio.get_running_loop().create_future()
        self.token_budget = chain_config.token_budget(plan, settings.scheduler)
        # Gloo and NCCL cannot be encrypted, so under TLS they stay within a machine unless named.
        self._are_groups_local = settings.cluster.link != "collective" and bool(tls.of_ray())
        if self._are_groups_local:
            without_nccl = {*without_nccl, *itertools.permutations(plan.node_ids, 2)}
        self._kinds = chain_config.links_of(plan, settings.cluster.link, without_nccl)
        self.links = list[str](self._kinds)  # As they were formed.
        self.fallbacks: dict[NodePair, str] = {}  # Where NCCL failed its trial, and what was done.
        self.ranks = [
            Rank(chain_config.session_spec(epoch, source, plan, settings, place), workers[place])
            for place in plan.places
        ]
        self.first, self._last = (self.ranks_of(plan.ranges[i].stage)[0] for i in (0, -1))
        self._channel = executor.channel()
        # The workers that still have its KV. Those that have offloaded it have only `offloaded`.
        self.kv_holders, self.on_host = dict(workers), set[WorkerHandle]()
        self.offloaded: list[set[bytes]] = []  # Hashes, by pool.
        self.is_open = False
        self._diagnosis: asyncio.Task[None] | None = None
        for worker in workers.values():
            worker.listeners.append(self._on_heartbeat)
        self._on_heartbeat()

    @property
    def cached_blocks(self) -> int:
        return chain_config.cached_blocks(self.plan, self._settings.cache)

    def ranks_of(self, stage: int) -> list[Rank]:
        return [rank for rank in self.ranks if rank.spec.stage == stage]

    async def open_sessions(self, old: "Chain | None" = None, beside: bool = False) -> None:
        """The chain `old` keeps its KV. If this one is to load `beside` it, it goes on serving."""
        keep = old.epoch if old else None
        await self.unless_it_fails(asyncio.wait([worker.prepared for _, worker in self.ranks]))
        for spec, worker in self.ranks:
            worker.layers = self.plan.layer_set(spec.stage) | (worker.layers if beside else set())
            worker.rank = spec.rank
        await self._each(lambda rank: rank.client.call(calls.OpenSession(rank.spec, keep, beside)))

    async def load(self) -> None:
        """The slow part of starting."""
        if len(self.ranks) > len(self.plan.stages) or {"gloo", "nccl"} & set(self.links):
            await self._meet()
        await self._call(calls.Load(self.epoch))
        await self._connect()

    async def size_pool(self, old: "Chain | None" = None) -> None:
        """No other chain may have a batch in flight on these workers, from here on.

        The plan estimated a step's memory on each GPU. Measure it, and size the pool to fit. A GPU
        that still has the pool of `old` is known to have room for that. The other ranks of its
        stage take that size too, since they cannot run a trial step without it.
        """
        await self._call(calls.WarmUp(self.epoch))
        plan, old_blocks = self.plan, old.plan.kv_blocks if old else 0
        occupied = {rank.spec.stage for rank in self.gpus_with_pools_of(old)} if old else set()

        async def blocks_that_fit(rank: Rank) -> int:
            stage = plan.stages[rank.spec.stage]
            if rank.spec.stage_spec.device == "cpu":
                return stage.kv_capacity_tokens // BLOCK_TOKENS
            if rank.spec.stage in occupied:
                return old_blocks
            _, fixed_bytes, (main, window) = stage.holdings[0]
            # The planner counts at least a byte a token.
            kv_bytes = plan.pools.nbytes(stage.kv_capacity_tokens, max(1, main), window)
            budget = fixed_bytes - WORKER_BYTES + kv_bytes
            return await rank.client.call(
                calls.ProfileBlocks(self.epoch, budget, self.token_budget)
            )

        limits = await self._each(blocks_that_fit)
        for rank, blocks in zip(self.ranks, limits, strict=True):
            if blocks < plan.least_blocks:
                raise CapacityError(
                    f"after a trial step, {rank.spec.name} has room for only "
                    f"{blocks * BLOCK_TOKENS} tokens of KV: "
                    "lower --max-num-batched-tokens or --max-model-len"
                )
        blocks = min(plan.most_blocks, *limits)
        keeps_size = _WORTH_KEEPING * blocks <= old_blocks <= blocks
        self.plan = replace(plan, kv_blocks=old_blocks if keeps_size else blocks)

    async def open(self, old: "Chain | None" = None) -> None:
        """Make the pools, and prove that a token passes. It uses ids that no request is given."""
        blocks, window_blocks, slots = self.plan.pools.sizes(self.plan.kv_blocks)
        await self._call(calls.Allocate(self.epoch, blocks, old.epoch if old else None))
        window = [window_blocks] if window_blocks else None
        self.send(Batch(0, [Chunk([0], 0, [blocks], Sampling(), slots, window_blocks=window)]))
        [result] = await self.unless_it_fails(self.results())
        if result.error:
            raise PipelineError(f"during warm-up, {result.error}")
        self.is_open = True

    def holds(self, place: Place) -> tuple[list[tuple[int, int]], int, tuple[str, bool, int]]:
        """What a rank's KV consists of, and where it is."""
        return self.plan.layers_of(place[0]), place[1], self.plan.stages[place[0]].device.location

    def gpus_with_pools_of(self, old: "Chain") -> list[Rank]:
        holders = set(old.kv_holders.values()) - old.on_host
        return [
            rank
            for rank in self.ranks
            if rank.spec.stage_spec.device != "cpu" and rank.worker in holders
        ]

    async def offload_kv(self, old: "Chain", ranks: list[Rank], manifest: KVManifest) -> None:
        """A GPU has no room for two pools. `old` cannot serve again after this."""
        old.offloaded = [set(kept.hashes) for kept in manifest]
        await self._call(calls.OffloadKV(old.epoch, manifest), ranks)
        old.on_host.update(rank.worker for rank in ranks)

    async def import_kv(self, manifest: KVManifest, sources: list[list[KVSource]]) -> None:
        if any(kept.old for kept in manifest):
            await self._call(calls.ImportKV(self.epoch, manifest, sources))

    def send(self, batch: Batch) -> None:
        self._channel.send(batch)

    def cancel(self, batch_ids: list[int]) -> None:
        self._channel.cancel(batch_ids)

    async def results(self) -> list[BatchResult]:
        """The next finished batches, or an empty list once the chain has failed."""
        try:
            return await self._channel.results()
        except WorkerError as error:
            self._diagnose(self._last, str(error))
        await asyncio.wait([self.fault])
        return []

    def halt(self, why: PipelineError) -> None:
        """Workers drop its batches and links, and keep its weights for the next chain."""
        if self.fault.done():
            return
        self.fault.set_result(why)
        self._channel.close()
        for worker in self.workers.values():
            worker.listeners.remove(self._on_heartbeat)
            if not worker.is_gone:
                worker.client.tell(calls.Halt(self.epoch))

    async def check_workers(self) -> None:
        """By the time that this returns, any dead or frozen worker has halted the chain."""
        await asyncio.gather(*(worker.check() for worker in self.workers.values()))

    def losses(self) -> list[StageError]:
        return [self._error(rank, rank.worker.loss) for rank in self.ranks if rank.worker.loss]

    async def unless_it_fails(self, work: Awaitable[_T]) -> _T:
        """Await `work`. If the chain fails first, cancel `work` and raise the fault."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.fault], return_when=asyncio.FIRST_COMPLETED)
            if self.fault.done():
                raise self.fault.result()
            return task.result()
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Otherwise asyncio logs it as never retrieved.

    async def _meet(self) -> None:
        groups: dict[str, list[Rank]] = {}
        for rank in self.ranks:
            node_id = rank.worker.node_id if self._are_groups_local else ""
            groups.setdefault(node_id, []).append(rank)
        to_host = calls.Meet(self.epoch, ("127.0.0.1", 0) if self._are_groups_local else None)
        for ranks in groups.values():
            [store] = await self._call(to_host, ranks[:1])
            await self._call(calls.Meet(self.epoch, store), ranks)

    async def _connect(self) -> None:
        leaders = [rank for rank in self.ranks if not rank.spec.rank]  # Only they have links.
        formed = await self._each(self._connect_rank, leaders)
        for position, kind, nccl_failure in itertools.chain(*formed):
            self.links[position - 1] = kind
            if nccl_failure:
                a, b = (part.stage for part in self.plan.ranges[position - 1 : position + 1])
                self.fallbacks[chain_config.node_pair(self.plan, a, b)] = (
                    f"{self.plan.stage_name(a)} sends to {self.plan.stage_name(b)} by {kind}, "
                    f"since NCCL failed its trial: {nccl_failure}"
                )

    async def _connect_rank(self, rank: Rank) -> list[FormedLink]:
        is_auto = self._settings.cluster.link == "auto"
        hops = [
            Hop(at, kind, self.workers[self.plan.ranges[at].stage, 0].client, is_auto)
            for at, kind in enumerate(self._kinds, start=1)
            if rank.spec.ranges.keys() & {at - 1, at}
        ]
        followers = [other.client for other in self.ranks_of(rank.spec.stage)[1:]]
        formed, _ = await asyncio.gather(
            rank.client.call(calls.Connect(self.epoch, hops, followers)),
            self._channel.connect(rank.client, rank.spec),
        )
        return formed

    def _on_heartbeat(self) -> None:
        for rank in self.ranks:
            if rank.worker.loss:
                self.halt(self._error(rank, rank.worker.loss))
            elif problem := rank.worker.heartbeat.problems.get(self.epoch):
                self._diagnose(rank, problem)

    def _diagnose(self, rank: Rank, problem: str) -> None:
        """Halt, but check every worker first: the cause may be a death that `rank` only noticed."""

        async def check_then_halt(why: StageError) -> None:
            await self.check_workers()
            self.halt(why)

        if not (self._diagnosis or self.fault.done()):
            self._diagnosis = asyncio.create_task(check_then_halt(self._error(rank, problem)))

    def _error(self, rank: Rank, problem: str) -> StageError:
        verdict = "did not start"
        if self.is_open:
            verdict = "is lost" if rank.worker.loss else "failed"
        return StageError(f"{rank.spec.name} {verdict}: {problem}", rank.worker.node_id)

    async def _call(self, call: Call[_T], ranks: Sequence[Rank] = ()) -> list[_T]:
        return await self._each(lambda rank: rank.client.call(call), ranks)

    async def _each(
        self, call: Callable[[Rank], Awaitable[_T]], ranks: Sequence[Rank] = ()
    ) -> list[_T]:
        """Call these ranks, or all, at once. Heartbeats, and no timeout, end a call that hangs."""

        async def answer(rank: Rank) -> Any:
            try:
                return await call(rank)
            except WorkerError as error:
                self._diagnose(rank, str(error))
                return await asyncio.wait([self.fault])

        async def answers() -> list[_T]:
            return await asyncio.gather(*map(answer, ranks or self.ranks))

        return await self.unless_it_fails(answers())
