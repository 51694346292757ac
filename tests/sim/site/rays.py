"""One term's Ray, as a `World` of the members that have joined it, and its engine."""

import asyncio
import contextlib
import itertools
from dataclasses import replace

from cluster.errors import PipelineError
from cluster.runtime.membership.presence import ServerNote
from cluster.runtime.pipeline import Pipeline
from serving.engines.messages import Hello
from serving.engines.port import EnginePort
from tests.sim.site.wires import Listener, spawn
from tests.sim.toy_model import SOURCE
from tests.sim.world import World

LISTING, ROUTE = "model", "/"


class Ray:
    def __init__(self, site, head):
        self._site, self.head, self._closed = site, head, {}
        self.world = World(site.random, site.model, site.settings.cluster.stage_timeout)
        self.machines = {}  # By computer.
        self.engine = None

    def join(self, computer):
        self.machines[computer] = machine = self.world.add(**computer.traits)
        machine.node = replace(machine.node, address=computer.host)
        self.rewired()

    def leave(self, computer):
        if machine := self.machines.pop(computer, None):
            self.world.power_off(machine, self._site.random.uniform(0, 60))

    def rewired(self):
        reaches, machines = self._site.wires.reaches, self.machines.items()
        gates = [machine.gate for computer, machine in machines if not reaches(computer, self.head)]
        for (a, near), (b, far) in itertools.combinations(machines, 2):
            gates += [self.world.network.route(near, far)] * (not reaches(a, b))
        before, self._closed = self._closed, dict.fromkeys(gates)
        for gate in self._closed:
            if gate not in before:
                gate.close()
        for gate in before:
            if gate not in self._closed:
                gate.open()
        self.world.links_changed()

    async def serve(self, node):
        """The runner's and Serve's part: it tells of the engine, and replaces one that dies."""
        term, draw = node.term, self._site.random

        def tell(note):
            if node.term == term:
                node.tell_server(LISTING, note)

        while LISTING not in node.roster.listings:
            await node.changed()
        while True:
            tell(ServerNote(ROUTE, "recovering"))
            await asyncio.sleep(draw.uniform(0.5, 4))
            self.engine = engine = Engine(self._site, self, node.roster.served.get(LISTING))
            try:
                while engine.is_alive:
                    tell(engine.note())
                    await asyncio.sleep(1)
            finally:
                engine.die()


class Engine:
    def __init__(self, site, ray, length):
        settings = site.settings.updated(max_model_len=length)
        self.pipeline, self.is_alive = Pipeline(site.info, settings, ray.world), True
        self._port, self._counts = next(site.wires.ports), site.counts
        port = EnginePort(self.pipeline, Hello(ROUTE, SOURCE, None, site.model.vocab_size, None))
        self._listener = Listener(site.wires, ray.head, self._port, port.serve)
        self._starting = spawn(self._start())

    def note(self):
        status, is_busy = self.pipeline.status(), bool(self.pipeline.scheduler.running)
        assert status.state != "failed", status.detail
        ports, length = {0: self._port}, status.max_model_len
        return ServerNote(ROUTE, status.state, "", ports, max_model_len=length, is_busy=is_busy)

    def die(self):
        """With no last words."""
        if self.is_alive:
            self.is_alive = False
            self._listener.close()
            self._starting.cancel()
            self.pipeline.close()
            events = self.pipeline._status.counts
            self._counts.update(engines=1, recoveries=events["recovered"], moves=events["moved"])
            self._counts["machines kept on their return"] += events["returned"]

    async def _start(self):
        with contextlib.suppress(PipelineError):  # `note` finds that it has failed.
            await self.pipeline.start(resumes=True)
