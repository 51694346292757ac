"""Keep every byte of the model on two machines, and know which losses would be survived."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Literal

from cluster.engine_status import CoverDescription, LossDescription
from cluster.errors import CapacityError, ConfigError, PipelineError
from cluster.plan.choosing.shortfall import size
from cluster.plan.nodes import MEMBER_LABEL, Node
from cluster.plan.plan import Plan
from cluster.plan.running.degraded import best_effort
from cluster.runtime.control.cover_plan import CoverPlan, Disks, Exposure, plan_cover
from cluster.runtime.control.supervisor import Supervisor
from cluster.runtime.engine_loop import Spawn
from cluster.runtime.nodes.registry import DEAD, SILENT
from cluster.runtime.transport.peer import Peer, WorkerError
from cluster.runtime.transport.stock import Keep, Piece, Stock

_TICK_S = 1
_SETTLE_S = 5  # A new keeper takes a core for a moment, so streams that have paused go first.
_RESTART_S = 10
_REPLAN_S = 600  # Free memory changes even while the nodes do not.
_KEEPER_TIMEOUTS = 4  # Of `stage_timeout`. Its work yields to everything else on its node.


class _Keeper:
    """One node's keeper, as the engine knows it."""

    def __init__(self, node: Node, supervisor: Supervisor, spawn: Spawn) -> None:
        self.node, self._supervisor = node, supervisor
        self.wanted: list[Piece] = []
        self.stock: Stock | None = None
        self.failure = ""
        self._peer: Peer | None = None
        self._task = spawn(self._ask_forever())

    @property
    def trouble(self) -> str:
        return self.stock.trouble if self.stock else self.failure

    def close(self) -> None:
        self._task.cancel()
        self._kill()

    async def _ask_forever(self) -> None:
        supervisor, settings = self._supervisor, self._supervisor.settings.cluster
        model = supervisor.model
        sources = [model.source, *([model.draft.source] if model.draft else [])]
        while True:
            self._peer = self._peer or supervisor.executor.start_keeper(
                self.node, sources, settings
            )
            chain = supervisor.serving
            # A load needs the links, the disks and the lock on the copies.
            is_loading = supervisor.changing.locked() or chain.fault.done()
            try:
                async with asyncio.timeout(_KEEPER_TIMEOUTS * settings.stage_timeout):
                    order = Keep([] if is_loading else self.wanted, chain.epoch)
                    self.stock, self.failure = await self._peer.call(order), ""
            except (WorkerError, TimeoutError) as error:
                self.stock, self.failure = None, str(error) or "it does not answer"
                self._kill()
                await asyncio.sleep(_RESTART_S)
            await (
                asyncio.sleep(_TICK_S)
                if is_loading
                else asyncio.wait([chain.fault], timeout=_TICK_S)
            )

    def _kill(self) -> None:
        if self._peer:
            self._peer.kill()
        self._peer = None


