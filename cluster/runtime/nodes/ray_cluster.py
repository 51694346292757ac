"""The `Cluster` interface, answered by Ray."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

import ray

from cluster.checkpoint.source import ModelSource
from cluster.config import PipelineSettings
from cluster.config.parts import ClusterSettings
from cluster.errors import PipelineError
from cluster.plan.nodes import Node
from cluster.runtime.file_peers import Manner
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes import knocking, survey
from cluster.runtime.nodes.base import Knock, StartupPlan
from cluster.runtime.nodes.startup_plan import find_plan
from cluster.runtime.peer_files import PeerFiles
from cluster.runtime.ray_env import compat, departures, liveness
from cluster.runtime.ray_env.calls import on_node, ray_errors_as
from cluster.runtime.threads import in_thread

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_WATCH_S = 0.1


class RayCluster:
    async def first_plan(
        self,
        model: ModelInfo,
        settings: PipelineSettings,
        replica: int,
        report: Callable[[str], None],
    ) -> StartupPlan:
        await self.fetch_folder(model, settings.cluster)
        found = await _ask(find_plan, model, settings, replica, report)
        await self.check_weights(model, settings.cluster)
        return found

    async def fetch_folder(self, model: ModelInfo, settings: ClusterSettings) -> None:
        if not liveness.is_watching():
            liveness.watch(survey.starter(await self.nodes(use_gpus=False)))
        await _ask(_ensure_folder, model.source, settings)

    def is_private(self, nodes: Sequence[Node]) -> bool:
        return survey.is_private(nodes)

    async def check_weights(self, model: ModelInfo, settings: ClusterSettings) -> None:
        if not model.has_local_shards:  # A plan puts those where their folders are.
            nodes = await self.nodes(use_gpus=False)
            layers = len(model.description.layers)
            await _ask(survey.check_access, model.source, layers, nodes, settings)

    async def loss(self) -> str:
        if not liveness.is_watching():
            await asyncio.Event().wait()  # Someone else's cluster may restart its head.
        while not (why := liveness.ray_loss()):
            await asyncio.sleep(_WATCH_S)
        return why

    async def nodes(self, use_gpus: bool) -> list[Node]:
        return await _ask(survey.all_nodes, use_gpus)

    async def free_nodes(self, use_gpus: bool) -> list[Node]:
        return await _ask(lambda: survey.free_part(survey.all_nodes(use_gpus)))

    async def draining(self) -> set[str]:
        return await _ask(lambda: compat.draining_nodes() | departures.announced())

    async def refuse_drain(self, node_ids: set[str], why: str) -> None:
        await _ask(departures.object_to, node_ids, why)

    async def survey(self, node: Node, settings: ClusterSettings, timed: bool) -> Node:
        if not timed:
            return await _ask(survey.glanced, node, settings)
        return (await _ask(survey.surveyed, [node], settings, timed))[0]

    async def door(self, node_id: str) -> Knock | None:
        return await _ask(knocking.door_of, node_id)

    async def ping(self, node_id: str) -> None:
        call = ray.remote(_nothing).options(num_cpus=0, max_retries=-1, **on_node(node_id)).remote()
        with contextlib.suppress(ray.exceptions.RayError):
            await call

    async def rank_folders(
        self, source: ModelSource, nodes: Sequence[Node], timeout_s: float
    ) -> dict[str, set[int]]:
        return await _ask(survey.rank_folders, source, nodes, timeout_s)


async def _ask(question: Callable[[*_Args], _T], *args: *_Args) -> _T:
    with ray_errors_as(PipelineError):
        return await in_thread(question, *args)


def _ensure_folder(source: ModelSource, settings: ClusterSettings) -> None:
    """The command may have run on another node than the replica, which needs the tokenizer."""
    manner = Manner(settings.stage_timeout, settings.link)
    with contextlib.closing(PeerFiles(source, lambda *_: None, manner)) as files:
        files.ensure_folder()


def _nothing() -> None:
    pass
