"""The nodes that a running pipeline may use, and why it may not use the others."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import ray

from cluster.config import Settings
from cluster.errors import ConfigError, PipelineError
from cluster.plan.nodes import Node
from cluster.plan.plan import Plan
from cluster.runtime.nodes import survey
from cluster.runtime.ray_env.connect import on_node

DEAD, SILENT = "has died", "does not answer"

_SHUN_S = 300
_KNOCK_S = 5


class NodeRegistry:
    """A node is remembered as it was before our own workers took its cores and memory."""

    def __init__(self, settings: Settings, nodes: Sequence[Node]) -> None:
        self._settings = settings
        self._known = {node.id: node for node in nodes if node.slots}
        self.drained: dict[str, str] = {}  # Addresses, by id.
        self._knocks: dict[str, Any] = {}  # Calls that silent nodes have yet to answer.
        self._shunned: dict[str, float] = {}  # Until when.

    @property
    def shunned(self) -> list[str]:
        """Nodes on which a start failed lately, the latest first. They are a last resort."""
        latest = sorted(self._shunned, key=self._shunned.__getitem__, reverse=True)
        return [node_id for node_id in latest if self._shunned[node_id] > time.monotonic()]

    def shun(self, node_id: str) -> None:
        self._shunned[node_id] = time.monotonic() + _SHUN_S

    async def find(self, selector: str) -> list[Node]:
        nodes = await asyncio.to_thread(survey.all_nodes, True)
        if found := [node for node in nodes if node.matches(selector)]:
            return found
        known = ", ".join(node.address for node in nodes)
        raise ConfigError(f"no node matches '{selector:.100}' (the cluster has: {known})")

    async def knock(self, node_id: str) -> None:
        """Ray takes long to declare a node dead. One that runs no task is left out till it does."""
        if node_id not in self._knocks:
            task = ray.remote(_answer).options(num_cpus=0, max_retries=-1, **on_node(node_id))
            self._knocks[node_id] = task.remote()
        deadline = time.monotonic() + _KNOCK_S
        while (await self.absences([node_id])).get(node_id) == SILENT:
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(0.2)

    async def absences(self, node_ids: Collection[str]) -> dict[str, str]:
        """Of these nodes, the ones that may not be used, each with what is the matter."""
        everything, draining = await asyncio.to_thread(lambda: (self._all(), survey.draining()))
        alive = {node.id for node in everything}
        for node_id, call in list(self._knocks.items()):
            if node_id not in alive or ray.wait([call], timeout=0)[0]:
                ray.cancel(self._knocks.pop(node_id))
        reasons = {
            "is drained": self.drained.keys(),
            "is draining": draining,
            SILENT: self._knocks.keys(),
            DEAD: set(node_ids) - alive,
        }
        return {i: reason for reason, ids in reasons.items() for i in node_ids if i in ids}

    async def absent_from(self, plan: Plan) -> list[str]:
        """The same for a plan's nodes, in words."""
        addresses = {stage.device.node.id: stage.device.node.address for stage in plan.stages}
        absent = await self.absences(addresses)
        return [f"node {addresses[node_id]} {reason}" for node_id, reason in absent.items()]

    async def usable(self, held: Collection[str], timed: bool = False) -> list[Node]:
        """Those that we hold, and those with something free. New ones are surveyed."""
        free = await asyncio.to_thread(lambda: survey.free_part(self._all()))
        absent = await self.absences([node.id for node in free])
        free = [n for n in free if n.id not in absent and (n.slots or n.id in held)]
        stale = [node for node in free if node.id not in held and self._is_stale(node, timed)]
        await asyncio.gather(*(self._survey(node, timed) for node in stale))
        return [self._known[node.id] for node in free if node.id in self._known]

    def _all(self) -> list[Node]:
        return survey.all_nodes(use_gpus=self._settings.device != "cpu")

    def _is_stale(self, node: Node, timed: bool) -> bool:
        if not (known := self._known.get(node.id)):
            return True
        return (known.cores, known.gpus) != (node.cores, node.gpus) or (timed and not known.speed)

    async def _survey(self, node: Node, timed: bool) -> None:
        """A node is timed only once, since others may be working on it."""
        before = self._known.pop(node.id, node)
        timed = timed and not before.speed
        with contextlib.suppress(PipelineError):
            [found] = await asyncio.to_thread(survey.surveyed, [node], self._settings, timed)
            if before.speed:
                share = 1 if found.gpus else found.cores / max(1, before.cores)
                found = replace(found, speed=before.speed.scaled(share))
            # Alone, it timed only a link to itself. Its fellows' are the better guess.
            links = [known.link for known in self._known.values()] or [node.link]
            self._known[node.id] = replace(found, link=max(links, key=lambda k: k.latency_s))
            return
        await self.knock(node.id)


def _answer() -> None:
    """That it ran is the answer."""
