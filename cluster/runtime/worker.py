"""The actor that holds one rank of one stage."""

import gc
import os
import pickle
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray

from cluster.errors import one_line
from cluster.messages import BatchResult
from cluster.runtime import network
from cluster.runtime.connection import failure
from cluster.runtime.orders import Assignment, Hop, Pulse

if TYPE_CHECKING:  # Torch takes seconds to import, during which the actor must answer.
    from cluster.runtime.groups import Rendezvous

_LINK_CHECK_S = 3


class StageWorker:
    """Ray calls it on several threads. All model work is on one more, so it always answers."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._timeout_s = assignment, assignment.settings.stage_timeout
        self._compute = ThreadPoolExecutor(1, "compute")
        self._progress = "starting", 0, 0
        self._problem: str | None = None
        self._meeting: Rendezvous | None = None
        self._results: queue.SimpleQueue[BatchResult] = queue.SimpleQueue()

    def prepare(self) -> dict[str, Any]:
        """The slow part of starting that waits for no other worker."""
        interface = network.use_interface_of(ray.util.get_node_ip_address())
        self._compute.submit(self._import).result()
        return {"pid": os.getpid(), "interface": interface}

    def meet(self, address: tuple[str, int] | None = None) -> tuple[str, int]:
        """Join the pipeline's rendezvous, or host it."""
        from cluster.runtime.groups import Rendezvous

        host, port = address or (ray.util.get_node_ip_address(), 0)
        self._meeting = self._meeting or Rendezvous(host, port, self._timeout_s)
        return self._meeting.address

    def load(self) -> None:
        self._compute.submit(self._load).result()
        self._progress = "loaded", 1, 1

    def blocks_that_fit(self, budget_bytes: int, max_tokens: int) -> int:
        terms = budget_bytes, max_tokens, self._assignment.settings.max_num_seqs
        return self._compute.submit(self._relay.stage.blocks_that_fit, *terms).result()

    def connect(self, blocks: int, hops: list[Hop], followers: list[Any]) -> None:
        self._compute.submit(self._relay.connect, hops, followers, self._meeting).result()
        state_slots = self._assignment.settings.max_num_seqs
        self._compute.submit(self._relay.stage.allocate, blocks, state_slots).result()
        others = [hop.receiver for hop in hops if hop.position not in self._assignment.ranges]
        if others:
            threading.Thread(target=self._watch_links, args=(others,), daemon=True).start()

    def receive(self, position: int, parcel: bytes) -> None:
        try:
            self._relay.receive(position, pickle.loads(parcel))
        except Exception as error:  # Nobody waits on this call.
            self._on_error(error)

    def follow(self, order: bytes) -> None:
        self._relay.follow(*pickle.loads(order))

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

    def _on_progress(self, what: str, done: int = 0, total: int = 0) -> None:
        self._progress = what, done, total

    def _on_error(self, error: BaseException) -> None:
        self._problem = self._problem or one_line(error)

    def _import(self) -> None:
        gc.disable()  # Imports make a million objects that stay. Scanning them would stall steps.
        self._on_progress("importing torch")
        import cluster.runtime.relay  # noqa: F401

        if self._assignment.device == "cpu":
            from cluster.kernels.cpu.precompile import ensure_compiled

            self._on_progress("compiling kernels (slow only the first time)")
            ensure_compiled()
        gc.freeze()
        gc.enable()

    def _load(self) -> None:
        import torch

        from cluster.model.stage import Stage
        from cluster.runtime.relay import Relay

        job, group = self._assignment, None
        if self._meeting and job.ranks > 1:
            device = torch.device(job.device if job.device.startswith("cuda") else "cpu")
            group = self._meeting.join(
                f"the ranks of stage {job.stage}", job.rank, job.ranks, device
            )
        stage = Stage(
            job.source,
            list(job.ranges.values()),
            job.threads,
            job.settings.dtype,
            self._on_progress,
            device=job.device,
            group=group,
            max_graph_seqs=job.settings.max_num_seqs,
        )
        self._relay = Relay(job, stage, group, self._compute, self._results.put, self._on_error)

    def _watch_links(self, others: list[Any]) -> None:
        """The engine may reach two stages that cannot reach each other."""
        try:
            while True:
                calls = [other.pulse.remote(_LINK_CHECK_S) for other in others]
                ray.get(calls, timeout=self._timeout_s + _LINK_CHECK_S)
        except ray.exceptions.RayError as error:
            time.sleep(_LINK_CHECK_S)  # If that stage is at fault, let the engine say so first.
            self._problem = f"it cannot reach the next stage ({failure(error)})"
