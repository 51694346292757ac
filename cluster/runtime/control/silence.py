"""Notice within seconds that a machine has gone silent, and notice when it answers again.

Only the machine's kernel is asked, so a busy or frozen process never looks like this. Its
processes count as lost meanwhile, but are not killed until others have taken their place.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from functools import partial

from cluster.errors import PipelineError
from cluster.runtime.executor.worker_handle import ProcessHandle
from cluster.runtime.nodes.base import Cluster, Knock
from cluster.runtime.nodes.registry import NodeRegistry

# Ticks are counted, not seconds, so that a stall here is not blamed on a node.
_TICK_S, _QUIET_TICKS, _KNOCK_TICKS = 0.25, 8, 40


class _Pulse:
    """It knocks at every tick, and any answer counts, however late.

    On a link that is saturated, answers then keep coming, even if each takes seconds.
    """

    def __init__(self, cluster: Cluster, node_id: str) -> None:
        self._ticks = self._heard_at = self._trip_ticks = 0
        self._knock: Knock | None = None
        self._knocks: dict[int, asyncio.Future[bool]] = {}  # By tick.
        self._finding = asyncio.create_task(self._find_door(cluster, node_id))

    @property
    def is_silent(self) -> bool:
        return self._ticks - self._heard_at > _QUIET_TICKS + self._trip_ticks

    def tick(self) -> None:
        if self._knock:
            self._ticks += 1
            self._end_knocks(self._ticks - _KNOCK_TICKS)
            self._knocks[self._ticks] = knock = asyncio.ensure_future(self._knock())
            knock.add_done_callback(partial(self._on_answer, self._ticks))

    def hear(self) -> None:
        self._heard_at = self._ticks

    def close(self) -> None:
        self._finding.cancel()
        self._end_knocks(self._ticks)

    async def _find_door(self, cluster: Cluster, node_id: str) -> None:
        while True:
            with contextlib.suppress(PipelineError):
                self._knock = await cluster.door(node_id)
                return
            await asyncio.sleep(1)

    def _on_answer(self, tick: int, knock: asyncio.Future[bool]) -> None:
        if self._knocks.pop(tick, None) and not knock.cancelled() and knock.result():
            self.hear()
            self._trip_ticks = self._ticks - tick
            self._end_knocks(tick)

    def _end_knocks(self, last_tick: int) -> None:
        for tick in [tick for tick in self._knocks if tick <= last_tick]:
            self._knocks.pop(tick).cancel()


class Silence:
    def __init__(self, cluster: Cluster, registry: NodeRegistry) -> None:
        self._cluster, self._registry = cluster, registry
        self._pulses: dict[str, _Pulse] = {}
        self.away: list[ProcessHandle] = []  # They may yet come back.

    async def watch(
        self, needed: Callable[[], set[str]], processes: Callable[[], Iterable[ProcessHandle]]
    ) -> None:
        """Watch the `needed` nodes, and any silent one until it returns or is declared dead."""
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                listed = {node.id for node in self._registry.listed}
                self._follow(needed() | (self._registry.cut_off & listed))
                self._tick([*processes(), *self.away])
        finally:
            self._follow(())

    def give_up(self) -> None:
        for process in self.away:
            if process.loss:
                process.lose(process.loss)
        self.away = []

    def _follow(self, node_ids: Collection[str]) -> None:
        for node_id in [node_id for node_id in self._pulses if node_id not in node_ids]:
            self._pulses.pop(node_id).close()
        for node_id in sorted(node_ids - self._pulses.keys()):
            self._pulses[node_id] = _Pulse(self._cluster, node_id)

    def _tick(self, processes: list[ProcessHandle]) -> None:
        for process in processes:
            if process.was_heard and (pulse := self._pulses.get(process.node_id)):
                pulse.hear()
            process.was_heard = False
        for pulse in self._pulses.values():
            pulse.tick()
        silent = {node_id for node_id, pulse in self._pulses.items() if pulse.is_silent}
        for process in processes:
            process.set_cut_off(process.node_id in silent)
        self.away = [process for process in dict.fromkeys(processes) if process.is_away]
        # Until its processes have answered too, a node would be given others beside them.
        self._registry.cut_off = silent | {process.node_id for process in self.away}
