"""One try of a recovery, which is dropped if a machine goes silent or comes back."""

import asyncio
import contextlib
from collections.abc import Coroutine

from cluster.errors import PipelineError
from cluster.kv_messages import KVManifest
from cluster.plan.plan import Plan
from cluster.plan.running.move_memory import blocks_beside
from cluster.runtime.control.supervisor import Supervisor

_TICK_S, _TICKS_TO_ASK = 0.1, 10
_LOAD_BYTES_PER_S = 1e9


class Overtaken(Exception):
    def __init__(self, news: str, is_return: bool) -> None:
        super().__init__(news)
        self.is_return = is_return


class Attempt:
    def __init__(self, supervisor: Supervisor, heeds_returns: bool) -> None:
        self._supervisor, self._registry = supervisor, supervisor.registry
        self._heeds_returns = heeds_returns
        self._cut_off, self._away = self._registry.cut_off, supervisor.silence.away
        self._plan: Plan | None = None
        self._seen = set[str]()  # The nodes of which the plan knew.

    def follow(self, plan: Plan) -> None:
        self._plan, self._seen = plan, {node.id for node in self._registry.listed}

    async def run(self, work: Coroutine[None, None, KVManifest]) -> KVManifest:
        """So no step of `work` has to wait for Ray to give up on a node. Raises `Overtaken`."""
        task, ticks, news = asyncio.create_task(work), 0, None
        try:
            while not (task.done() or news):
                await asyncio.wait([task], timeout=_TICK_S)
                ticks += 1
                news = self._loss() or await self._return(ticks % _TICKS_TO_ASK == 0)
        finally:
            task.cancel()
        await asyncio.wait([task])
        if news and (task.cancelled() or isinstance(task.exception(), PipelineError)):
            raise news
        return task.result()

    def _loss(self) -> Overtaken | None:
        needed = self._plan.node_ids if self._plan else self._registry.offered
        for node in self._registry.listed:
            if node.id in needed and node.id in self._registry.cut_off - self._cut_off:
                return Overtaken(f"node {node.address} does not answer", is_return=False)
        return None

    async def _return(self, may_ask: bool) -> Overtaken | None:
        registry, chain, plan = self._registry, self._supervisor.next, self._plan
        if not (self._heeds_returns and plan) or (chain and chain.is_open):
            return None
        for process in self._away:
            is_back = not process.loss and process.node_id not in registry.cut_off
            if is_back and process.node_id not in plan.node_ids:
                return Overtaken(f"node {process.node.address} answers again", is_return=True)
        if plan.degraded and may_ask:  # Paged weights are slow to load, and slow ever after.
            with contextlib.suppress(PipelineError):
                for node in await registry.alive():
                    if node.slots and node.id not in self._seen:
                        return Overtaken(f"node {node.address} has joined", is_return=True)
        return None


def worth_waiting_s(supervisor: Supervisor, plan: Plan) -> float:
    """For a silent machine to return, if starting `plan` would cost the others KV or weights.

    It waits as long as that machine's layers take to load, so the pause is at worst doubled.
    """
    if not (old := supervisor.chain):
        return 0
    away = [place for place, worker in old.workers.items() if worker.is_away]
    holders = [place for place, worker in old.kv_holders.items() if not worker.loss]
    touched = supervisor.engine_loop.scheduler.kv.main.touched
    has_gpus = any(stage.device.is_gpu for stage in plan.stages)
    if not (plan.degraded or has_gpus) and blocks_beside(old.plan, plan, holders, (), touched) > 0:
        return 0
    weight_bytes = sum(old.plan.stages[stage].load.weight_bytes for stage, _ in away)
    return min(supervisor.settings.cluster.stage_timeout, weight_bytes / _LOAD_BYTES_PER_S)
