"""Messages between the engine and the nodes. None is lost, but any may be held, late or repeated.

The engine's own machine, which never fails, is None.
"""

import asyncio
from collections import defaultdict


class Gate:
    """Holds back calls while it is closed, as a frozen process or a broken route does."""

    def __init__(self):
        self._closed, self._held = 0, []

    @property
    def is_open(self):
        return not self._closed

    def run(self, call, *args):
        if self._closed:
            self._held.append((call, args))
        else:
            call(*args)

    def close(self):
        self._closed += 1

    def open(self):
        self._closed -= 1
        held, self._held = self._held, []
        for call, args in held:
            self.run(call, *args)


class Network:
    def __init__(self, random):
        self._random, self.loop = random, asyncio.get_running_loop()
        self._routes = defaultdict(Gate)
        self.unruly = 0  # While this is above 0, some messages come late or twice.

    def route(self, a, b):
        return self._routes[frozenset((a, b))]

    def gates(self, a, b):
        ends = [machine.gate for machine in (a, b) if machine]
        return [] if a is b else [*ends, self.route(a, b)]

    def reaches(self, a, b):
        return all(gate.is_open for gate in self.gates(a, b))

    def delay_s(self):
        is_late = self.unruly and self._random.random() < 0.2
        return self._random.uniform(0, 3 if is_late else 0.004)

    def send(self, a, b, deliver, *args, may_repeat=False):
        """As a Ray call travels: in no order and, if Ray may retry it, perhaps twice."""
        slow_s = sum(end.delay_s for end in (a, b) if end and a is not b)
        for _ in range(1 + (may_repeat and self.unruly and self._random.random() < 0.3)):
            self.loop.call_later(self.delay_s() + slow_s, self._arrive, a, b, deliver, args)

    def _arrive(self, a, b, deliver, args):
        for gate in self.gates(a, b):
            if not gate.is_open:
                return gate.run(self._arrive, a, b, deliver, args)
        return deliver(*args)


class Connection:
    """TCP: in order and exactly once, until it is cut. Each end then hears of that."""

    def __init__(self, network, sender, receiver, on_message, *on_break):
        self._network, self._ends = network, (sender, receiver)
        self._on_message, self._on_break = on_message, on_break
        self._queue, self.is_cut = [], False

    def send(self, message):
        self._queue.append(message)
        self._network.send(*self._ends, self._deliver_oldest)

    def cut(self, noticed_after_s=0.0):
        if not self.is_cut:
            self.is_cut = True
            for on_break in self._on_break:
                self._network.loop.call_later(noticed_after_s + self._network.delay_s(), on_break)

    def _deliver_oldest(self):
        message = self._queue.pop(0)
        if not self.is_cut:
            self._on_message(message)
