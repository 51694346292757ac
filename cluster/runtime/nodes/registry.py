"""The nodes that a running pipeline may use, and why it may not use the others."""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import astuple, replace

from cluster.config.parts import ClusterSettings
from cluster.errors import ConfigError, PipelineError
from cluster.plan.nodes import Node, Speed
from cluster.plan.plan import Plan
from cluster.runtime.clock import Clock
from cluster.runtime.nodes.base import Cluster
from cluster.runtime.nodes.versions import UPGRADED

DEAD, SILENT = "has died", "does not answer"
DRAINED, DRAINING = "is drained", "is draining"

_SUSPECT_S = 300
_PING_WAIT_S, _PING_POLL_S = 5, 0.2


class NodeRegistry:
    """It remembers each node as surveyed, before our own workers took its cores and memory."""

    def __init__(
        self, cluster: Cluster, clock: Clock, settings: ClusterSettings, nodes: Sequence[Node]
    ) -> None:
        self._cluster, self._clock, self._settings = cluster, clock, settings
        self._use_gpus = settings.device != "cpu"
        self._known = {node.id: node for node in nodes if node.slots}
        self.drained: dict[str, str] = {}  # The user's `drain`s: addresses, by id.
        self.idle: list[Node] = []  # Those that had something free at the last `find_idle`.
        self.listed = list(nodes)  # Those that were `alive` when that was last asked.
        self.offered = set[str]()  # Those that were last `usable`, or are being surveyed for that.
        self.cut_off = set[str]()  # `Silence` keeps this.
        self.upgraded = set[str]()  # Joining again gives a machine a new id.
        self._draining = set[str]()
        self._pings: dict[str, asyncio.Task[None]] = {}
        self._suspect_until: dict[str, float] = {}

    @property
    def suspects(self) -> list[str]:
        """Nodes on which a start failed lately, the latest first. They are a last resort."""
        latest = sorted(self._suspect_until, key=self._suspect_until.__getitem__, reverse=True)
        return [i for i in latest if self._suspect_until[i] > self._clock.monotonic()]

    @property
    def timed(self) -> set[str]:
        return {node.id for node in self._known.values() if node.speed}

    def surveyed(self, node_id: str) -> Node | None:
        return self._known.get(node_id)

    def suspect(self, node_id: str) -> None:
        self._suspect_until[node_id] = self._clock.monotonic() + _SUSPECT_S

    async def alive(self) -> list[Node]:
        self.listed = await self._cluster.nodes(self._use_gpus)
        return self.listed

    async def find_idle(self) -> None:
        with contextlib.suppress(PipelineError):
            await self.alive()
            free = await self._cluster.free_nodes(self._use_gpus)
            silent = self.cut_off | self._pings.keys()
            self.idle = [node for node in free if node.slots and node.id not in silent]

    async def find(self, selector: str) -> list[Node]:
        nodes = await self.alive()
        if found := [node for node in nodes if node.matches(selector)]:
            return found
        known = ", ".join(node.address for node in nodes)
        raise ConfigError(f"no node matches '{selector:.100}' (the cluster has: {known})")

    async def ping(self, node_id: str) -> None:
        """Ray is slow to declare a node dead, so a node is left out until it answers this."""
        if not (ping := self._pings.get(node_id)) or ping.done():
            ping = self._pings[node_id] = asyncio.create_task(self._cluster.ping(node_id))
        deadline = self._clock.monotonic() + _PING_WAIT_S
        while self._clock.monotonic() <= deadline and node_id not in self.cut_off:
            if (await self.unavailable([node_id])).get(node_id) != SILENT:
                return
            await asyncio.wait([ping], timeout=_PING_POLL_S)

    async def unavailable(self, node_ids: Collection[str]) -> dict[str, str]:
        """Those of these nodes that may not be used, each with the reason."""
        alive = {node.id for node in await self.alive()}
        self._draining = await self._cluster.draining()
        for node_id, ping in list(self._pings.items()):
            if node_id not in alive or ping.done():
                self._pings.pop(node_id).cancel()
        return self.reasons(node_ids) | dict.fromkeys(sorted(set(node_ids) - alive), DEAD)

    def reasons(self, node_ids: Collection[str]) -> dict[str, str]:
        """The same for nodes that are alive, from what was last heard."""
        unanswered = {node_id for node_id, ping in self._pings.items() if not ping.done()}
        reasons = {  # A later reason replaces an earlier one.
            DRAINED: self.drained.keys(),
            DRAINING: self._draining,
            UPGRADED: self.upgraded,
            SILENT: self.cut_off | unanswered,
        }
        return {i: reason for reason, ids in reasons.items() for i in sorted(node_ids) if i in ids}

    async def unavailable_in(self, plan: Plan) -> list[str]:
        """The same for a plan's nodes, as sentences."""
        addresses = {stage.device.node.id: stage.device.node.address for stage in plan.stages}
        reasons = await self.unavailable(addresses)
        return [f"node {addresses[node_id]} {reason}" for node_id, reason in reasons.items()]

    async def usable(
        self, held: Collection[str], share: Sequence[Node] | None = None
    ) -> list[Node]:
        """The nodes that we hold, and those with something free. New ones are surveyed.

        A `share` is the most that may be taken.
        """
        free = await self._cluster.free_nodes(self._use_gpus)
        if share is not None:
            free = [
                replace(own, cores=min(own.cores, node.cores), gpus=min(own.gpus, node.gpus))
                for node in free
                for own in share
                if own.id == node.id
            ]
        unavailable = await self.unavailable([node.id for node in free])
        free = [n for n in free if n.id not in unavailable and (n.slots or n.id in held)]
        self.offered = {node.id for node in free}
        stale = [node for node in free if node.id not in held and self._is_stale(node)]
        await asyncio.gather(*(self._survey(node, timed=False) for node in stale))
        return [self._known[node.id] for node in free if node.id in self._known]

    def forget_all_but(self, node_ids: Collection[str]) -> None:
        """The others are surveyed again."""
        self._known = {i: node for i, node in self._known.items() if i in node_ids}

    async def survey_again(self, idle: Node) -> None:
        """Its free memory and its speed."""
        for node in await self._cluster.free_nodes(self._use_gpus):
            if node.id == idle.id and node.slots:
                await self._survey(node, timed=True)

    def rate(self, node_id: str, speed: Speed, unless_faster: bool = False) -> None:
        if node := self._known.get(node_id):
            if unless_faster and node.speed:
                speed = Speed(*map(max, astuple(speed), astuple(node.speed)))
            self._known[node_id] = replace(node, speed=speed)

    def close(self) -> None:
        for ping in self._pings.values():
            ping.cancel()

    def _is_stale(self, node: Node) -> bool:
        known = self._known.get(node.id)
        return not known or (known.cores, known.gpus) != (node.cores, node.gpus)

    async def _survey(self, node: Node, timed: bool) -> None:
        try:
            found = await self._cluster.survey(node, self._settings, timed)
        except PipelineError as error:
            self._known.pop(node.id, None)
            if UPGRADED in str(error):
                return self.upgraded.add(node.id)
            return await self.ping(node.id)
        before = self._known.get(node.id)
        if before and before.speed and not timed:
            share = 1 if found.gpus else found.cores / max(1, before.cores)
            found = replace(found, speed=before.speed.scaled(share))
        # Surveyed alone, it could time only a link to itself. Assume the slowest known link.
        links = [known.link for known in ([before] if before else self._known.values())]
        link = max(links, key=lambda link: link.latency_s, default=node.link)
        self._known[node.id] = replace(found, link=link)
        return None
