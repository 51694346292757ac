"""A pipeline's workers and the devices reserved for them. They outlive any one chain."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial

from cluster.config.parts import ClusterSettings
from cluster.errors import PipelineError
from cluster.plan.devices import Device
from cluster.plan.plan import Place, Plan
from cluster.runtime.executor.base import Executor, Reservation
from cluster.runtime.executor.worker_handle import WorkerHandle
from cluster.runtime.nodes.versions import UPGRADED
from cluster.runtime.transport.messages import SavedTrace

_NOT_NEEDED = "it was no longer needed"


class WorkerPool:
    def __init__(
        self,
        executor: Executor,
        settings: ClusterSettings,
        trace: SavedTrace | None,
        upgraded: set[str],
    ) -> None:
        """A node is added to `upgraded` when a worker there refuses to start for that."""
        self._upgraded = upgraded
        self._executor, self._settings, self._trace = executor, settings, trace
        self._workers: list[WorkerHandle] = []
        self._reservations: dict[Reservation, Device] = {}
        self._is_closed = False

    @property
    def workers(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers if not worker.loss]

    @property
    def spares(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers if not worker.layers]

    @property
    def node_ids(self) -> set[str]:
        return {device.node.id for device in self._reservations.values()}

    def match(self, plan: Plan) -> dict[Place, WorkerHandle]:
        """The existing workers that `plan` can use, each where it has the least to load."""
        options = []
        for stage, rank in plan.places:
            layers = plan.layer_set(stage)
            for index, worker in enumerate(self._workers):
                if worker.can_run_on(plan.stages[stage].device):
                    loaded = len(layers & worker.layers) * (worker.rank == rank)
                    stays = worker.place == (stage, rank)
                    score = loaded, stays, bool(worker.layers), bool(worker.info), -index
                    options.append((score, (stage, rank), worker))
        matched: dict[Place, WorkerHandle] = {}
        for _, place, worker in sorted(options, key=lambda option: option[0], reverse=True):
            if place not in matched and worker not in matched.values():
                matched[place] = worker
        return matched

    async def assign(self, plan: Plan, exclusive: bool) -> dict[Place, WorkerHandle]:
        """A worker for every place. With `exclusive`, others on its nodes are killed first.

        Those on other nodes are in nobody's way, and may have KV to hand over.
        """
        matched = self.match(plan)
        if exclusive:
            for worker in self.workers:
                is_in_the_way = worker not in matched.values() and worker.node_id in plan.node_ids
                if is_in_the_way and (worker.layers or worker.device.is_gpu):
                    worker.lose(_NOT_NEEDED)
            self._release_unused(plan.node_ids)
        for stage, rank in plan.places:
            if (stage, rank) not in matched:
                device = plan.stages[stage].device
                matched[stage, rank] = self._start(device, await self._reserve(device))
        return {place: matched[place] for place in plan.places}

    def retain(
        self, plan: Plan, serving: Mapping[Place, WorkerHandle], refill: bool = True
    ) -> None:
        """Keep the `serving` workers and the spares that `plan` has room for. Kill the rest.

        With `refill`, the spares that are missing are started.
        """
        for (stage, rank), worker in serving.items():
            worker.layers, worker.rank, worker.place = plan.layer_set(stage), rank, (stage, rank)
        spares = Counter(
            dict.fromkeys(sorted(plan.spare_nodes - self._upgraded), self._settings.spares)
        )
        for worker in self.workers:
            if worker not in serving.values():
                worker.layers, worker.place = set(), None
                spares[worker.node_id] -= 1
                if spares[worker.node_id] < 0:
                    worker.lose(_NOT_NEEDED)
        self._release_unused(plan.node_ids)
        for node_id in spares.elements() if refill else ():
            beside = next(worker for worker in serving.values() if worker.node_id == node_id)
            self._start(beside.device, beside.reservation)

    def leave(self, node_id: str, why: str) -> None:
        for worker in self._workers:
            if worker.node_id == node_id:
                worker.lose(why)
        self._release_unused(self.node_ids - {node_id})

    def close(self) -> None:
        self._is_closed = True
        for worker in self._workers:
            worker.lose("the pipeline was closed")
        self._release_unused(())

    def _start(self, device: Device, reservation: Reservation) -> WorkerHandle:
        if self._is_closed:  # It closed while a start or a move waited for the reservation.
            self._release(reservation)
            raise PipelineError("the pipeline was closed")
        worker = WorkerHandle(self._executor, device, reservation, self._settings, self._trace)
        worker.listeners.append(partial(self._note_upgrade, worker))
        self._workers.append(worker)
        return worker

    def _note_upgrade(self, worker: WorkerHandle) -> None:
        if UPGRADED in (worker.loss or ""):
            self._upgraded.add(worker.node_id)

    async def _reserve(self, device: Device) -> Reservation:
        taken = {worker.reservation for worker in self.workers if worker.device.is_gpu}
        for reservation, held in self._reservations.items():
            if reservation not in taken and _resources(held) == _resources(device):
                return reservation
        self._reservations[reservation := self._executor.reserve(device)] = device
        try:
            await reservation.granted(self._settings.stage_timeout)
        except BaseException:
            self._release(reservation)
            raise
        return reservation

    def _release_unused(self, needed_nodes: Collection[str]) -> None:
        """Release the reservations that have no worker, but for the cores of `needed_nodes`."""
        self._workers = [worker for worker in self._workers if not worker.is_gone]
        for reservation, device in list(self._reservations.items()):
            is_unused = not any(worker.reservation is reservation for worker in self._workers)
            if is_unused and (device.is_gpu or device.node.id not in needed_nodes):
                self._release(reservation)

    def _release(self, reservation: Reservation) -> None:
        if self._reservations.pop(reservation, None):
            reservation.release()


def _resources(device: Device) -> tuple[str, bool, float]:
    return device.node.id, device.is_gpu, device.share if device.is_gpu else device.node.cores
