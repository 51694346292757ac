"""The `Executor` interface on Ray: a worker is an actor, and a reservation a placement group."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.kv_messages import KVManifest, MirrorOrder
from cluster.plan.devices import Device
from cluster.plan.nodes import Node, Speed
from cluster.runtime.executor.base import StageError, Worker, WorkerError
from cluster.runtime.executor.ray_channel import RayChannel
from cluster.runtime.nodes import memory, survey
from cluster.runtime.nodes.ray_cluster import RayCluster
from cluster.runtime.ray_env import compat
from cluster.runtime.ray_env.calls import on_node, ray_errors_as, without_api_key
from cluster.runtime.ray_env.liveness import ray_is_usable
from cluster.runtime.threads import in_thread
from cluster.runtime.transport.messages import (
    FormedLink,
    Heartbeat,
    Hop,
    KVSource,
    SavedTrace,
    SessionSpec,
    WorkerInfo,
)
from cluster.runtime.transport.peer import Peer
from cluster.runtime.transport.tcp import Endpoint
from cluster.runtime.worker.actor import StageWorker
from cluster.runtime.worker.mirror_actor import MirrorWorker

_T = TypeVar("_T")
_CALL_THREADS = 16  # Many calls are long polls, and a move doubles their number.
_MIRROR_THREADS = 64  # Each shard may have a call that waits, and heartbeats must not.


class RayExecutor:
    clock, cluster = time, RayCluster()

    def reserve(self, device: Device) -> "RayReservation":
        return RayReservation(device)

    def start_worker(
        self, device: Device, reservation: "RayReservation", trace: SavedTrace | None
    ) -> "RayWorker":
        actor = ray.remote(StageWorker).options(
            num_cpus=0,  # The reservation holds the cores, so a spare fits beside a stage.
            num_gpus=reservation.bundle.get("GPU", 0),
            max_concurrency=_CALL_THREADS,
            enable_task_events=False,  # Every hop would otherwise be reported to the head.
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, 0),
            **without_api_key(),
        )
        return RayWorker(actor.remote(device.is_gpu, trace))

    def start_mirror(self, node: Node) -> "RayMirror":
        options = {"max_concurrency": _MIRROR_THREADS, "enable_task_events": False}
        actor = ray.remote(MirrorWorker).options(num_cpus=0, **options, **on_node(node.id))
        return RayMirror(actor.remote())

    def channel(self, epoch: int, first: Worker, last: Worker) -> RayChannel:
        return RayChannel(epoch, first.peer, last.peer)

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


class RayProcess:
    def __init__(self, actor: Any) -> None:
        self._actor, self.peer = actor, Peer(actor)

    async def prepare(self) -> WorkerInfo:
        return await _answer(self._actor.prepare.remote())

    async def heartbeat(self, wait_s: float) -> Heartbeat:
        return await _answer(self._actor.heartbeat.remote(wait_s))

    def kill(self) -> None:
        if ray_is_usable():
            ray.kill(self._actor)


class RayMirror(RayProcess):
    async def copy(self, order: MirrorOrder, source: Peer, epoch: int, timeout_s: float) -> None:
        await _answer(self._actor.copy.remote(order, source, epoch, timeout_s))

    def end_shards(self, newest: int, keep: list[int]) -> None:
        self._actor.end_shards.remote(newest, keep)


class RayWorker(RayProcess):
    async def open_session(self, spec: SessionSpec, keep: int | None, beside: bool = False) -> None:
        await _answer(self._actor.open_session.remote(spec, keep, beside))

    async def rendezvous(self, epoch: int, address: tuple[str, int] | None) -> tuple[str, int]:
        return await _answer(self._actor.rendezvous.remote(epoch, address))

    async def load(self, epoch: int) -> None:
        await _answer(self._actor.load.remote(epoch))

    async def listen(self, epoch: int) -> dict[int, Endpoint]:
        return await _answer(self._actor.listen.remote(epoch))

    async def connect(self, epoch: int, hops: list[Hop], followers: list[Peer]) -> list[FormedLink]:
        return await _answer(self._actor.connect.remote(epoch, hops, followers))

    async def warm_up(self, epoch: int) -> None:
        await _answer(self._actor.warm_up.remote(epoch))

    async def profile_kv_blocks(self, epoch: int, budget_bytes: int, max_tokens: int) -> int:
        return await _answer(self._actor.profile_kv_blocks.remote(epoch, budget_bytes, max_tokens))

    async def allocate(self, epoch: int, blocks: int, old_epoch: int | None = None) -> None:
        await _answer(self._actor.allocate.remote(epoch, blocks, old_epoch))

    async def import_kv(
        self, epoch: int, manifest: KVManifest, sources: list[list[KVSource]]
    ) -> None:
        await _answer(self._actor.import_kv.remote(epoch, manifest, sources))

    async def time_kernels(self, epoch: int) -> Speed:
        return await _answer(self._actor.time_kernels.remote(epoch))

    async def free_memory(self) -> int:
        return await _answer(compat.call_in_actor(self._actor, lambda _: memory.free_bytes()))

    def cancel(self, epoch: int, batch_ids: list[int]) -> None:
        self._actor.cancel.remote(epoch, batch_ids)

    async def offload_kv(self, epoch: int, manifest: KVManifest) -> None:
        await _answer(self._actor.offload_kv.remote(epoch, manifest))

    def halt(self, epoch: int) -> None:
        if ray_is_usable():  # A pipeline may be closed after its Ray has gone.
            self._actor.halt.remote(epoch)

    def end_sessions(self, newest: int, keep: int | None) -> None:
        self._actor.end_sessions.remote(newest, keep)


async def _answer(call: Any) -> Any:
    with ray_errors_as(WorkerError):
        return await call


def _bundle(device: Device) -> dict[str, float]:
    if device.is_gpu:
        return {"GPU": math.floor(device.share * 1000) / 1000}
    if survey.is_private([device.node]):
        return {"CPU": 0.001}  # Only our own pipelines are here, and they may share cores.
    return {"CPU": device.node.cores}
