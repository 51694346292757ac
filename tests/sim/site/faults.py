"""What can happen to a site, and what its owner does meanwhile. Each of `KINDS` is a method."""

import asyncio
import itertools

from cluster.runtime.membership import view
from tests.sim.faults import inject_one
from tests.sim.site.rays import LISTING
from tests.sim.site.wires import spawn

# By how often each is drawn.
KINDS = {
    "head_loses_power": 4, "member_loses_power": 3, "all_lose_power": 1, "daemon_restarts": 1,
    "engine_dies": 3, "ray_dies": 2, "ray_fails_to_start": 1, "stage_dies": 1,
    "machine_is_unplugged": 4, "network_splits": 4, "one_route_is_cut": 4, "network_lags": 1,
    "address_changes": 1, "down": 3, "removal": 1, "join": 2, "serve_or_stop": 2,
}  # fmt: skip
_MOST_MEMBERS = 5


class Faults:
    """A method returns what it hit, or None if there was nothing to hit."""

    def __init__(self, site):
        self._site, self._random, self._repairs = site, site.random, {}
        self.removals = []  # Who removed whom.
        self._has_moved = False

    def inject(self):
        return inject_one(self, KINDS, self._random)

    def hold(self):
        """Nothing more is repaired, until `repair`."""
        for timer in self._repairs.values():
            timer.cancel()

    def repair(self):
        self.hold()
        for repair in list(self._repairs):
            repair()

    def settled(self):
        self._has_moved = False

    def head_loses_power(self):
        return self._power_off(self._one(c for c in self._site.running if c.daemon.node.is_head))

    def member_loses_power(self):
        return self._power_off(self._one(self._site.running))

    def all_lose_power(self):
        return list(map(self._power_off, self._site.running))

    def daemon_restarts(self):
        return self._power_off(self._one(self._site.running), keeps_power=True, longest_s=3)

    def address_changes(self):
        """One at a time. Two that both move cannot find each other."""
        if self._has_moved or not (computer := self._power_off(self._one(self._site.running))):
            return None
        computer.host, self._has_moved = f"{computer}.{next(self._site.wires.ports)}", True
        return computer

    def engine_dies(self):
        if ray := self._one(r for r in self._site.rays.values() if r.engine and r.engine.is_alive):
            ray.engine.die()
        return ray and ray.head

    def stage_dies(self):
        if worker := self._one(w for ray in self._site.rays.values() for w in ray.world.workers):
            worker.die()
        return worker and worker.machine.node.address

    def ray_dies(self):
        if computer := self._one(self._site.running):
            computer.daemon.duties.crash.set()
        return computer

    def ray_fails_to_start(self):
        if computer := self.ray_dies():
            self._raise_for_a_while(computer, "rays_fail", 1)
        return computer

    def machine_is_unplugged(self):
        return self.cut([computer]) if (computer := self._one(self._site.running)) else None

    def network_splits(self):
        computers = self._site.members
        return self.cut(self._random.sample(computers, len(computers) // 2))

    def one_route_is_cut(self):
        if len(computers := self._site.members) < 2:
            return None
        one, other = self._random.sample(computers, 2)
        return self.cut([one], [other]), other

    def network_lags(self):
        self._raise_for_a_while(self._site.wires, "lag_s", 0.5)
        return "everywhere"

    def down(self):
        """With `--force`, since the engine's own simulation has drains. It joins again later."""
        if computer := self._one(self._site.running):
            daemon = computer.daemon
            spawn(daemon.desk.on_depart(view.Depart("it ran `stagecoach down`"), None))

            def join_again():
                if computer.daemon is daemon:
                    computer.stop(has_power=True)
                computer.boot()

            self._for_a_while(join_again)
        return computer

    def removal(self):
        """By a machine that may be cut off, or may not know of every member."""
        members = self._site.members
        if len(members) < 3 or not (remover := self._one(c for c in members if c.daemon)):
            return None
        node = remover.daemon.node
        if victim := self._one(m.id for m in node.roster.in_order if m.id != node.me):
            node.update(node.roster.with_removed(victim))
            self.removals.append((node.me, victim))
        return victim and f"{victim} by {remover}"

    def join(self):
        """Through a machine that may not have heard of a removal."""
        if len(self._site.members) >= _MOST_MEMBERS or self._has_moved:
            return None
        hosts = (c for c in self._site.running if not c.daemon.node.roster.are_secrets_stale)
        return (host := self._one(hosts)) and f"{self._site.join(host)} through {host}"

    def serve_or_stop(self):
        """Of another model, which only the rosters know of."""
        if computer := self._one(self._site.running):
            node = computer.daemon.node
            if other := self._one(id_ for id_ in node.roster.listings if id_ != LISTING):
                node.update(node.roster.with_stopped(other, 0))
            else:
                name = f"other-{next(self._site.wires.ports)}"
                node.update(node.roster.with_listing(self._site.listing(name, "/other", node.me)))
        return computer

    def _one(self, choices):
        return self._random.choice(list(choices) or [None])

    def _power_off(self, computer, keeps_power=False, longest_s=None):
        if computer:
            computer.stop(keeps_power)
            self._for_a_while(computer.boot, longest_s)
        return computer

    def cut(self, side, others=None):
        site = self._site
        others = others or [computer for computer in site.computers if computer not in side]
        pairs = list(map(frozenset, itertools.product(side, others)))

        def change(how):
            how(pairs)
            site.rewired()

        change(site.wires.cuts.update)
        self._for_a_while(lambda: change(site.wires.cuts.subtract))
        return side

    def _raise_for_a_while(self, target, name, by):
        setattr(target, name, getattr(target, name) + by)
        self._for_a_while(lambda: setattr(target, name, getattr(target, name) - by))

    def _for_a_while(self, repair, longest_s=None):
        """Some end before anyone has noticed, and others after a new head has begun to serve."""

        def once():
            del self._repairs[once]
            repair()

        seconds = self._random.uniform(0, longest_s or self._random.choice([8, 8, 40]))
        self._repairs[once] = asyncio.get_running_loop().call_later(seconds, once)
