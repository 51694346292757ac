"""TCP between the machines of a site, for daemons and fronts."""

import asyncio
import itertools
from collections import Counter, deque

from cluster.errors import PipelineError

_RESET = object()
_CONNECT_S = 2


def spawn(work):
    """An exception fails the run at once."""

    def check(task):
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler({"message": "", "exception": error})

    (task := asyncio.create_task(work)).add_done_callback(check)
    return task


class End:
    """Messages wait while the route is cut. After `patience_s` of that, this end gives up."""

    def __init__(self, wires, computer, patience_s):
        self._wires, self.computer, self._patience_s = wires, computer, patience_s
        self._inbox, self._outbox, self._timer = asyncio.Queue(), deque(), None
        self.far, self.is_closed = None, False

    def send(self, message):
        if not self.is_closed:
            self._outbox.append(message)
            self._wires.later(self._flush)

    async def receive(self):
        if self.is_closed or (message := await self._inbox.get()) is _RESET:
            self.close()
            raise PipelineError("the connection has ended")
        return message

    def close(self):
        """What has not left yet is lost."""
        if not self.is_closed:
            self._outbox.clear()
            self.send(_RESET)
            self._inbox.put_nowait(_RESET)
            self.is_closed = True

    def on_rewiring(self):
        if not self._wires.reaches(self.computer, self.far.computer):
            patience_s = self._patience_s + self._wires.random.random()
            self._timer = self._timer or self._wires.loop.call_later(patience_s, self.close)
            return
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._wires.later(self._flush)

    def _flush(self):
        while self._outbox and self._wires.reaches(self.computer, self.far.computer):
            self.far._inbox.put_nowait(self._outbox.popleft())


class Listener:
    def __init__(self, wires, computer, port, attend):
        self._ports, self._port, self._attend = wires.listeners, (computer, port), attend
        self._ports[self._port], self._callers = self, {}

    def accept(self, end):
        self._callers[end] = task = spawn(self._attend(end))
        task.add_done_callback(lambda _: self._callers.pop(end) and end.close())

    def close(self):
        if self._ports.get(self._port) is self:
            del self._ports[self._port]
        for end, task in self._callers.items():
            end.close()
            task.cancel()


class Wires:
    def __init__(self, random):
        self.random, self.loop, self.ports = random, asyncio.get_running_loop(), itertools.count(2)
        self.listeners, self.cuts, self._ends = {}, Counter(), []
        self.lag_s = 0  # Each message takes up to this much longer.

    def reaches(self, a, b):
        return a.has_power and b.has_power and (a is b or not self.cuts[frozenset((a, b))])

    def later(self, call):
        self.loop.call_later(self.random.uniform(0, 0.004 + self.lag_s), call)

    def rewired(self):
        self._ends = [end for end in self._ends if not (end.is_closed and end.far.is_closed)]
        for end in self._ends:
            end.on_rewiring()

    async def connect(self, caller, callee, port, patience_s):
        """`callee` is None if no machine has the address."""
        await asyncio.sleep(self.random.uniform(0, 0.01))
        for _ in range(_CONNECT_S):
            if callee and self.reaches(caller, callee):
                break
            await asyncio.sleep(1)
        else:
            raise PipelineError("it is silent")
        if not (listener := self.listeners.get((callee, port))):
            raise PipelineError("nothing listens there")
        near, far = ends = End(self, caller, patience_s), End(self, callee, patience_s)
        near.far, far.far = far, near
        self._ends += ends
        listener.accept(far)
        return near
