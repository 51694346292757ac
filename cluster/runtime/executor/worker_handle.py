"""The control plane's record of one worker or store, kept current by heartbeats."""

import asyncio
from collections.abc import Callable

from cluster.config.parts import ClusterSettings
from cluster.plan.devices import Device
from cluster.plan.nodes import Node
from cluster.plan.plan import Place
from cluster.runtime.executor.base import Executor, Reservation
from cluster.runtime.transport.calls import AskHeartbeat, Prepare
from cluster.runtime.transport.messages import Heartbeat, Progress, SavedTrace, WorkerInfo
from cluster.runtime.transport.peer import Peer, WorkerError

_HEARTBEAT_S = 1.0
_TICK_S, _ASK_AGAIN_S = 0.25, 0.01


class ProcessHandle:
    def __init__(
        self, client: Peer, node: Node, settings: ClusterSettings, prepare: Prepare | None = None
    ) -> None:
        self.client, self.node, self._settings = client, node, settings
        self.info: WorkerInfo | None = None  # None until it is prepared.
        self.heartbeat = Heartbeat(Progress(), {})
        self.was_heard = False  # Each heartbeat sets it.
        self._end: str | None = None  # Why it is gone for good, if it is.
        self._is_cut_off = self._is_unheard = False  # Its machine now, and itself since then.
        self.listeners: list[Callable[[], None]] = []  # Called at each heartbeat, and at its loss.
        self._next_loss: asyncio.Future[Heartbeat | None] = asyncio.Future()
        self.prepared = asyncio.create_task(self._prepare(prepare or Prepare()))
        self._watching = asyncio.create_task(self._watch())

    @property
    def loss(self) -> str | None:
        """Why it cannot be used, if it cannot. Only one that `is_away` ever comes back."""
        return self._end or ("its machine does not answer" if self._is_unheard else None)

    @property
    def is_away(self) -> bool:
        return self._is_unheard and not self._end

    @property
    def is_gone(self) -> bool:
        return bool(self._end)

    @property
    def node_id(self) -> str:
        return self.node.id

    @property
    def pid(self) -> int | None:
        return self.info.pid if self.info else None

    @property
    def _timeout_s(self) -> float:
        """Longer while the process is starting, which a busy node can be slow to do."""
        return self._settings.stage_timeout + (0 if self.info else self._settings.node_wait)

    async def check(self) -> None:
        """Waits until it answers a new heartbeat, or is found to be lost.

        Ray retries a call that a death cuts off only after up to a second, but fails a later one
        at once. So this asks again meanwhile.
        """
        calls: list[asyncio.Task[Heartbeat | None]] = []
        try:
            while not (self.loss or any(call.done() for call in calls)):
                calls.append(asyncio.create_task(self._ask(0)))
                wait_s, waited = _ASK_AGAIN_S * 2 ** len(calls), [*calls, self._next_loss]
                await asyncio.wait(waited, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for call in calls:
                call.cancel()

    def lose(self, why: str) -> None:
        """Kills it too, so that a frozen worker cannot wake up later."""
        if self._end:
            return
        self._end = why
        self.prepared.cancel()
        self._watching.cancel()
        self.client.kill()
        self._on_loss()

    def set_cut_off(self, is_cut_off: bool) -> None:
        """It is then away until its next heartbeat, and its timeout does not run meanwhile."""
        self._is_cut_off = is_cut_off
        if is_cut_off and not self.loss:
            self._is_unheard = True
            self._on_loss()

    def _on_loss(self) -> None:
        self._next_loss.set_result(None)
        self._next_loss = asyncio.Future()
        self._notify()

    async def _prepare(self, call: Prepare) -> None:
        try:
            self.info = await self.client.call(call)
        except WorkerError as error:
            self.lose(str(error))

    async def _ask(self, wait_s: float) -> Heartbeat | None:
        try:
            return await self.client.call(AskHeartbeat(wait_s))
        except WorkerError as error:
            self.lose(str(error))
            return None

    async def _watch(self) -> None:
        while heartbeat := await self._next_heartbeat():
            self.heartbeat, self.was_heard = heartbeat, True
            self._is_unheard = False
            self._notify()

    async def _next_heartbeat(self) -> Heartbeat | None:
        call = asyncio.create_task(self._ask(_HEARTBEAT_S))
        try:
            # Ticks are counted, not seconds, so that a stall here is not blamed on the worker.
            await asyncio.wait([call], timeout=_HEARTBEAT_S + _TICK_S)
            late_s = 0.0
            while not call.done() and late_s < self._timeout_s:
                is_starting = not self.info
                await asyncio.wait([call], timeout=_TICK_S)
                # If it has just started, this heartbeat has only now begun its wait.
                late_s = -_HEARTBEAT_S if is_starting and self.info else late_s + _TICK_S
                late_s *= not self._is_cut_off
            if call.done():
                return call.result()
            self.lose(f"it has not answered for {self._timeout_s:g} s")
            return None
        finally:
            call.cancel()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()


class WorkerHandle(ProcessHandle):
    """Making one starts the worker."""

    def __init__(
        self,
        executor: Executor,
        device: Device,
        reservation: Reservation,
        settings: ClusterSettings,
        trace: SavedTrace | None = None,
    ) -> None:
        client = executor.start_worker(reservation)
        super().__init__(client, device.node, settings, Prepare(device.is_gpu, trace))
        self.device, self.reservation = device, reservation
        self.layers: set[int] = set()  # It holds these layers' weights, as this `rank`.
        self.rank = 0
        self.place: Place | None = None  # In the chain that serves, or last did.

    def can_run_on(self, device: Device) -> bool:
        same_share = not device.is_gpu or device.share == self.device.share
        same_kind = self.node_id == device.node.id and self.device.is_gpu == device.is_gpu
        return not self.loss and same_kind and same_share
