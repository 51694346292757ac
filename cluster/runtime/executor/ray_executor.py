"""The `Executor` interface on Ray: a worker is an actor, and a reservation a placement group."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.checkpoint.source import ModelSource
from cluster.config.parts import ClusterSettings
from cluster.plan.devices import Device
from cluster.plan.nodes import Node
from cluster.runtime.executor.base import StageError
from cluster.runtime.executor.channel import EngineChannel
from cluster.runtime.nodes import survey
from cluster.runtime.nodes.ray_cluster import RayCluster
from cluster.runtime.ray_env.actors import RayPeer
from cluster.runtime.ray_env.calls import on_node, without_api_key
from cluster.runtime.ray_env.liveness import ray_is_usable
from cluster.runtime.threads import in_thread
from cluster.runtime.transport.peer import encoder
from cluster.runtime.worker.actor import StageWorker
from cluster.runtime.worker.keeper import Keeper
from cluster.runtime.worker.shard_table import CopyStore
from cluster.runtime.worker.store_actor import StoreWorker

_T = TypeVar("_T")
_CALL_THREADS = 16  # Many calls are long polls, and a move doubles their number.
_STORE_THREADS = 64  # Each shard may have a call that waits, and heartbeats must not.


class RayExecutor:
    clock, cluster = time, RayCluster()

    def reserve(self, device: Device) -> "RayReservation":
        return RayReservation(device)

    def start_worker(self, reservation: "RayReservation") -> RayPeer:
        """The reservation holds the cores, so a spare fits beside a stage."""
        return RayPeer.start(
            StageWorker,
            _CALL_THREADS,
            num_gpus=reservation.bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, 0),
            **without_api_key(),
        )

    def start_store(self, node: Node, kind: type[CopyStore]) -> RayPeer:
        return RayPeer.start(StoreWorker, _STORE_THREADS, kind, **on_node(node.id))

    def start_keeper(
        self, node: Node, sources: list[ModelSource], settings: ClusterSettings
    ) -> RayPeer:
        terms = encoder.encode(sources), settings.stage_timeout, settings.link
        return RayPeer.start(Keeper, 1, *terms, **on_node(node.id))

    def channel(self) -> EngineChannel:
        return EngineChannel()

    async def run_blocking(self, work: Callable[..., _T], *args: Any) -> _T:
        return await in_thread(work, *args)


class RayReservation:
    """Ray removes the placement group by itself if this process dies."""

    def __init__(self, device: Device) -> None:
        self._node, self.bundle = device.node, _bundle(device)
        selector = {"ray.io/node-id": device.node.id}
        self.group = placement_group([self.bundle], bundle_label_selector=[selector])

    async def granted(self, timeout_s: float) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            if await in_thread(self.group.wait, timeout_s):
                return
        free = {k: v for k, v in ray.available_resources().items() if k in ("CPU", "GPU")}
        raise StageError(
            f"something else took the planned devices: needed {self.bundle} on "
            f"{self._node.address}; free in the cluster: {free or 'none'}",
            self._node.id,
        )

    def release(self) -> None:
        if ray_is_usable():
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(self.group)


def _bundle(device: Device) -> dict[str, float]:
    if device.is_gpu:
        return {"GPU": math.floor(device.share * 1000) / 1000}
    if survey.is_private([device.node]):
        return {"CPU": 0.001}  # Only our own pipelines are here, and they may share cores.
    return {"CPU": device.node.cores}
