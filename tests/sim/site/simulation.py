"""One seed's site: form a cluster, inject faults while every machine streams, and check it."""

import asyncio
import functools
import random
from collections import Counter

from cluster.config import load_settings
from cluster.runtime.membership.roster import Listing, Roster, Secrets
from cluster.runtime.model_info import ModelInfo
from tests.sim.site.computer import Computer
from tests.sim.site.faults import Faults
from tests.sim.site.rays import LISTING, ROUTE
from tests.sim.site.wires import Wires
from tests.sim.toy_model import SOURCE, ToyModel

_SETTLE_S = 400  # Of virtual time. Two stages that cannot reach each other take several timeouts.
_STEADY_S = 30  # Longer than any of the daemons' waits.
_PAUSE_ODDS = 0.05


class Site:
    """Its timeouts are the defaults, but that no request gives up."""

    def __init__(self, seed, count=None):
        self.random = draw = random.Random(seed)
        self.model = ToyModel(1000, draw.random() < 0.2, draw.random() < 0.2)
        self.info = ModelInfo(SOURCE, self.model.description)
        given = {"stages": draw.choice([None, None, 2]), "spares": draw.randint(0, 1)}
        self.settings = load_settings("toy", max_num_seqs=8, recovery_wait=1e6, **given).pipeline
        self.wires, self.computers, self.rays, self.counts = Wires(draw), [], {}, Counter()
        self.faults, self._count = Faults(self), count or draw.randint(2, 4)

    @property
    def running(self):
        return [computer for computer in self.computers if computer.daemon]

    @property
    def members(self):
        truth = self.truth()
        return [computer for computer in self.computers if truth.is_member(computer.name)]

    def truth(self):
        """What the rosters would say if every machine were believed."""
        return functools.reduce(Roster.merged, (computer.disk for computer in self.computers))

    def at(self, host):
        return next((computer for computer in self.computers if computer.host == host), None)

    def new_secrets(self, excluded):
        return Secrets(f"{self.random.getrandbits(32):x}", "", "", "", excluded)

    def listing(self, name, route, origin):
        return Listing(name, name, route, {}, b"", origin, True, self.wires.loop.time(), 0)

    def join(self, host=None):
        """With no `host`, it is `up` and `serve`."""
        # The model takes 3 GB. Slow steps make a fault cheap, and keep a stream open for longer.
        traits = {"memory_gb": self.random.choice([2.5, 5, 8]), "speed": 0.3}
        computer = Computer(self, f"m{len(self.computers)}", traits)
        if host:
            node = host.daemon.node
            node.update(node.roster.with_admitted(computer.member))
            computer.disk = node.roster
        else:
            secrets = self.new_secrets(frozenset())
            roster = Roster(secrets, {computer.name: computer.member}, frozenset([secrets.pin]))
            computer.disk = roster.with_listing(self.listing(LISTING, ROUTE, computer.name))
        self.computers.append(computer)
        computer.boot()
        return computer

    def rewired(self):
        self.wires.rewired()
        for ray in self.rays.values():
            ray.rewired()

    async def start(self):
        first = self.join()
        await asyncio.sleep(1)
        for _ in range(self._count - 1):
            self.join(first)
        await self.until_all_serve("at the start")

    async def run(self, faults):
        draw = self.random
        await self.start()
        for _ in range(faults):
            self.counts.update(["faults", self.faults.inject()])
            if draw.random() < _PAUSE_ODDS:  # The next fault would hide a stall or a flap.
                await self._check_while_faults_last()
                await self.settle()
            await asyncio.sleep(draw.expovariate(1 / draw.choice([1, 8])))
        await self.settle()
        return await self.close()

    async def settle(self):
        self.faults.repair()
        await self._until(self._what_differs, "it is not one cluster after the faults stop")
        await self.until_all_serve("after the faults stop")
        await self._check_steady("after the faults stop")
        assert not (why := self._what_differs()), f"it does not stay one cluster: {why}"
        roster = self._cluster()[0].disk
        for remover, victim in self.faults.removals:
            assert not (roster.is_member(remover) and roster.is_member(victim)), "a removal is lost"
        assert not roster.are_secrets_stale, "a removed machine knows the secrets"
        self.faults.settled()

    async def until_all_serve(self, when):
        """Each finishes the stream that it has, and then another."""
        fronts = {computer: computer.daemon.front for computer in self.running}
        before = {computer: front.counts["streams finished"] for computer, front in fronts.items()}

        def waiting():
            return [
                f"{computer}: {front.engines.status().detail}"
                for computer, front in fronts.items()
                if computer.daemon and front.counts["streams finished"] < before[computer] + 2
            ]

        await self._until(waiting, f"a stream does not go on {when}")

    async def close(self):
        for computer in self.running:
            computer.stop(has_power=True)
        await asyncio.sleep(1)
        assert len(tasks := asyncio.all_tasks()) == 2, f"a task outlives its process: {tasks}"
        return self.counts + Counter({"virtual seconds": round(self.wires.loop.time())})

    async def _check_while_faults_last(self):
        """Every side serves, and keeps its head, however the network is cut."""
        self.faults.hold()
        if not any(computer.rays_fail for computer in self.running):
            self.counts["checks while faults last"] += 1
            await asyncio.sleep(_STEADY_S)
            await self.until_all_serve("while the faults last")
            await self._check_steady("while the faults last")

    async def _check_steady(self, when):
        def terms():
            return [computer.daemon.node.term for computer in self.running], self.counts["terms"]

        before = terms()
        await asyncio.sleep(_STEADY_S)
        assert terms() == before, f"heads flap {when}"

    def _cluster(self):
        """A machine whose only host was removed runs on by itself.

        One that has heard of its removal stays out, even if its remover was removed before it could
        tell the others.
        """
        roster = self.members[0].disk
        return [one for one in self.computers if roster.is_member(one.name) and not one.is_out]

    def _what_differs(self):
        cluster = self._cluster()
        if absent := [computer for computer in cluster if not computer.daemon]:
            return f"{absent} do not run"
        first, *others = nodes = [computer.daemon.node for computer in cluster]
        if any(node.roster != first.roster for node in others):
            return "their rosters differ"
        if any(node.term != first.term or not node.presence.has_ray for node in nodes):
            return f"their terms are {[node.term for node in nodes]}"
        if (ray := self.rays.get(first.term)) and set(ray.machines) != set(cluster):
            return f"its Ray has {list(ray.machines)}"
        return "" if first.head and LISTING in first.head.servers else "its head serves nothing"

    async def _until(self, obstacle, failure):
        for _ in range(_SETTLE_S):
            if not obstacle():
                return
            await asyncio.sleep(1)
        raise AssertionError(f"{failure} ({obstacle()})")
