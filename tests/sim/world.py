"""The `Executor` and `Cluster` interfaces over fake machines."""

import asyncio
import itertools
from collections import Counter
from dataclasses import astuple, replace
from functools import partial

from cluster.errors import ModelError, PipelineError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.nodes import GB, Node, Speed
from cluster.runtime.executor.base import StageError
from cluster.runtime.nodes.base import StartupPlan
from cluster.runtime.nodes.versions import UPGRADED
from tests.sim.fake_store import FakeStoreProcess
from tests.sim.fake_worker import FakeChannel, FakeWorker
from tests.sim.network import Gate, Network
from tests.sim.virtual_time import VirtualClock


class Machine:
    def __init__(
        self, random, name, memory_gb, speed=1.0, gpus=0, has_firewall=False, noise=0.0, fixed_s=0.0
    ):
        self._random, own_speed = random, Speed(1e10, 1e12).scaled(speed)
        self.node = Node(name, name, 2, int(memory_gb * GB), own_speed, gpus)
        if gpus:
            self.node = replace(
                self.node, memory_bytes=8 * GB, gpu_memory_bytes=int(memory_gb * GB)
            )
        self.mirror_delay_s = 0
        self.speed, self.has_firewall = speed, has_firewall
        self.gate = Gate()  # Closed while it is cut off, and for good once it has lost power.
        self.has_power, self.is_declared_dead, self.is_draining = True, False, False
        self.slowdown, self.loads_fail, self.is_short_of_memory = 1.0, 0, 0
        self.reservations = []
        self.noise = noise  # Each step and each timing takes up to this share longer.
        self.fixed_s = fixed_s  # For each step, however few its layers.
        self.hidden_slowdown = 1.0  # Of steps, and not of timings.
        self.taken = 0  # Bytes of its memory, by other programs.
        self.is_upgraded = False
        self.delay_s = 0.0  # Of each message to or from it.

    def step_s(self, work_s):
        slowdown = self.slowdown * self.hidden_slowdown * self._noise()
        return (work_s + self.fixed_s) * slowdown / self.speed

    def timed(self):
        speed, slowdown = self.node.speed, self.slowdown
        return Speed(*(rate / slowdown / self._noise() for rate in astuple(speed)))

    def check_code(self):
        if self.is_upgraded:
            raise PipelineError(f"its node {UPGRADED}")

    def _noise(self):
        return 1 + (self.noise and self._random.uniform(0, self.noise))

    def __repr__(self):
        return self.node.id

    def free(self, is_gpu):
        taken = sum(held.amount for held in self.reservations if held.is_gpu == is_gpu)
        return (self.node.gpus if is_gpu else self.node.cores) - taken


class FakeReservation:
    def __init__(self, world, machine, device):
        self._world, self._machine, self.device = world, machine, device
        self.is_gpu = device.is_gpu
        self.amount = device.share if device.is_gpu else device.node.cores

    async def granted(self, timeout_s):
        machine = self._machine
        for _ in range(round(timeout_s / 0.5)):
            await asyncio.sleep(self._world.network.delay_s())
            if machine.gate.is_open and machine.free(self.is_gpu) >= self.amount:
                return machine.reservations.append(self)
            await asyncio.sleep(0.5)
        raise StageError("something else took the planned devices", machine.node.id)

    def release(self):
        if self in self._machine.reservations:
            self._machine.reservations.remove(self)
        for worker in self._world.workers:
            if worker.reservation is self:
                worker.kill()


