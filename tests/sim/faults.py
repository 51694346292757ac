"""What can go wrong, and what operators do meanwhile. Each method of `KINDS` is one event."""

import asyncio
import contextlib
import itertools
import logging

from cluster.errors import StagecoachError
from tests.sim.toy_model import LAYERS

logger = logging.getLogger("stagecoach.sim")

# By how often each is drawn.
KINDS = {
    "kill_worker": 5, "freeze_worker": 3, "lose_node": 2, "cut_off_node": 2, "cut_link": 3,
    "split_network": 2, "delay_and_repeat_messages": 3, "slow_node": 2, "fail_loads": 2,
    "run_out_of_memory": 1, "fail_head_calls": 1, "step_wall_clock": 1, "join_node": 3,
    "preempt_node": 1, "drain_node": 2, "repartition": 5, "kill_mirror": 2, "slow_mirror": 2,
    "slow_steps_only": 1, "hang_step": 0.3,
}  # fmt: skip
_MOST_MACHINES = 5


def inject_one(faults, odds, random):
    """Returns the kind of fault."""
    while True:
        [kind] = random.choices(list(odds), list(odds.values()))
        if target := getattr(faults, kind)():
            logger.info("FAULT %s: %s", kind, target)
            return kind


class Faults:
    """A method returns what it hit, or None if there was nothing to hit."""

    def __init__(self, world, pipeline, new_machine):
        self._world, self._pipeline, self._new_machine = world, pipeline, new_machine
        self._random, self._loop = world.random, asyncio.get_running_loop()
        self._repairs, self._commands = [], []

    def inject(self):
        return inject_one(self, KINDS, self._random)

    async def stop(self):
        """Repair whatever can be, and give the cluster enough room again."""
        for repair in self._repairs[:]:
            repair()
        self._world.add(**self._new_machine() | {"memory_gb": 8})
        await asyncio.gather(*self._commands)

    def kill_worker(self):
        workers = [worker for worker in self._world.workers if worker not in self._world.mirrors]
        if worker := self._random.choice(workers or [None]):
            worker.die()
        return worker and f"pid {worker.pid} on {worker.machine}"

    def kill_mirror(self):
        if mirror := self._random.choice(self._world.mirrors or [None]):
            mirror.die()
        return mirror and f"pid {mirror.pid} on {mirror.machine}"

    def slow_mirror(self):
        return self._raise_for_a_while(self._machine(), "mirror_delay_s", 2, longest_s=20)

    def freeze_worker(self):
        """Or a mirror."""
        if (worker := self._worker()) and self._random.random() < 0.3:
            worker.gate.close()  # For good.
            self._world.links_changed()
        elif worker:
            self._close_for_a_while(worker.gate)
        return worker and f"pid {worker.pid} on {worker.machine}"

    def hang_step(self):
        """One at a time, since each takes minutes to notice."""
        if any(worker.hangs for worker in self._world.workers):
            return None
        worker = self._random.choice(self._pipeline.chain.ranks).client
        worker.hangs = True
        return f"pid {worker.pid} on {worker.machine}"

    def lose_node(self):
        if machine := self._machine():
            self._world.power_off(machine, self._random.uniform(0, 15))
        return machine

    def cut_off_node(self):
        if machine := self._machine():
            self._close_for_a_while(machine.gate)
        return machine

    def cut_link(self):
        sessions = [s for worker in self._world.workers for _, s in worker.sessions.items()]
        if not (links := [c for s in sessions for c in s.connections if not c.is_cut]):
            return None
        self._random.choice(links).cut(self._random.choice([0, self._world.timeout_s]))
        return "a TCP connection"

    def split_network(self):
        if len(self._world.powered) < 2:
            return None
        pair = self._random.sample(self._world.powered, 2)
        self._close_for_a_while(self._world.network.route(*pair))
        return pair

    def delay_and_repeat_messages(self):
        return self._raise_for_a_while(self._world.network, "unruly") and "everywhere"

    def slow_node(self):
        return self._raise_for_a_while(self._machine(), "slowdown", 3, longest_s=40)

    def slow_steps_only(self):
        """A timing of the node shows nothing wrong."""
        return self._raise_for_a_while(self._machine(), "hidden_slowdown", 2, longest_s=40)

    def fail_loads(self):
        return self._raise_for_a_while(self._machine(), "loads_fail")

    def run_out_of_memory(self):
        return self._raise_for_a_while(self._machine(), "is_short_of_memory", longest_s=2)

    def fail_head_calls(self):
        return self._raise_for_a_while(self._world, "head_errors") and "the head"

    def step_wall_clock(self):
        self._world.clock.wall_offset_s += (step_s := self._random.choice([-3600, -1, 3600]))
        return step_s

    def join_node(self):
        has_room = len(self._world.powered) < _MOST_MACHINES
        return self._world.add(**self._new_machine()) if has_room else None

    def preempt_node(self):
        """As a spot instance goes: with notice."""
        if machine := self._machine():
            machine.is_draining = True
            self._for_a_while(lambda: machine.has_power and self._world.power_off(machine, 1))
        return machine

    def drain_node(self):
        async def drain_and_undo(name):
            await self._pipeline.drain(name)
            await asyncio.sleep(self._random.uniform(0, 10))
            await self._pipeline.drain(name, undo=True)

        if machine := self._machine():
            self._command(drain_and_undo(machine.node.id))
        return machine

    def repartition(self):
        cuts = sorted(self._random.sample(range(1, LAYERS), self._random.randint(0, 2)))
        layers = [end - start for start, end in itertools.pairwise([0, *cuts, LAYERS])]
        others = {"stages": 2, "placement": "v"}, {"stages": 2, "tp": 2}, {"tp": 1}
        split = self._random.choice([{"layers": layers, "tp": 1}] * 5 + [*others])
        self._command(self._pipeline.repartition(split))
        return split

    def _worker(self):
        return self._random.choice(self._world.workers or [None])

    def _machine(self):
        """More often one that is in use. Machines that are lost are soon replaced."""
        if len(self._world.powered) < 2:
            return None
        busy = [worker.machine for worker in self._world.workers if worker.machine.has_power]
        return self._random.choice(self._world.powered + busy)

    def _command(self, command):
        async def run():
            with contextlib.suppress(StagecoachError):  # An operator would be told why.
                await command

        self._commands.append(asyncio.create_task(run()))

    def _for_a_while(self, repair, longest_s=8):
        """Some faults end before a heartbeat times out, and others after."""

        def once():
            if once in self._repairs:
                self._repairs.remove(once)
                repair()

        self._repairs.append(once)
        self._loop.call_later(self._random.uniform(0, longest_s), once)

    def _close_for_a_while(self, gate):
        gate.close()
        self._world.links_changed()
        self._for_a_while(gate.open)

    def _raise_for_a_while(self, target, name, by=1, longest_s=8):
        if target:
            setattr(target, name, getattr(target, name) + by)
            self._for_a_while(lambda: setattr(target, name, getattr(target, name) - by), longest_s)
        return target
