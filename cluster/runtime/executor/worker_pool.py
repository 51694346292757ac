"""A pipeline's workers and the devices reserved for them. They outlive any one chain."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.config import Settings
from cluster.errors import PipelineError
from cluster.plan.devices import Device
from cluster.plan.plan import Place, Plan
from cluster.runtime.nodes import startup_plan
from cluster.runtime.ray_env.connect import failure
from cluster.runtime.transport.messages import Heartbeat
from cluster.runtime.worker.actor import StageWorker

_PULSE_S = 1.0
_TICK_S = 0.25
_CALL_THREADS = 16  # Many sit in long polls, and a move doubles them.


class StageError(PipelineError):
    """Something failed on one node."""

    def __init__(self, message: str, node_id: str) -> None:
        super().__init__(message)
        self.node_id = node_id


class WorkerHandle:
    """One actor, and the last that was heard from it."""

    def __init__(self, device: Device, seat: Any, settings: Settings) -> None:
        self.device, self.seat, self._settings = device, seat, settings
        self.layers: set[int] = set()  # Whose weights it has, as this `rank`.
        self.rank = 0
        self.place: Place | None = None  # In the chain that serves, or last did.
        self.facts: dict[str, Any] = {}  # Empty until it is prepared.
        self.heartbeat = Heartbeat(("starting", 0, 0), {})
        self.loss: str | None = None
        self.listeners: set[Callable[[], None]] = set()
        self.actor = (
            ray.remote(StageWorker)
            .options(
                num_cpus=0,  # The seat holds the cores, so that a spare can sit beside a stage.
                num_gpus=startup_plan.bundle_of(device).get("GPU", 0),
                max_concurrency=_CALL_THREADS,
                enable_task_events=False,  # Every hop would otherwise be reported to the head.
                scheduling_strategy=PlacementGroupSchedulingStrategy(seat, 0),
            )
            .remote(device.is_gpu)
        )
        self.prepared = asyncio.create_task(self._prepare())
        self._watching = asyncio.create_task(self._watch())

    @property
    def node_id(self) -> str:
        return self.device.node.id

    @property
    def _patience_s(self) -> float:
        """A process may be slow to start. This shrinks the moment that it has."""
        return self._settings.stage_timeout + (not self.facts) * self._settings.node_wait

    def suits(self, device: Device) -> bool:
        same_seat = not device.is_gpu or device.share == self.device.share
        return not self.loss and self.node_id == device.node.id and same_seat

    async def answers(self) -> None:
        """Waits until it answers afresh, or is found to be lost."""
        call = asyncio.ensure_future(_quietly(self.actor.heartbeat.remote()))
        await asyncio.wait([call, self._watching], return_when=asyncio.FIRST_COMPLETED)
        if call.done() and (problem := call.result()):
            self.lose(problem)
        call.cancel()

    def lose(self, why: str) -> None:
        """It is killed too: a frozen worker must not wake up later."""
        if self.loss:
            return
        self.loss = why
        self.prepared.cancel()
        self._watching.cancel()
        if ray.is_initialized():
            ray.kill(self.actor)
        self._tell()

    async def _prepare(self) -> None:
        try:
            self.facts = await self.actor.prepare.remote()
        except ray.exceptions.RayError as error:
            self.lose(failure(error))

    async def _watch(self) -> None:
        """A slow step does not delay a pulse. A dead, frozen or cut-off worker does."""
        while True:
            call = asyncio.ensure_future(self.actor.heartbeat.remote(_PULSE_S))
            try:
                # In ticks, so that a stall of this process is not blamed on the worker.
                for tick in itertools.count(1):
                    if (await asyncio.wait([call], timeout=_TICK_S))[0]:
                        break
                    if tick * _TICK_S >= _PULSE_S + self._patience_s:
                        return self.lose(f"it has not answered for {self._patience_s:g} s")
                self.heartbeat = call.result()
            except ray.exceptions.RayError as error:
                return self.lose(failure(error))
            finally:
                call.cancel()
            self._tell()

    def _tell(self) -> None:
        for listener in list(self.listeners):
            listener()


async def _quietly(call: Any) -> str | None:
    try:
        await call
    except ray.exceptions.RayError as error:
        return failure(error)
    return None


class WorkerPool:
    """A seat is a placement group: a node's cores for all its workers, or one worker's GPU."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: list[WorkerHandle] = []
        self._seats: dict[Any, Device] = {}
        self._is_closed = False

    @property
    def workers(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers if not worker.loss]

    @property
    def node_ids(self) -> set[str]:
        return {device.node.id for device in self._seats.values()}

    def match(self, plan: Plan) -> dict[Place, WorkerHandle]:
        """The workers that `plan` can use, each where it would have the least to load."""
        options = []
        for stage, rank in plan.places:
            layers = plan.layer_set(stage)
            for index, worker in enumerate(self._workers):
                if worker.suits(plan.stages[stage].device):
                    useful = len(layers & worker.layers) * (worker.rank == rank)
                    stays = worker.place == (stage, rank)
                    merit = useful, stays, bool(worker.layers), bool(worker.facts), -index
                    options.append((merit, (stage, rank), worker))
        matched: dict[Place, WorkerHandle] = {}
        for _, place, worker in sorted(options, key=lambda option: option[0], reverse=True):
            if place not in matched and worker not in matched.values():
                matched[place] = worker
        return matched

    async def hire(self, plan: Plan, alone: bool) -> dict[Place, WorkerHandle]:
        """A worker for every place. With `alone`, those that hold other layers go first."""
        matched = self.match(plan)
        if alone:
            for worker in self.workers:
                if worker not in matched.values() and (worker.layers or worker.device.is_gpu):
                    worker.lose("it was dismissed")
            self._free_seats({stage.device.node.id for stage in plan.stages})
        for stage, rank in plan.places:
            if (stage, rank) not in matched:
                device = plan.stages[stage].device
                matched[stage, rank] = self._start(device, await self._seat(device))
        return {place: matched[place] for place in plan.places}

    def settle(self, plan: Plan, staff: Mapping[Place, WorkerHandle]) -> None:
        """Keep the staff of the chain that serves, and the spares that its plan has room for."""
        for (stage, rank), worker in staff.items():
            worker.layers, worker.rank, worker.place = plan.layer_set(stage), rank, (stage, rank)
        wanted = Counter(dict.fromkeys(plan.spare_nodes, self._settings.spares))
        for worker in self.workers:
            if worker not in staff.values():
                worker.layers, worker.place = set(), None
                wanted[worker.node_id] -= 1
                if wanted[worker.node_id] < 0:
                    worker.lose("it was dismissed")
        self._free_seats({worker.node_id for worker in staff.values()})
        for node_id in wanted.elements():
            beside = next(worker for worker in staff.values() if worker.node_id == node_id)
            self._start(beside.device, beside.seat)

    def leave(self, node_id: str, why: str) -> None:
        for worker in self.workers:
            if worker.node_id == node_id:
                worker.lose(why)
        self._free_seats(self.node_ids - {node_id})

    def close(self) -> None:
        self._is_closed = True
        for worker in self.workers:
            worker.lose("the pipeline was closed")
        self._free_seats(())

    def _start(self, device: Device, seat: Any) -> WorkerHandle:
        if self._is_closed:  # While a start or a move was waiting for its seat.
            self._release(seat)
            raise PipelineError("the pipeline was closed")
        self._workers.append(WorkerHandle(device, seat, self._settings))
        return self._workers[-1]

    async def _seat(self, device: Device) -> Any:
        taken = {worker.seat for worker in self.workers if worker.device.is_gpu}
        for seat, held in self._seats.items():
            same = held.node.id == device.node.id and seat not in taken
            if same and startup_plan.bundle_of(held) == startup_plan.bundle_of(device):
                return seat
        self._seats[seat := startup_plan.request(device)] = device
        try:
            if not await asyncio.to_thread(seat.wait, self._settings.stage_timeout):
                raise StageError(startup_plan.why_not_reserved(device), device.node.id)
        except BaseException:
            self._release(seat)
            raise
        return seat

    def _free_seats(self, still_needed: Collection[str]) -> None:
        """An empty seat on a node that is `still_needed` stays, unless it is a GPU."""
        self._workers = self.workers
        for seat, device in list(self._seats.items()):
            is_empty = not any(worker.seat is seat for worker in self._workers)
            if is_empty and (device.is_gpu or device.node.id not in still_needed):
                self._release(seat)

    def _release(self, seat: Any) -> None:
        if self._seats.pop(seat, None) and ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(seat)
