"""The Ray actor that holds one rank of one stage, or waits as a spare."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import psutil
import ray

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVManifest, KVQuery, Pool
from cluster.plan.nodes import Speed
from cluster.runtime import saved_trace
from cluster.runtime.transport import kv_stream, net
from cluster.runtime.transport.messages import (
    FormedLink,
    Heartbeat,
    Hop,
    KVSource,
    OfferedBlocks,
    Progress,
    SavedTrace,
    SessionSpec,
    WorkerInfo,
)
from cluster.runtime.transport.peer import Peer
from cluster.runtime.transport.tcp import Endpoint
from cluster.runtime.worker.session_table import SessionTable

if TYPE_CHECKING:  # Torch takes seconds to import, during which the actor must answer.
    from cluster.runtime.worker.device_watch import DeviceWatch
    from cluster.runtime.worker.session import Session

# Ray retries these calls, so a connection that breaks and comes back loses nothing.
_idempotent = ray.method(max_task_retries=-1)
_GIL_SWITCH_S = 0.0005  # A step must not wait long for the GIL while a move builds another stage.


class StageWorker:
    """Ray calls it on several threads. Model work runs on two others, so it always answers.

    `executor.base.Worker` and `Peer` are its clients, and the first describes the calls.
    """

    def __init__(self, is_gpu: bool, trace: SavedTrace | None = None) -> None:
        self._is_gpu, self._process = is_gpu, psutil.Process()
        self._compute, self._loading = (ThreadPoolExecutor(1, n) for n in ("compute", "loading"))
        self._progress, self._has_problem = Progress(), threading.Event()
        self._sessions: SessionTable[Session] = SessionTable()
        self._watch: DeviceWatch | None = None
        self._fault: str | None = None  # Why only a new process can use this GPU.
        self._trace, self._kv_moved_bytes = trace, 0

    def prepare(self) -> WorkerInfo:
        interface = net.use_interface_of(ray.util.get_node_ip_address())
        self._compute.submit(self._import).result()
        return WorkerInfo(os.getpid(), interface)

    @_idempotent
    def heartbeat(self, wait_s: float) -> Heartbeat:
        if wait_s and self._has_problem.wait(wait_s):
            self._has_problem.clear()
        if fault := self._fault or (self._watch and self._watch.fault()):
            raise PipelineError(fault)
        problems = {epoch: s.problem for epoch, s in self._sessions.items() if s.problem}
        resident_bytes = self._process.memory_info().rss
        return Heartbeat(self._progress, problems, resident_bytes, self._kv_moved_bytes)

    def open_session(self, spec: SessionSpec, keep: int | None, beside: bool = False) -> None:
        from cluster.runtime.worker.device_watch import DeviceWatch
        from cluster.runtime.worker.session import Session, WorkerContext

        if spec.stage_spec.device != "cpu" and not self._watch:
            self._watch = DeviceWatch(spec.stage_spec.device, spec.timeout_s)

        def make(others: list[Session]) -> Session:
            threads = self._compute, self._loading
            trace = saved_trace.load(self._trace)
            context = WorkerContext(*threads, self._on_progress, self._has_problem.set, trace)
            reused = {k: v for other in others for k, v in other.weights_for(spec).items()}
            return Session(spec, context, reused)

        ended = self._sessions.open(spec.epoch, keep, make)
        kept = self._sessions.get(keep) if keep and not beside else None
        self._shut_down(ended, kept)

    def rendezvous(self, epoch: int, address: tuple[str, int] | None) -> tuple[str, int]:
        return self._sessions[epoch].rendezvous(address)

    def load(self, epoch: int) -> None:
        self._sessions[epoch].load()

    def listen(self, epoch: int) -> dict[int, Endpoint]:
        return self._sessions[epoch].listen()

    def connect(self, epoch: int, hops: list[Hop], followers: list[Peer]) -> list[FormedLink]:
        return self._sessions[epoch].connect(hops, followers)

    def warm_up(self, epoch: int) -> None:
        self._sessions[epoch].warm_up()

    def profile_kv_blocks(self, epoch: int, budget_bytes: int, max_tokens: int) -> int:
        return self._sessions[epoch].profile_kv_blocks(budget_bytes, max_tokens)

    def allocate(self, epoch: int, blocks: int, old_epoch: int | None = None) -> None:
        self._sessions[epoch].allocate(blocks, self._sessions.get(old_epoch or 0))

    def offload_kv(self, epoch: int, manifest: KVManifest) -> None:
        self._sessions[epoch].offload_kv(manifest)

    def import_kv(self, epoch: int, manifest: KVManifest, sources: list[list[KVSource]]) -> None:
        me, session = Peer(ray.get_runtime_context().current_actor), self._sessions[epoch]

        def on_bytes(count: int) -> None:
            session.raise_if_halted()
            self._count_kv(count)

        fetcher = kv_stream.Fetcher(session.spec.timeout_s, session.spec.may_use_tcp, on_bytes)

        def answers(source: KVSource, queries: list[KVQuery]) -> Iterator[KVData]:
            if source.peer == me:
                return map(partial(self.read_kv, source.key), queries)
            return fetcher.answers(source, queries)

        def fetch(queries: list[KVQuery]) -> Iterator[tuple[KVData, ...]]:
            # One old stage at a time, since a connection that is left unread times out.
            for ranks, run in groupby(queries, lambda query: sources[query.layer]):
                asked = list(run)
                yield from zip(*(answers(rank, asked) for rank in ranks), strict=True)

        session.import_kv(manifest, fetch)

    def time_kernels(self, epoch: int) -> Speed:
        from cluster.kernels.gpu import cuda
        from cluster.model.backends import microbench

        spec = self._sessions[epoch].spec
        if (device := cuda.find_device(spec.stage_spec.device)).type == "cpu":
            return self._compute.submit(microbench.cpu_trial(spec.stage_spec.threads)).result()
        try:
            return self._compute.submit(microbench.gpu_trial, device.index).result()
        finally:
            self._compute.submit(cuda.release_memory, device)

    @_idempotent
    def cancel(self, epoch: int, batch_ids: list[int]) -> None:
        if (session := self._sessions.get(epoch)) and session.step_loop:
            session.step_loop.cancelled.extend(batch_ids)

    @_idempotent
    def halt(self, epoch: int) -> None:
        if session := self._sessions.get(epoch):
            session.halt()

    @_idempotent
    def end_sessions(self, newest: int, keep: int | None) -> None:
        self._shut_down(self._sessions.end(newest, keep))

    @_idempotent
    def receive_batch(self, epoch: int, position: int, message: bytes) -> None:
        if session := self._sessions.get(epoch):
            session.receive_batch(position, message)

    @_idempotent
    def receive_edits(self, epoch: int, message: bytes) -> None:
        if session := self._sessions.get(epoch):
            session.channel.receive_edits(message)

    @_idempotent
    def follow(self, epoch: int, message: bytes) -> None:
        if (session := self._sessions.get(epoch)) and session.step_loop:
            session.step_loop.follow(message)

    def results(self, epoch: int) -> bytes:
        return self._sessions[epoch].channel.results()

    def read_kv(self, epoch: int, query: KVQuery) -> KVData:
        data = self._sessions[epoch].read_kv(query)
        self._count_kv(data.rows.nbytes)  # By Ray, nothing finer is seen of it.
        return data

    def offer_kv(self, epoch: int, queries: list[KVQuery], timeout_s: float) -> Endpoint:
        host = ray.util.get_node_ip_address()
        read = self._sessions[epoch].read_kv
        return kv_stream.offer(host, read, queries, timeout_s, self._count_kv)

    def read_blocks(self, epoch: int, pool: Pool, blocks: list[int], by_tcp: bool) -> OfferedBlocks:
        parts = (session := self._sessions[epoch]).read_blocks(pool, blocks)
        if not (by_tcp and session.spec.may_use_tcp):
            return OfferedBlocks(parts)
        host = ray.util.get_node_ip_address()
        return kv_stream.offer_blocks(host, parts, len(blocks), session.spec.timeout_s)

    @_idempotent
    def ping(self, wait_s: float) -> None:
        """The previous stage keeps one of these open, to learn that it can still reach this one."""
        time.sleep(wait_s)

    def _shut_down(self, ended: "list[Session]", but_for_kv: "Session | None" = None) -> None:
        """A session's threads take a moment to end, and must not hold its memory meanwhile."""
        sessions = [*ended, but_for_kv] if but_for_kv else ended
        for session in sessions:
            session.halt()
            session.drop_stage()
        for session in ended:
            session.kv = None
        if not all(session.wait_halted() for session in sessions):
            self._fault = "its NCCL links could not be closed"
            self._has_problem.set()
        elif sessions:  # On the compute thread, so after any step that still uses the old stage.
            self._compute.submit(_free_memory, sessions[0].spec.stage_spec.device).result()

    def _count_kv(self, moved_bytes: int) -> None:
        self._kv_moved_bytes += moved_bytes

    def _on_progress(self, what: str, done: int = 0, total: int = 0) -> None:
        self._progress = Progress(what, done, total)

    def _import(self) -> None:
        gc.disable()  # Imports make a million objects that stay. Scanning them would stall steps.
        self._on_progress("importing torch")
        import cluster.runtime.worker.session  # noqa: F401

        saved_trace.prepare(self._trace)
        if not self._is_gpu:
            from cluster.kernels.cpu import precompile

            self._on_progress("compiling kernels (slow only the first time)")
            precompile.ensure_compiled([self._trace.dtype] if self._trace else [])
            precompile.load_kernels()
        gc.freeze()  # Before any model is made, since what is frozen is never freed.
        gc.enable()
        sys.setswitchinterval(_GIL_SWITCH_S)


def _free_memory(device: str) -> None:
    from cluster.kernels.gpu import cuda

    gc.collect()  # A model's modules refer to each other.
    cuda.release_memory(cuda.find_device(device))
    with contextlib.suppress(AttributeError, OSError):  # Only glibc has it, or needs it.
        ctypes.CDLL(None).malloc_trim(0)
