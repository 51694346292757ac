"""One rank's part in one chain: its stage, its links, and the KV that it hands to the next chain.

During a move a worker has two sessions, which share their weights and their compute thread.
"""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar, TypeVarTuple

import torch
from torch.distributed import ProcessGroup

from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.weights import Weights
from cluster.errors import PipelineError, one_line
from cluster.kernels.cpu.base.memory import trim_heap
from cluster.kernels.gpu import cuda
from cluster.kv_messages import KVData, KVQuery
from cluster.model.hf.traced_model import TracedModel
from cluster.model.kv_transfer import Fetch, KVPools
from cluster.model.loading.loader import LoadedWeights
from cluster.model.loading.weight_cache import WeightCache
from cluster.model.stage import Stage
from cluster.runtime.peer_files import loading
from cluster.runtime.ray_env.calls import failure
from cluster.runtime.transport import calls
from cluster.runtime.transport.activations import (
    ActivationLink,
    DirectLink,
    GlooLink,
    InlineLink,
    NcclLink,
)
from cluster.runtime.transport.connection import Connection
from cluster.runtime.transport.links import Connector
from cluster.runtime.transport.messages import (
    ENGINE,
    STEP_MESSAGES,
    FormedLink,
    Hop,
    KVSource,
    SessionSpec,
)
from cluster.runtime.transport.peer import LinkError, Peer, WorkerError
from cluster.runtime.transport.process_groups import GroupKind, Rendezvous
from cluster.runtime.worker.step_loop import StepLoop

_PING_S = 2
_SAVE_AFTER_S = 2  # Streams that waited for this chain go first.
_CPU = torch.device("cpu")
_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


class WorkerContext(NamedTuple):
    """What a worker's sessions share."""

    host: str
    compute: Executor
    steps: Executor  # The same thread, watched for a step that never returns.
    loading: Executor
    on_progress: OnProgress
    on_problem: Callable[[], None]
    traced_model: Callable[[], TracedModel | None]  # Without one, the stage traces the model.


