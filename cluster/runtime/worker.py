"""The actor that holds one stage and passes each batch on to the next."""

import gc
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import ray

from cluster.checkpoint.source import ModelSource
from cluster.errors import one_line
from cluster.messages import Batch, BatchResult, Boundary, Span
from cluster.runtime import network
from cluster.runtime.connection import failure

Layers = tuple[int, int]

_LINK_CHECK_S = 3


class Assignment(NamedTuple):
    name: str
    source: ModelSource
    ranges: dict[int, Layers]  # By position in the order of execution.
    threads: int
    dtype: str


class Parcel(NamedTuple):
    """A batch on its way. One that has failed still travels on, so results keep their order."""

    batch: Batch
    boundary: Boundary
    spans: list[Span]
    error: str | None = None

    def packed(self) -> bytes:
        # Ray's own serialiser costs several times as much as plain pickle.
        return pickle.dumps(self, pickle.HIGHEST_PROTOCOL)


class Pulse(NamedTuple):
    """`progress` is what is being done, how much is done, and how much there is (0: unknown)."""

    progress: tuple[str, int, int]
    problem: str | None


class StageWorker:
    """Ray calls it on several threads. All model work is on one more, so it always answers."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._compute = ThreadPoolExecutor(1, "compute")
        self._progress = "starting", 0, 0
        self._problem: str | None = None
        self._lock = threading.Lock()
        # Ray keeps no order among calls to a threaded actor, so parcels wait here for their turn.
        self._early: dict[tuple[int, int], Parcel] = {}
        self._turn = dict.fromkeys(assignment.ranges, 0)
        self._next: dict[int, Any] = {}
        self._results: queue.SimpleQueue[BatchResult] = queue.SimpleQueue()

    def load(self) -> dict[str, Any]:
        interface = network.use_interface_of(ray.util.get_node_ip_address())
        self._compute.submit(self._load).result()
        self._progress = "loaded", 1, 1
        return {"pid": os.getpid(), "threads": self._stage.threads, "interface": interface}

    def connect(self, following: dict[int, Any], blocks: int, timeout_s: float) -> None:
        """`following` has the actor that comes after each of our ranges but the model's last."""
        self._next = following
        self._compute.submit(self._stage.allocate, blocks).result()
        if following:
            watch = partial(self._watch_links, timeout_s + _LINK_CHECK_S)
            threading.Thread(target=watch, daemon=True).start()

    def receive(self, position: int, packed: bytes) -> None:
        parcel: Parcel = pickle.loads(packed)
        with self._lock:
            self._early[position, parcel.batch.id] = parcel
            while ready := self._early.pop((position, self._turn[position]), None):
                self._turn[position] += 1
                self._compute.submit(self._guarded, self._work, position, ready)

    def results(self) -> bytes:
        """Waits for the next finished batches. Only the last range makes any."""
        results = [self._results.get()]
        while not self._results.empty():
            results.append(self._results.get())
        return pickle.dumps(results, pickle.HIGHEST_PROTOCOL)

    def pulse(self, wait_s: float = 0) -> Pulse:
        """Held open for `wait_s`, so that the caller learns at once if this process dies."""
        time.sleep(wait_s)
        return Pulse(self._progress, self._problem)

    def _watch_links(self, timeout_s: float) -> None:
        """The engine may reach two stages that cannot reach each other."""
        try:
            while True:
                ray.get(
                    [a.pulse.remote(_LINK_CHECK_S) for a in self._next.values()], timeout=timeout_s
                )
        except ray.exceptions.RayError as error:
            time.sleep(_LINK_CHECK_S)  # If that stage is at fault, let the engine say so first.
            self._problem = f"it cannot reach the next stage ({failure(error)})"

    def _load(self) -> None:
        gc.disable()  # Imports make a million objects that stay. Scanning them would stall steps.
        from cluster.kernels.cpu.precompile import ensure_compiled

        self._progress = "compiling kernels (slow only the first time)", 0, 0
        ensure_compiled()
        self._progress = "importing torch", 0, 0
        from cluster.model.stage import Stage

        gc.freeze()
        gc.enable()

        def on_progress(what: str, done: int, total: int) -> None:
            self._progress = what, done, total

        _, source, ranges, threads, dtype = self._assignment
        self._stage = Stage(source, list(ranges.values()), threads, dtype, on_progress)

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except BaseException as error:  # The batch is lost, so the pipeline must hear of it.
            self._problem = one_line(error)

    def _work(self, position: int, parcel: Parcel) -> None:
        batch, boundary, spans, error = parcel
        output: Any = {}
        start_s = time.time()
        if not error:
            try:
                output = self._stage.step(self._assignment.ranges[position], batch.chunks, boundary)
            except Exception as cause:
                error = f"{self._assignment.name} failed: {one_line(cause)}"
        spans.append(Span(start_s, time.time()))
        if following := self._next.get(position):
            following.receive.remote(position + 1, Parcel(batch, output, spans, error).packed())
        else:
            self._results.put(BatchResult(batch.id, output or [], error, spans))