class Cover:
    def __init__(self, supervisor: Supervisor, spawn: Spawn, replica: int) -> None:
        self._supervisor, self._spawn, self._replica = supervisor, spawn, replica
        self._keepers: dict[str, _Keeper] = {}
        self._after: dict[str, Plan | None] = {}  # The plan that would follow each node's loss.
        self._planned_for: object = None
        self._covered_for: object = None
        self._copied_bytes, self._held_bytes = 0, dict[str, int]()
        self.description = not_covered()

    async def run_forever(self) -> None:
        supervisor = self._supervisor
        while True:
            with contextlib.suppress(PipelineError):  # The next round asks the cluster again.
                nodes = await supervisor.registry.alive()
                if why := _why_off(supervisor.settings.cluster.cover, nodes):
                    self.description = not_covered(why)
                    return
                if not self.description["is_on"]:
                    self._say("starting", {})
                    await asyncio.sleep(_SETTLE_S)
                    continue
                await self._follow(nodes)
            await asyncio.sleep(_TICK_S)

    def close(self) -> None:
        while self._keepers:
            self._keepers.popitem()[1].close()

    async def _follow(self, alive: Sequence[Node]) -> None:
        supervisor = self._supervisor
        unavailable = await supervisor.registry.unavailable([node.id for node in alive])
        nodes = {node.id: node for node in alive if unavailable.get(node.id) not in (DEAD, SILENT)}
        for node_id in sorted(self._keepers.keys() - (nodes.keys() if len(nodes) > 1 else set())):
            self._keepers.pop(node_id).close()
        if len(nodes) < 2:
            alone = [_loss(node, "no", 0, ["it is the only machine"]) for node in nodes.values()]
            self.description, self._covered_for = (
                not_covered() | {"is_on": True, "losses": alone},
                None,
            )
            return
        for node_id in sorted(nodes.keys() - self._keepers.keys()):
            self._keepers[node_id] = _Keeper(nodes[node_id], supervisor, self._spawn)
        keepers = [self._keepers[node_id] for node_id in nodes]
        if supervisor.changing.locked():
            self._say("paused while layers load", nodes)
        elif late := [one.node for one in keepers if not (one.stock or one.failure)]:
            self._say(f"checking the files on {', '.join(map(_name, late))}", nodes)
        else:
            await self._plan_losses(nodes, unavailable, head=alive[0])
            await self._order(keepers, nodes.keys() - unavailable.keys(), head=alive[0])

    def _say(self, detail: str, nodes: dict[str, Node]) -> None:
        """What was known of losses no longer holds once a node has gone."""
        losses = self.description["losses"]
        losses = losses if all(loss["node_id"] in nodes for loss in losses) else []
        self.description = self.description | {"is_on": True, "detail": detail, "losses": losses}
        self._covered_for = None

    async def _plan_losses(
        self, nodes: dict[str, Node], unavailable: dict[str, str], head: Node
    ) -> None:
        supervisor, chain = self._supervisor, self._supervisor.serving
        terms = chain.epoch, set(nodes), unavailable, supervisor.clock.monotonic() // _REPLAN_S
        if terms == self._planned_for:
            return
        usable, after = await supervisor.usable_nodes(), dict[str, Plan | None]()
        model, settings = supervisor.model.description, supervisor.settings
        for lost in nodes:
            after[lost] = None
            if rest := [node for node in usable if node.id != lost]:
                with contextlib.suppress(CapacityError, ConfigError):
                    current = None if lost == head.id else chain.plan  # A new head starts afresh.
                    planner = partial(best_effort, model, current, rest, settings)
                    after[lost] = supervisor.labelled(
                        await supervisor.executor.run_blocking(planner)
                    )
        self._after, self._planned_for, self._covered_for = after, terms, None

    async def _order(self, keepers: list[_Keeper], takers: set[str], head: Node) -> None:
        stocks = {one.node.id: one.stock for one in keepers if one.stock}
        if (terms := (stocks, [one.failure for one in keepers])) == self._covered_for:
            return
        disks = Disks(stocks, [one.node.id for one in keepers])
        cover = await self._supervisor.executor.run_blocking(plan_cover, disks, self._after, takers)
        for one in keepers:  # Replicas have the same model, and the first copies it for all.
            one.wanted = [] if self._replica else cover.orders.get(one.node.id, [])
        self._covered_for, self.description = terms, self._described(keepers, cover, head)

    def _described(self, keepers: list[_Keeper], cover: CoverPlan, head: Node) -> CoverDescription:
        stocks = {one.node.id: one.stock for one in keepers if one.stock}
        held = {i: sum(s.held_bytes for s in stock.shares.values()) for i, stock in stocks.items()}
        gained = sum(max(0, held[i] - self._held_bytes.get(i, held[i])) for i in held)
        self._copied_bytes = self._copied_bytes + gained if self.description["pending_bytes"] else 0
        self._held_bytes, busy = held, [one for one in keepers if cover.orders.get(one.node.id)]
        begun = min(
            sum(one.stock.begun_bytes for one in busy if one.stock), cover.pending_bytes - 1
        )
        begun = max(0, begun)
        details = [f"copying to {', '.join(_name(one.node) for one in busy)}"] * bool(busy)
        details += [f"{_name(one.node)}: {one.trouble}" for one in keepers if one.trouble]
        nodes = {one.node.id: one.node for one in keepers}
        is_known = any(stock.shares for stock in stocks.values())
        return {
            "is_on": True,
            "detail": "; ".join(details),
            "copied_bytes": self._copied_bytes + begun,
            "pending_bytes": cover.pending_bytes - begun,
            "losses": [self._judge(i, nodes, cover.exposures[i], head) for i in nodes if is_known],
        }

    def _judge(
        self, lost: str, nodes: dict[str, Node], exposure: Exposure, head: Node
    ) -> LossDescription:
        fatal, slowing, model = list[str](), list[str](), self._supervisor.model
        if lost == head.id and MEMBER_LABEL not in head.labels:
            fatal.append("it is the head of a Ray that `stagecoach up` did not start")
        if exposure.missing_bytes:
            why = f"{size(exposure.missing_bytes)} of weights is on no other machine"
            if exposure.unplaced_bytes:
                why += f", and none can take a copy of {size(exposure.unplaced_bytes)}"
            if model.source.commit:
                slowing.append(f"{why}, so the Hub would be needed")
            else:
                fatal.append(why)
        if not (plan := self._after[lost]):
            fatal.append("the other machines that may hold layers have too little free memory")
        elif plan.degraded:
            slowing.append(plan.degraded)
        for node_id, nbytes in exposure.short_bytes.items():
            fatal.append(f"{_name(nodes[node_id])} lacks {size(nbytes)} of disk for its new layers")
        served: _Served = "no" if fatal else "degraded" if slowing else "fully"
        return _loss(nodes[lost], served, exposure.missing_bytes, fatal + slowing)


_Served = Literal["fully", "degraded", "no"]


def not_covered(why: str = "") -> CoverDescription:
    return {"is_on": False, "detail": why, "copied_bytes": 0, "pending_bytes": 0, "losses": []}


def _why_off(setting: str, nodes: Sequence[Node]) -> str:
    if setting == "off":
        return "the server was started with --cover off"
    if setting == "auto" and not any(MEMBER_LABEL in node.labels for node in nodes):
        return "this is no cluster of `stagecoach up`, and --cover is not on"
    return ""


def _loss(node: Node, served: _Served, missing_bytes: int, why: list[str]) -> LossDescription:
    return {
        "node_id": node.id,
        "address": node.address,
        "hostname": node.hostname,
        "served": served,
        "missing_bytes": missing_bytes,
        "detail": "; ".join(why),
    }


def _name(node: Node) -> str:
    return node.hostname or node.address