class Session:
    def __init__(self, spec: SessionSpec, context: WorkerContext, reused: LoadedWeights) -> None:
        """`reused` are weights that earlier sessions have already loaded."""
        self.spec, self._context, self._device = spec, context, spec.stage_spec.device
        self._reused = _within(reused, spec.resident_bytes)
        self.step_loop: StepLoop | None = None
        self.problem: str | None = None
        self._rendezvous: Rendezvous | None = None
        self._halted = threading.Event()
        self._connections: list[Connection] = []
        self.kv: KVPools | None = None  # It outlasts the stage, until the session is removed.
        self._reading = threading.Lock()  # So that no reader holds a pool that must be freed.
        self._empty_layers = set[int]()
        self._weight_cache: WeightCache | None = None
        self._is_warm = False

    @property
    def stage(self) -> Stage:
        assert self.step_loop
        return self.step_loop.stage

    @property
    def _pools(self) -> KVPools:
        if not self.kv:
            raise PipelineError("it has no KV")
        return self.kv

    def on_meet(self, call: calls.Meet) -> tuple[str, int]:
        host, port = call.address or (self._context.host, 0)
        self._rendezvous = self._rendezvous or Rendezvous(host, port, self.spec.timeout_s)
        if self._halted.is_set():
            self._rendezvous.close()
        return self._rendezvous.address

    def on_load(self, call: calls.Load) -> None:
        spec, group = self.spec, None
        if self._rendezvous and spec.ranks > 1:
            kind: GroupKind = "nccl" if self._device.startswith("cuda") else "gloo"
            name, device = f"the ranks of stage {spec.stage}", cuda.find_device(self._device)
            group = self._rendezvous.join(name, spec.rank, spec.ranks, device, kind)
        stage = self._context.loading.submit(self._build, group).result()
        self.step_loop = StepLoop(
            spec, stage, group, self._context.steps, self._halted, self._on_error
        )
        self._reused = {}
        # Warming up runs collectives. With the old chain still serving, ranks could deadlock.
        if not group:
            self.on_warm_up(calls.WarmUp(call.epoch))

    def on_open_link(self, call: calls.OpenLink, connection: Connection) -> None:
        self._track(connection, call.sender)
        try:
            if call.sender == ENGINE and self.step_loop:
                self.step_loop.to_engine.set_result(connection)
            for message in connection.messages(STEP_MESSAGES):
                if self.step_loop:  # Not kept here, where it would outlast `drop_stage`.
                    self.step_loop.receive(message)
        except LinkError:
            connection.on_break()
        except Exception as error:
            self._on_error(error)

    def on_connect(self, call: calls.Connect) -> list[FormedLink]:
        assert self.step_loop
        # All at once. In turn, each hop's deadline would have to cover every hop before it.
        with ThreadPoolExecutor(len(call.hops) + len(call.followers) + 1, "links") as threads:
            formed = threads.map(partial(self._form, self.step_loop), call.hops)
            to_rank = partial(self._open, own_end="rank 0", far_end="another rank")
            self.step_loop.followers += threads.map(to_rank, call.followers)
        return list(filter(None, formed))

    def on_warm_up(self, call: calls.WarmUp) -> None:
        if not self._is_warm:
            self._on_progress("preparing kernels (slow only the first time)", 0, 0)
            self._compute(self.stage.warm_up)
            self._is_warm = True
        self._on_progress("loaded", 1, 1)

    def on_profile_blocks(self, call: calls.ProfileBlocks) -> int:
        sizes = call.max_tokens, self.spec.max_num_seqs, self.spec.pools
        return self._compute(self.stage.blocks_that_fit, call.budget_bytes, *sizes)

    def allocate(self, blocks: int, old: "Session | None" = None) -> None:
        """Layers that `old` had too keep their KV, if the pools' sizes are the same."""
        if old and self._device != "cpu":
            old.drop_stage()
            self._compute(release_memory, self._device)
        _, window, slots = self.spec.pools.sizes(blocks)
        kept = old.kv if old else None
        self._empty_layers = self._compute(self.stage.allocate, blocks, slots, window, kept)
        self.kv = self.stage.kv_pools()
        if self._weight_cache:
            self._in_background(self._save_weights, self._weight_cache)

    def on_offload_kv(self, call: calls.OffloadKV) -> None:
        self.drop_stage()

        def offload() -> None:
            with self._reading:  # Not before its turn, or an import ahead of it could never read.
                self.kv = self._pools.on_host(call.manifest) if self._pools.memory else self.kv

        self._compute(offload)
        self._compute(release_memory, self._device)

    def read_kv(self, query: KVQuery) -> list[KVData]:
        """Not on the compute thread, which may be busy in a step or in `import_kv`."""
        with self._reading, cuda.beside_steps(cuda.find_device(self._device), "kv"):
            return self._pools.get(query)

    def import_kv(self, call: calls.ImportKV, fetch: Fetch[KVSource]) -> None:
        sources = {layer: call.sources[layer] for layer in self._empty_layers}
        self._compute(self._pools.take, call.manifest, sources, fetch)

    def drop_stage(self) -> None:
        """It runs no more steps, and keeps only its KV."""
        if (step_loop := self.step_loop) and self._device != "cpu":
            self._context.compute.submit(step_loop.stage.release)
        self.step_loop, self._reused = None, {}

    def halt(self) -> None:
        self._halted.set()
        for connection in list(self._connections):
            connection.close()
        if step_loop := self.step_loop:
            step_loop.end_waits()
        if self._rendezvous:
            self._rendezvous.close()
        if self._device != "cpu" and step_loop:
            # NCCL's abort waits until no CUDA graph holds its communicator.
            self._context.compute.submit(step_loop.stage.release)

    def raise_if_halted(self) -> None:
        """This is how a load, a download or a copy of KV is cancelled."""
        if self._halted.is_set():
            raise PipelineError("its chain was given up")

    def wait_halted(self) -> bool:
        """False if its links still hold the GPU."""
        return not self._rendezvous or self._rendezvous.wait_closed()

    def weights_for(self, spec: SessionSpec) -> LoadedWeights:
        """The weights here that a session with `spec` can reuse."""
        if not self.step_loop:
            return self._reused
        return self.stage.loaded_weights(spec.stage_spec.ranges)

    def _compute(self, work: Callable[[*_Args], _T], *args: *_Args) -> _T:
        return self._context.compute.submit(work, *args).result()

    def _build(self, group: ProcessGroup | None) -> Stage:
        spec, report = self.spec.stage_spec, self._on_progress
        most, resident = self.spec.weight_cache_bytes, self.spec.resident_bytes
        with loading(spec.source, report, self.spec.timeout_s, self.spec.link) as files:
            report("building the model", 0, 0)
            weights = Weights(spec.source, report, files)
            if spec.device == "cpu" and (most or resident is not None):
                form = spec.dtype, spec.activations
                self._weight_cache = WeightCache(spec.source, form, most, resident)
            reused = self._reused, self._weight_cache, self._context.traced_model()
            return Stage(spec, report, group, weights, *reused)

    def _save_weights(self, cache: WeightCache) -> None:
        self._weight_cache = None
        if not self._halted.wait(_SAVE_AFTER_S):
            cache.save(lambda: not self._halted.is_set())

    def _form(self, step_loop: StepLoop, hop: Hop) -> FormedLink | None:
        """None if this stage is the one that receives."""
        link, nccl_failure = self._link(hop)
        step_loop.links[hop.position] = link
        if hop.position in self.spec.positions:
            return None
        connection = self._open(hop.receiver, "the previous stage", "the next stage")
        step_loop.onward[hop.position] = connection
        self._in_background(self._watch_receiver, hop.receiver)
        kind = connection.link if isinstance(link, InlineLink) else hop.kind
        return FormedLink(hop.position, kind, nccl_failure)

    def _open(self, peer: Peer, own_end: str, far_end: str) -> Connection:
        connector = Connector(self.spec.link, self.spec.timeout_s, lambda _: self.raise_if_halted())
        try:
            connection = connector.open(peer, calls.OpenLink(self.spec.epoch, own_end))
        except WorkerError as error:
            raise PipelineError(f"it cannot reach {far_end} ({error})") from error
        return self._track(connection, far_end)

    def _track(self, connection: Connection, far_end: str) -> Connection:
        cut = PipelineError(f"its link to {far_end} is cut")
        connection.on_break = partial(self._on_error, cut)
        self._connections.append(connection)
        if self._halted.is_set():
            connection.close()
        return connection

    def _link(self, hop: Hop) -> tuple[ActivationLink, str | None]:
        """The link and, if it is the fallback, why NCCL failed."""
        if hop.kind in ("direct", "inline"):
            return DirectLink() if hop.kind == "direct" else InlineLink(), None
        assert self._rendezvous
        receives = hop.position in self.spec.positions
        join = partial(
            self._rendezvous.join, f"link {hop.position}", int(receives), 2, is_link=True
        )
        if hop.kind == "gloo":
            link = GlooLink(join(_CPU, "gloo"), self._on_error)
            self._in_background(self._watch_gloo, link, "previous" if receives else "next")
            return link, None
        try:
            group = join(self.stage.device, "nccl")
        except PipelineError as error:
            if not hop.may_fall_back:
                raise
            return InlineLink(), one_line(error)
        return NcclLink(group, self.stage.device, self.spec.timeout_s, self._halted), None

    def _in_background(self, work: Callable[[*_Args], None], *args: *_Args) -> None:
        threading.Thread(target=work, args=args, daemon=True).start()

    def _watch_gloo(self, link: GlooLink, neighbour: str) -> None:
        try:
            link.heartbeat(self.spec.timeout_s, self._halted)
        except RuntimeError:
            self._on_error(PipelineError(f"its link to the {neighbour} stage is cut"))

    def _watch_receiver(self, receiver: Peer) -> None:
        """The engine's heartbeats may reach two stages that cannot reach each other."""
        try:
            while not self._halted.is_set():
                receiver.ask(calls.Ping(_PING_S)).result(self.spec.timeout_s + _PING_S)
        except (WorkerError, TimeoutError) as error:
            self._on_error(PipelineError(f"it cannot reach the next stage ({failure(error)})"))

    def _on_progress(self, what: str, done: int, total: int) -> None:
        self.raise_if_halted()
        self._context.on_progress(what, done, total)

    def _on_error(self, error: BaseException) -> None:
        if not (self.problem or self._halted.is_set()):
            self.problem = one_line(error)
            self._context.on_problem()


def _within(weights: LoadedWeights, most_bytes: int | None) -> LoadedWeights:
    if most_bytes is None:
        return weights
    totals = accumulate(weight.nbytes for weight in weights.values())
    return dict(
        pair for pair, total in zip(weights.items(), totals, strict=True) if total <= most_bytes
    )


def release_memory(device: str) -> None:
    gc.collect()  # A model's modules refer to each other.
    cuda.release_memory(cuda.find_device(device))
    trim_heap()