class World:
    """It is both the executor and the cluster."""

    def __init__(self, random, model, timeout_s):
        self.random, self.model, self.timeout_s = random, model, timeout_s
        self.clock, self.cluster, self.network = VirtualClock(), self, Network(random)
        self.machines, self._workers, self._pids = {}, [], itertools.count(1)
        self.head_errors = 0  # While this is above 0, some questions to the cluster fail.
        self.has_small_pools, self.counts = False, Counter()
        self.has_weights = True
        self.kv_pieces = 1  # Of each handover, which takes longer with more.
        self.trial_steps = Counter()  # How many ranks ran one, by epoch and stage.
        self.on_call = lambda name: None  # Called as each call to a worker leaves.

    @property
    def workers(self):
        """And mirrors."""
        self._workers = [worker for worker in self._workers if worker.is_alive]
        return self._workers

    @property
    def mirrors(self):
        return [worker for worker in self.workers if isinstance(worker, FakeStoreProcess)]

    @property
    def powered(self):
        return [machine for machine in self.machines.values() if machine.has_power]

    def add(self, **traits):
        name = f"node-{len(self.machines)}"
        self.machines[name] = Machine(self.random, name, **traits)
        return self.machines[name]

    def power_off(self, machine, declared_after_s):
        machine.has_power = False
        machine.gate.close()
        doomed = [worker for worker in self.workers if worker.machine is machine]
        for worker in doomed:
            worker.gate.close()

        def declare_dead():
            machine.is_declared_dead, machine.reservations = True, []
            for worker in dict.fromkeys(doomed + self.workers):
                if worker.machine is machine:
                    worker.die("its node died")
                    worker.fail_unanswered()

        self.network.loop.call_later(declared_after_s, declare_dead)
        self.links_changed()

    def links_changed(self):
        """Each stage pings the next, and so finds out within a timeout if it cannot reach it."""

        def check():
            for worker in self.workers:
                for _, session in worker.sessions.items():
                    worker.run(session.check_peers)

        self.network.loop.call_later(self.timeout_s + 1, check)

    def reserve(self, device):
        return FakeReservation(self, self.machines[device.node.id], device)

    def start_worker(self, reservation):
        machine = self.machines[reservation.device.node.id]
        self._workers.append(worker := FakeWorker(self, machine, reservation, next(self._pids)))
        if reservation not in machine.reservations:
            worker.die("its placement group was removed")
        return worker

    def start_store(self, node, kind):
        process = FakeStoreProcess(self, self.machines[node.id], next(self._pids), kind)
        self._workers.append(process)
        if process.machine.is_declared_dead:
            process.die("its node died")
        return process

    def channel(self):
        return FakeChannel()

    async def run_blocking(self, work, *args):
        await asyncio.sleep(self.random.uniform(0, 0.1))
        return work(*args)

    async def first_plan(self, model, settings, replica, report):
        nodes = list(map(self._timed, await self.free_nodes(True)))
        return StartupPlan(plan_pipeline(model.description, nodes, settings), nodes, settings)

    async def fetch_folder(self, model, settings):
        await self._listed()

    def is_private(self, nodes):
        return False

    async def check_weights(self, model, settings):
        if not self.has_weights:
            raise ModelError("no node can load the model")

    async def loss(self):
        await asyncio.Event().wait()

    async def nodes(self, use_gpus):
        return [machine.node for machine in await self._listed()]

    async def free_nodes(self, use_gpus):
        return [
            replace(m.node, gpus=int(m.free(True)), cores=m.node.cores * (m.free(True) >= 1))
            if m.node.gpus
            else replace(m.node, cores=int(m.free(False)))
            for m in await self._listed()
        ]

    async def draining(self):
        return {machine.node.id for machine in await self._listed() if machine.is_draining}

    async def refuse_drain(self, node_ids, why):
        """A simulated drain goes on regardless, as Ray's does."""

    async def survey(self, node, settings, timed):
        await asyncio.sleep(0.5)
        self.machines[node.id].check_code()
        if self.machines[node.id].gate.is_open:
            node = replace(node, memory_bytes=node.memory_bytes - self.machines[node.id].taken)
            return self._timed(node) if timed else replace(node, speed=None)
        await asyncio.sleep(self.timeout_s)
        raise PipelineError(f"node {node.id} could not be surveyed")

    async def door(self, node_id):
        await self._listed()
        return partial(self._knock, self.machines[node_id])

    def _knock(self, machine):
        """It is lost on the way, where other messages are held. Only a full link delays it."""
        answer = self.network.loop.create_future()
        if self.network.reaches(None, machine):
            trip_s = 2 * machine.delay_s
            self.network.loop.call_later(trip_s, lambda: answer.done() or answer.set_result(True))
        return answer

    async def ping(self, node_id):
        answered = asyncio.Event()
        self.network.send(None, self.machines[node_id], answered.set)
        await answered.wait()

    def _timed(self, node):
        return replace(node, speed=self.machines[node.id].timed())

    async def _listed(self):
        await asyncio.sleep(self.random.uniform(0, 0.01))
        if self.head_errors and self.random.random() < 0.3:
            raise PipelineError("Ray's head did not answer")
        return [machine for machine in self.machines.values() if not machine.is_declared_dead]
