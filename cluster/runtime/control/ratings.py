"""How fast each node is now: by timing the same kernels on all, and by the steps that they run.

Nodes are always timed together. A timing from a busy moment would otherwise be compared with one
from a quiet moment.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Collection, Iterable, Sequence
from statistics import median

from cluster.plan.nodes import Node, Speed, nodes_of_replica
from cluster.plan.running import balance
from cluster.plan.running.steps import Sample, StepWindow
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.executor.chain import Chain, Rank
from cluster.runtime.transport.calls import TimeKernels
from cluster.runtime.transport.peer import WorkerError

SAMPLES = 5  # One is taken every quarter of `rebalance_after`, so these span all of it.
_SAMPLE_LIFE = 20  # Times `rebalance_after`.
_DRIFT, _DRIFT_SAMPLES = 1.5, 3
# Until the next timing, which doubles each time. It is soonest while some node is idle.
_SOON_S, _LATER_S, _AT_MOST_S = 60, 900, 3600


class Ratings:
    def __init__(self, supervisor: Supervisor, replica: int) -> None:
        self._supervisor, self._replica, self._clock = supervisor, replica, supervisor.clock
        self._chain: Chain | None = None
        self._samples = deque[Sample](maxlen=SAMPLES)
        self._reference: Sample | None = None  # From about when the nodes were timed.
        self._timed = supervisor.registry.timed  # Those that have not been away since.
        self._timed_s, self._repeats = self._clock.monotonic(), 0

    @property
    def samples(self) -> list[Sample]:
        """The serving chain's recent ones."""
        if self._chain is not self._supervisor.serving:
            return []
        life_s = _SAMPLE_LIFE * self._supervisor.settings.cluster.rebalance_after
        return [one for one in self._samples if self._clock.monotonic() - one.end_s < life_s]

    async def nodes(self) -> list[Node]:
        """Those that this replica may use, as last timed."""
        supervisor, registry = self._supervisor, self._supervisor.registry
        share = nodes_of_replica(await registry.alive(), supervisor.settings, self._replica)
        ours = ({n.id for n in share} - set(registry.suspects)) | supervisor.serving.plan.node_ids
        return [node for node in await supervisor.usable_nodes() if node.id in ours]

    def rated(self, nodes: Sequence[Node]) -> list[Node]:
        plan = self._supervisor.serving.plan
        has_all = plan.node_ids <= {node.id for node in nodes}
        return balance.rated(plan, self.samples if has_all else [], nodes)

    def take_sample(self) -> None:
        supervisor, chain = self._supervisor, self._supervisor.serving
        if chain is not self._chain:
            if self._chain:
                self._timed -= self._chain.plan.node_ids - chain.plan.node_ids
            self.follow()
        terms = supervisor.model.description, supervisor.settings.model.dtype
        if sample := supervisor.engine_loop.window.sample(*terms, self._clock.monotonic()):
            supervisor.engine_loop.window = StepWindow()
            self._samples.append(sample)
            if not (self._reference and self._reference.is_like(sample)):
                self._reference = sample

    def follow(self) -> None:
        """Forget the steps of earlier chains."""
        self._chain, self._reference, self._repeats = self._supervisor.serving, None, 0
        self._samples.clear()

    async def refresh(self, nodes: Sequence[Node]) -> bool:
        """Time the nodes if one has come, if steps have changed pace, or if it is long since."""
        present = {node.id for node in nodes}
        self._timed &= present
        has_idle = bool(present - self._supervisor.serving.plan.node_ids)
        wait_s = min(_AT_MOST_S, (_SOON_S if has_idle else _LATER_S) * 2**self._repeats)
        has_changed = present != self._timed or self._has_drifted(has_idle)
        if len(nodes) < 2 or not (has_changed or self._clock.monotonic() >= self._timed_s + wait_s):
            return False
        self._repeats = 0 if has_changed else self._repeats + (wait_s < _AT_MOST_S)
        await self.time(nodes)
        return True

    async def time(self, nodes: Sequence[Node], is_second_look: bool = False) -> None:
        """Noise only ever slows a node, so a second look that follows soon keeps the better."""
        supervisor, chain = self._supervisor, self._supervisor.serving
        registry, after_s = supervisor.registry, supervisor.settings.cluster.rebalance_after
        keeps_better = is_second_look and self._clock.monotonic() - self._timed_s <= 2 * after_s
        idle = [node for node in nodes if node.id not in chain.plan.node_ids]
        await chain.unless_it_fails(_together(map(registry.survey_again, idle)))
        for node_id, speed in (await self.time_stages(chain.plan.node_ids)).items():
            registry.rate(node_id, speed)
        for node in nodes if keeps_better else ():
            if node.speed and node.id in self._timed:
                registry.rate(node.id, node.speed, unless_faster=True)
        self._timed, self._timed_s = {node.id for node in nodes}, self._clock.monotonic()
        self._reference = next(reversed(self.samples), None)

    async def time_stages(self, node_ids: Collection[str]) -> dict[str, Speed]:
        """The speeds of those of these nodes that serve. Steps wait for a second or two."""
        supervisor, speeds = self._supervisor, dict[str, Speed]()
        chain = supervisor.serving

        async def time_rank(rank: Rank) -> None:
            device = chain.plan.stages[rank.spec.stage].device
            with contextlib.suppress(WorkerError):  # It may have no memory to spare.
                speed = (await rank.client.call(TimeKernels(chain.epoch))).scaled(1 / device.share)
                both = speed, speeds.get(device.node.id, speed)
                speeds[device.node.id] = min(both, key=lambda one: one.bytes_per_s)

        ranks = [rank for rank in chain.ranks if rank.worker.node_id in node_ids]
        await chain.unless_it_fails(_together(map(time_rank, ranks)))
        supervisor.engine_loop.forget_steps()
        return speeds

    def _has_drifted(self, has_idle: bool) -> bool:
        """Against each other or, if there are any, against the idle nodes."""
        plan, recent = self._supervisor.serving.plan, self.samples[-_DRIFT_SAMPLES:]
        reference = self._reference
        if not reference or len(recent) < _DRIFT_SAMPLES or not all(map(reference.is_like, recent)):
            return False
        if recent[0].end_s <= reference.end_s:
            return False
        then, *now = (balance.node_paces(plan, sample) for sample in (reference, *recent))
        drifts = [median(one[node_id] for one in now) / then[node_id] for node_id in then]
        drifts += [1.0] * has_idle
        return max(drifts) > _DRIFT * min(drifts)


async def _together(work: Iterable[Awaitable[None]]) -> None:
    await asyncio.gather(*work)
