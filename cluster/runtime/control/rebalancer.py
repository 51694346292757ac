"""Decide when layers should move: when asked, when a node is draining, or for a lasting gain."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cluster.config.split import NO_CUTS
from cluster.errors import CapacityError, ConfigError, PipelineError, StagecoachError, one_line
from cluster.plan import replan
from cluster.plan.balance import NodeSlowdowns, gain
from cluster.plan.degraded import layers_on_cpus
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.plan.planner import allowed, check_settings, nodes_of_replica, plan_pipeline
from cluster.plan.workload import StepWindow, better_layers
from cluster.runtime.control.migration import Proposal, both_fit, move
from cluster.runtime.control.supervisor import Supervisor

_WATCH_S, _RETRY_S = 2.0, 5.0
_MIN_GAIN, _KEPT_KV = 1.3, 0.9
_CONFIRMATIONS = 4  # A gain must be seen this many more times, spread over `rebalance_after`.


class Rebalancer:
    def __init__(self, supervisor: Supervisor, replica: int) -> None:
        self._supervisor, self._status, self._replica = supervisor, supervisor.status, replica
        self._registry, self._executor = supervisor.registry, supervisor.executor
        self._model = supervisor.model.description
        self._slowdowns = NodeSlowdowns(self._model, supervisor.settings)
        self._in_vain: tuple[list[Node], Plan] | None = None  # So as not to plan that again.
        self._suited: Plan | None = None  # Cut for the work at hand, while that work lasts.

    async def repartition(self, split: Mapping[str, Any]) -> None:
        """`split` has settings such as `layers`. They also bind later automatic moves."""
        supervisor, settings = self._supervisor, None

        async def propose() -> Proposal | None:
            nonlocal settings
            current = supervisor.serving.plan
            settings = replan.with_split(supervisor.settings, current, split)
            check_settings(self._model, settings)
            nodes = allowed(await self._registry.usable(supervisor.pool.node_ids), settings)
            nodes, stay = self._slowdowns.slowed(nodes), "nodes" not in split
            plan = await self._executor.run_blocking(
                replan.resplit, self._model, current, nodes, settings, stay
            )
            return None if plan.is_like(current) else Proposal(plan, "repartition")

        await move(supervisor, propose)
        supervisor.settings = settings or supervisor.settings

    async def drain(self, selector: str, undo: bool = False) -> None:
        drained = self._registry.drained
        nodes = {node.id: node.address for node in await self._registry.find(selector)}
        to_forget = nodes.keys() if undo else nodes.keys() - drained.keys()
        try:
            if not undo:
                drained |= nodes
                # Unlike a node that is being taken away, this one can stay if it is needed.
                await move(self._supervisor, lambda: self._avoid_unavailable_nodes(False))
                to_forget = set()
        finally:
            for node_id in to_forget:
                drained.pop(node_id, None)

    async def watch_nodes(self) -> None:
        """Leave any node that the cluster is draining, and end a degraded split when it can.

        Also replace lost spares and mirrors, and list idle nodes.
        """
        while True:
            await asyncio.sleep(_WATCH_S)
            self._supervisor.replace_spares_and_mirrors()
            await self._registry.find_idle()
            try:
                await self._leave_draining_nodes()
                if self._status.state == "ready" and self._supervisor.serving.plan.degraded:
                    await move(self._supervisor, self._less_degraded_plan)
            except StagecoachError as error:
                self._status.record("move_failed", one_line(error))
                await asyncio.sleep(_RETRY_S)

    async def _leave_draining_nodes(self) -> None:
        cluster = self._executor.cluster
        draining = await cluster.draining()
        if self._status.state == "ready" and (
            ours := self._supervisor.serving.plan.node_ids & draining
        ):
            try:
                await move(self._supervisor, self._avoid_unavailable_nodes)
            except CapacityError as error:
                await cluster.refuse_drain(ours, one_line(error))
                raise

    async def rebalance_forever(self) -> None:
        supervisor, engine_loop, times_seen = self._supervisor, self._supervisor.engine_loop, 0
        wanted = deque[tuple[int, ...] | None](maxlen=_CONFIRMATIONS + 1)
        clock, began = supervisor.clock, supervisor.clock.monotonic()
        while True:
            chain = supervisor.serving
            await asyncio.sleep(supervisor.settings.cluster.rebalance_after / _CONFIRMATIONS)
            window, engine_loop.window = engine_loop.window, StepWindow()
            window_s, began = clock.monotonic() - began, clock.monotonic()
            if (
                chain is not supervisor.serving
                or self._status.state != "ready"
                or chain.plan.degraded
            ):
                times_seen = 0
                wanted.clear()
                continue
            self._suited = self._suited if window.is_saturated(window_s) else None
            self._slowdowns.observe(chain.plan, window.decodes, began)
            with contextlib.suppress(StagecoachError):  # A move records its own failure.
                times_seen = times_seen + 1 if await self._better_plan() else 0
                wanted.append(await self._layers_for(chain.plan, window, window_s))
                if times_seen > _CONFIRMATIONS:
                    times_seen = 0
                    await move(supervisor, self._better_plan)
                elif (layers := wanted[-1]) and wanted.count(layers) > _CONFIRMATIONS:
                    wanted.clear()
                    await move(supervisor, partial(self._recut, chain.plan, layers))

    async def _layers_for(
        self, plan: Plan, window: StepWindow, window_s: float
    ) -> tuple[int, ...] | None:
        """Not on GPUs, where all the KV would have to leave the device for so small a gain."""
        settings = self._supervisor.settings
        on_gpus = any(stage.device.is_gpu for stage in plan.stages)
        if on_gpus or settings.split.has_cuts or settings.cluster.optimize == "latency":
            return None
        terms = self._model, settings.model.dtype, plan, window, window_s
        return await self._executor.run_blocking(better_layers, *terms)

    async def _recut(self, current: Plan, layers: tuple[int, ...]) -> Proposal | None:
        """Only if it loads in the background, and costs little KV."""
        supervisor, devices = self._supervisor, [stage.device for stage in current.stages]
        if supervisor.serving.plan is not current:
            return None
        homes, ranks = zip(*((device.node.id, device.ranks) for device in devices), strict=True)
        settings = supervisor.settings.updated(
            **NO_CUTS | {"layers": layers, "nodes": homes, "tp": ranks}
        )
        nodes = await supervisor.usable_nodes()
        plan = await self._executor.run_blocking(plan_pipeline, self._model, nodes, settings)
        shard_map = await supervisor.shard_map(nodes)
        if plan.kv_blocks < _KEPT_KV * current.kv_blocks or (
            shard_map and not shard_map.can_load(plan)
        ):
            return None
        if not both_fit(supervisor, supervisor.serving, plan):
            return None
        self._suited = plan
        return Proposal(plan, "another cut suits the work at hand")

    async def _avoid_unavailable_nodes(self, may_degrade: bool = True) -> Proposal | None:
        current = self._supervisor.serving.plan
        if not (reason := ", ".join(await self._registry.unavailable_in(current))):
            return None
        try:
            plans = await self._supervisor.fallback_plans(current, may_degrade)
        except CapacityError as error:
            raise CapacityError(f"{reason}, but its layers have nowhere to go: {error}") from error
        return Proposal(plans[0], reason)

    async def _less_degraded_plan(self) -> Proposal | None:
        current = self._supervisor.serving.plan
        with contextlib.suppress(PipelineError):  # The cluster is asked again soon.
            nodes = await self._nodes()
            if not current.degraded or (nodes, current) == self._in_vain:
                return None
            plan = await self._as_asked(nodes)
            pages = any(stage.paged_bytes for stage in current.stages)
            if plan and (pages or layers_on_cpus(plan) < layers_on_cpus(current)):
                return Proposal(self._supervisor.labelled(plan), "there is room again")
            self._in_vain = None if self._supervisor.model.has_local_shards else (nodes, current)
        return None

    async def _better_plan(self) -> Proposal | None:
        if self._supervisor.serving.plan.degraded or len(await self._registry.alive()) == 1:
            return None
        plan = await self._as_asked(nodes := await self._nodes())
        reason = plan and self._why_better(plan, nodes)
        return Proposal(plan, reason) if plan and reason else None

    async def _nodes(self) -> list[Node]:
        """This replica's, at the speeds that they have shown."""
        supervisor, everything = self._supervisor, await self._registry.alive()
        ours = {n.id for n in nodes_of_replica(everything, supervisor.settings, self._replica)}
        ours = (ours - set(self._registry.suspects)) | supervisor.serving.plan.node_ids
        usable = await supervisor.usable_nodes(timed=True)
        return self._slowdowns.slowed([node for node in usable if node.id in ours])

    async def _as_asked(self, nodes: Sequence[Node]) -> Plan | None:
        settings = self._supervisor.settings
        try:
            plan = await self._executor.run_blocking(replan.as_asked, self._model, nodes, settings)
        except (CapacityError, ConfigError):
            return None
        shard_map = await self._supervisor.shard_map(nodes)
        return None if shard_map and not shard_map.can_load(plan) else plan

    def _why_better(self, plan: Plan, nodes: Sequence[Node]) -> str | None:
        current, settings = self._supervisor.serving.plan, self._supervisor.settings
        if replan.falls_short(current, settings) and not replan.falls_short(plan, settings):
            return "the split that was asked for fits again"
        if plan.is_like(current) or not current.node_ids <= {node.id for node in nodes}:
            return None
        if self._suited and self._suited.is_like(current) and plan.node_ids == current.node_ids:
            return None  # What was measured beats a prediction for other work.
        ratio = gain(self._model, settings, current, plan, nodes)
        return f"steps should be {ratio:.1f} times as fast" if ratio >= _MIN_GAIN else None
