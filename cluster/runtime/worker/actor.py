"""The Ray actor that holds one rank of one stage, or waits as a spare."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import psutil

from cluster.errors import PipelineError
from cluster.kv_messages import KVData, KVQuery
from cluster.plan.nodes import Speed
from cluster.runtime import saved_trace
from cluster.runtime.nodes import memory, versions
from cluster.runtime.ray_env.actors import Actor
from cluster.runtime.transport import calls, kv_stream, net
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import Heartbeat, KVSource, Progress, SavedTrace, WorkerInfo
from cluster.runtime.transport.peer import Answer, Call
from cluster.runtime.worker.session_table import SessionTable
from cluster.runtime.worker.step_watch import StepWatch

if TYPE_CHECKING:  # Torch takes seconds to import, during which the actor must answer.
    from cluster.model.hf.traced_model import TracedModel
    from cluster.runtime.worker.device_watch import DeviceWatch
    from cluster.runtime.worker.session import Session

_GIL_SWITCH_S = 0.0005  # A step must not wait long for the GIL while a move builds another stage.
_COMPILING = "compiling kernels (slow only the first time)"


class StageWorker(Actor):
    """Ray calls it on several threads. Model work runs on two others, so it always answers.

    A session answers the calls that name its epoch, unless they have a handler here.
    """

    def __init__(self) -> None:
        super().__init__()
        self._process, self._kv_moved_bytes = psutil.Process(), 0
        self._compute, self._loading = (ThreadPoolExecutor(1, n) for n in ("compute", "loading"))
        self._steps = StepWatch(self._compute)
        self._progress, self._has_problem = Progress(), threading.Event()
        self._sessions: SessionTable[Session] = SessionTable()
        self._watch: DeviceWatch | None = None
        self._fault: str | None = None  # Why only a new process can use this GPU.
        self._trace: SavedTrace | None = None
        self._ready_model: TracedModel | None = None  # A spare builds it while it waits.

    def handler_of(self, call: Call[Answer]) -> Callable[..., Answer]:
        if isinstance(call, calls.SessionCall) and not hasattr(self, call.handler):
            return getattr(self._sessions[call.epoch], call.handler)
        return super().handler_of(call)

    def on_prepare(self, call: calls.Prepare) -> WorkerInfo:
        versions.check_unchanged()
        interface, self._trace = net.use_interface_of(self.host), call.trace
        self._compute.submit(self._import, call.is_gpu).result()
        return WorkerInfo(os.getpid(), interface)

    def on_ask_heartbeat(self, call: calls.AskHeartbeat) -> Heartbeat:
        if call.wait_s and self._has_problem.wait(call.wait_s):
            self._has_problem.clear()
        if fault := self._fault or (self._watch and self._watch.fault()):
            raise PipelineError(fault)
        problems = {epoch: s.problem for epoch, s in self._sessions.items() if s.problem}
        sizes = self._process.memory_info().rss, self._kv_moved_bytes
        return Heartbeat(self._progress, problems, *sizes, self._steps.stalled_s())

    def on_open_session(self, call: calls.OpenSession) -> None:
        from cluster.runtime.worker.device_watch import DeviceWatch
        from cluster.runtime.worker.session import Session, WorkerContext

        spec, keep = call.spec, call.keep
        if spec.stage_spec.device == "cpu":
            from cluster.kernels.cpu import precompile

            precompile.use_children(spec.stage_spec.threads, partial(self._on_progress, _COMPILING))
        elif not self._watch:
            self._watch = DeviceWatch(spec.stage_spec.device, spec.timeout_s)

        def make(others: list[Session]) -> Session:
            shared = self.host, self._compute, self._steps, self._loading
            context = WorkerContext(*shared, self._on_progress, self._has_problem.set, self._model)
            reused = {k: v for other in others for k, v in other.weights_for(spec).items()}
            return Session(spec, context, reused)

        ended = self._sessions.open(spec.epoch, keep, make)
        kept = self._sessions.get(keep) if keep and not call.beside else None
        self._shut_down(ended, kept)

    def on_allocate(self, call: calls.Allocate) -> None:
        self._sessions[call.epoch].allocate(call.blocks, self._sessions.get(call.old_epoch or 0))

    def on_import_kv(self, call: calls.ImportKV) -> None:
        session = self._sessions[call.epoch]

        def on_bytes(count: int) -> None:
            session.raise_if_halted()
            self._count_kv(count)

        connector = Connector(session.spec.link, session.spec.timeout_s, on_bytes)

        def fetch(source: KVSource, queries: list[KVQuery]) -> Iterator[list[KVData]]:
            if not (isinstance(source.key, int) and self.is_me(source.peer)):
                yield from kv_stream.fetch(connector, source, queries)
                return
            for parts in map(self._sessions[source.key].read_kv, queries):
                self._count_kv(sum(data.rows.nbytes for data in parts))
                yield parts

        session.import_kv(call, fetch)

    def on_time_kernels(self, call: calls.TimeKernels) -> Speed:
        from cluster.kernels.gpu import cuda
        from cluster.model.backends import microbench

        spec = self._sessions[call.epoch].spec.stage_spec
        if (device := cuda.find_device(spec.device)).type == "cpu":
            return self._compute.submit(microbench.cpu_trial(spec.threads)).result()
        try:
            return self._compute.submit(microbench.gpu_trial, device.index).result()
        finally:
            self._compute.submit(cuda.release_memory, device)

    def on_free_memory(self, call: calls.FreeMemory) -> int:
        return memory.free_bytes()

    def on_halt(self, call: calls.Halt) -> None:
        if session := self._sessions.get(call.epoch):
            session.halt()

    def on_end_sessions(self, call: calls.EndSessions) -> None:
        self._shut_down(self._sessions.end(call.newest, call.keep))

    def on_read_kv(self, call: calls.ReadKV, connection: Connection) -> None:
        assert isinstance(call.key, int)
        if call.queries[0].part:  # A copy in the background is no sign that a handover goes on.
            connection.on_bytes = self._count_kv
        kv_stream.send(connection, map(self._sessions[call.key].read_kv, call.queries))

    def on_ping(self, call: calls.Ping) -> None:
        time.sleep(call.wait_s)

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
            from cluster.runtime.worker.session import release_memory

            self._compute.submit(release_memory, sessions[0].spec.stage_spec.device).result()

    def _model(self) -> "TracedModel | None":
        ready, self._ready_model = self._ready_model, None
        return ready or saved_trace.load(self._trace)

    def _count_kv(self, moved_bytes: int) -> None:
        self._kv_moved_bytes += moved_bytes

    def _on_progress(self, what: str, done: int = 0, total: int = 0) -> None:
        self._progress = Progress(what, done, total)

    def _import(self, is_gpu: bool) -> None:
        gc.disable()  # Imports make a million objects that stay. Scanning them would stall steps.
        self._on_progress("importing torch")
        import_libraries(self._trace, is_gpu)
        gc.freeze()  # Before any model is made, since what is frozen is never freed.
        self._ready_model = saved_trace.load(self._trace)
        gc.enable()
        sys.setswitchinterval(_GIL_SWITCH_S)


def import_libraries(trace: SavedTrace | None, is_gpu: bool) -> None:
    # Torch's threads take turns with the kernels' on an image, and would spin for milliseconds.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import cluster.runtime.worker.session

    saved_trace.prepare(trace)
    if not is_gpu:
        import cluster.model.steps.cpu  # noqa: F401
        from cluster.kernels.cpu.base import jit

        jit.prepare()
