"""The actor that holds one rank of one stage, or waits as a spare."""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray

from cluster.engine.scheduler import KVManifest
from cluster.errors import PipelineError
from cluster.runtime.transport import net
from cluster.runtime.transport.messages import Heartbeat, SessionSpec

if TYPE_CHECKING:  # Torch takes seconds to import, during which the actor must answer.
    from cluster.runtime.worker.session import Session

# These calls do no harm twice, so a connection that breaks and mends loses nothing.
_repeatable = ray.method(max_task_retries=-1)
_SWITCH_S = 0.0005  # A step must not wait long for the GIL while the next stage is being built.


class StageWorker:
    """Ray calls it on several threads. All model work is on two more, so it always answers.

    Every order names its chain's epoch, so nothing from an old chain reaches a new one.
    """

    def __init__(self, is_gpu: bool) -> None:
        self._is_gpu = is_gpu
        self._compute, self._loading = (ThreadPoolExecutor(1, n) for n in ("compute", "loading"))
        self._progress = "starting", 0, 0
        self._sessions: dict[int, Session] = {}
        self._newest, self._lock, self._news = 0, threading.Lock(), threading.Event()

    def prepare(self) -> dict[str, Any]:
        """The slow part of starting that needs no assignment."""
        interface = net.use_interface_of(ray.util.get_node_ip_address())
        self._compute.submit(self._import).result()
        return {"pid": os.getpid(), "interface": interface}

    def begin(self, job: SessionSpec, beside: int | None) -> None:
        """Every other duty ends, but for the one of epoch `beside`. Useful weights are kept."""
        from cluster.runtime.worker.session import Session, Workshop

        shop = Workshop(self._compute, self._loading, self._on_progress, self._news.set)
        with self._lock:
            if job.epoch <= self._newest:
                return
            kept = {
                k: v
                for session in self._sessions.values()
                for k, v in session.loaded_weights(job).items()
            }
            others = self._sessions.keys() - {beside}
            self._newest, self._sessions[job.epoch] = job.epoch, Session(job, shop, kept)
        self._drop(others)

    def call(self, epoch: int, method: str, *args: Any) -> Any:
        """Any step of a duty's start."""
        return getattr(self._session(epoch), method)(*args)

    def take(self, epoch: int, cargo: KVManifest, old: int, holders: list[list[Any]]) -> None:
        """Copy KV and state from the chain of epoch `old`, which had `holders` for each layer."""
        me = ray.get_runtime_context().current_actor
        timeout_s = self._session(epoch).job.settings.stage_timeout

        def fetch(query: Any) -> list[Any]:
            ranks = holders[query.layer]
            calls = [actor.call.remote(old, "read_kv", query) for actor in ranks if actor != me]
            own = [self._session(old).read_kv(query)] if me in ranks else []
            return own + ray.get(calls, timeout=timeout_s)

        self._session(epoch).take(cargo, fetch)

    @_repeatable
    def receive(self, epoch: int, position: int, message: bytes) -> None:
        if session := self._sessions.get(epoch):
            session.receive(position, pickle.loads(message))

    @_repeatable
    def follow(self, epoch: int, order: bytes) -> None:
        if (session := self._sessions.get(epoch)) and session.step_loop:
            session.step_loop.follow(*pickle.loads(order))

    @_repeatable
    def cancel(self, epoch: int, batch_ids: list[int]) -> None:
        if (session := self._sessions.get(epoch)) and session.step_loop:
            session.step_loop.cancelled.extend(batch_ids)

    def results(self, epoch: int) -> bytes:
        return self._session(epoch).post.results()

    @_repeatable
    def halt(self, epoch: int) -> None:
        if session := self._sessions.get(epoch):
            session.halt()

    @_repeatable
    def end(self, newest: int, but: int | None) -> None:
        """End every duty up to epoch `newest`, but for one."""
        with self._lock:
            self._newest = max(self._newest, newest)
            epochs = {epoch for epoch in self._sessions if epoch <= newest} - {but}
        self._drop(epochs)

    @_repeatable
    def heartbeat(self, wait_s: float = 0) -> Heartbeat:
        """Held open for `wait_s`, so that the caller learns at once of a death or a problem."""
        if wait_s and self._news.wait(wait_s):
            self._news.clear()
        sessions = list(self._sessions.items())
        return Heartbeat(self._progress, {epoch: d.problem for epoch, d in sessions if d.problem})

    @_repeatable
    def hold(self, wait_s: float) -> None:
        """A pulse for the stage before this one."""
        time.sleep(wait_s)

    def _session(self, epoch: int) -> "Session":
        if not (session := self._sessions.get(epoch)):
            raise PipelineError("its chain was given up")
        return session

    def _drop(self, epochs: set[int]) -> None:
        for epoch in epochs:
            self.halt(epoch)
            if session := self._sessions.pop(epoch, None):
                session.step_loop = (
                    None  # Its threads take a moment to end, and must not hold weights.
                )
        if epochs:  # Behind any step that still holds the old stage.
            self._compute.submit(_free_memory).result()

    def _on_progress(self, what: str, done: int = 0, total: int = 0) -> None:
        self._progress = what, done, total

    def _import(self) -> None:
        gc.disable()  # Imports make a million objects that stay. Scanning them would stall steps.
        self._on_progress("importing torch")
        import cluster.runtime.worker.session  # noqa: F401

        if not self._is_gpu:
            from cluster.kernels.cpu import precompile

            self._on_progress("compiling kernels (slow only the first time)")
            precompile.ensure_compiled()
            precompile.load_kernels()
        gc.freeze()
        gc.enable()
        sys.setswitchinterval(_SWITCH_S)


def _free_memory() -> None:
    gc.collect()  # A model's modules refer to each other.
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it, or needs it.
        ctypes.CDLL(None).malloc_trim(0)
