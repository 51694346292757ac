"""One rank's part in one chain: its stage, its links, and the KV that it hands to the next chain.

During a move a worker has two sessions, which share their weights and their compute thread.
"""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import ray
import torch

from cluster.checkpoint.output import OnProgress
from cluster.checkpoint.weights import Weights
from cluster.errors import PipelineError, one_line
from cluster.kernels.gpu import cuda
from cluster.kv_messages import KVData, KVManifest, KVParts, KVQuery, Pool
from cluster.model.hf.trace import Trace
from cluster.model.kv_transfer import Fetch, KVPools
from cluster.model.loading.loader import LoadedWeights
from cluster.model.loading.weight_cache import WeightCache
from cluster.model.stage import Stage
from cluster.runtime.peer_files import loading
from cluster.runtime.ray_env.calls import failure
from cluster.runtime.transport.activations import DirectLink, GlooLink, InlineLink, Link, NcclLink
from cluster.runtime.transport.channel import WorkerChannel
from cluster.runtime.transport.messages import FormedLink, Hop, SessionSpec, decode_batch
from cluster.runtime.transport.peer import Peer
from cluster.runtime.transport.process_groups import GroupKind, Rendezvous
from cluster.runtime.transport.tcp import Endpoint
from cluster.runtime.worker.step_loop import StepLoop

_PING_S = 2
_SAVE_AFTER_S = 2  # Streams that waited for this chain go first.
_CPU = torch.device("cpu")


class WorkerContext(NamedTuple):
    """What a worker's sessions share."""

    compute: Executor
    loading: Executor
    on_progress: OnProgress
    on_problem: Callable[[], None]
    trace: Trace | None  # Without one, the stage traces the model.


class Session:
    def __init__(self, spec: SessionSpec, context: WorkerContext, reused: LoadedWeights) -> None:
        """`reused` are weights that earlier sessions have already loaded."""
        self.spec, self._context, self._device = spec, context, spec.stage_spec.device
        self._reused = _within(reused, spec.resident_bytes)
        self.step_loop: StepLoop | None = None
        self.problem: str | None = None
        self._rendezvous: Rendezvous | None = None
        self._halted = threading.Event()
        self.channel = WorkerChannel(spec, self._halted, self._on_error)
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

    def rendezvous(self, address: tuple[str, int] | None) -> tuple[str, int]:
        host, port = address or (ray.util.get_node_ip_address(), 0)
        self._rendezvous = self._rendezvous or Rendezvous(host, port, self.spec.timeout_s)
        if self._halted.is_set():
            self._rendezvous.close()
        return self._rendezvous.address

    def load(self) -> None:
        spec, group = self.spec, None
        if self._rendezvous and spec.ranks > 1:
            kind: GroupKind = "nccl" if self._device.startswith("cuda") else "gloo"
            name, device = f"the ranks of stage {spec.stage}", cuda.find_device(self._device)
            group = self._rendezvous.join(name, spec.rank, spec.ranks, device, kind)
        stage = self._context.loading.submit(self._build, group).result()
        self.step_loop = StepLoop(
            spec, stage, group, self._context.compute, self._halted, self.channel, self._on_error
        )
        self._reused = {}
        # Warming up runs collectives. With the old chain still serving, ranks could deadlock.
        if not group:
            self.warm_up()

    def listen(self) -> dict[int, Endpoint]:
        if self.spec.rank:
            return {}
        return self.channel.listen(ray.util.get_node_ip_address(), self.receive_batch)

    def connect(self, hops: list[Hop], followers: list[Peer]) -> list[FormedLink]:
        assert self.step_loop
        # All at once. In turn, each hop's deadline would have to cover every hop before it.
        with ThreadPoolExecutor(len(hops) or 1, "links") as threads:
            formed = dict(
                zip((h.position for h in hops), threads.map(self._link, hops), strict=True)
            )
        self.step_loop.connect({at: link for at, (link, _) in formed.items()}, followers)
        if onward := [hop for hop in hops if hop.position not in self.spec.positions]:
            self._in_background(self._watch_receivers, [hop.receiver for hop in onward])
        report = []
        for hop in onward:
            (link, nccl_failure), by_tcp = formed[hop.position], self.channel.connect(hop)
            kind = ("socket" if by_tcp else "ray") if isinstance(link, InlineLink) else hop.kind
            report.append(FormedLink(hop.position, kind, nccl_failure))
        return report

    def warm_up(self) -> None:
        if not self._is_warm:
            self._on_progress("preparing kernels (slow only the first time)", 0, 0)
            self._compute(self.stage.warm_up)
            self._is_warm = True
        self._on_progress("loaded", 1, 1)

    def profile_kv_blocks(self, budget_bytes: int, max_tokens: int) -> int:
        sizes = max_tokens, self.spec.max_num_seqs, self.spec.pools
        return self._compute(self.stage.blocks_that_fit, budget_bytes, *sizes)

    def allocate(self, blocks: int, old: "Session | None" = None) -> None:
        """Layers that `old` had too keep their KV, if the pools' sizes are the same."""
        if old and self._device != "cpu":
            old.drop_stage()
            self._compute(_collect, self._device)
        _, window, slots = self.spec.pools.sizes(blocks)
        kept = old.kv if old else None
        self._empty_layers = self._compute(self.stage.allocate, blocks, slots, window, kept)
        self.kv = self.stage.kv_pools()
        if self._weight_cache:
            self._in_background(self._save_weights, self._weight_cache)

    def offload_kv(self, manifest: KVManifest) -> None:
        self.drop_stage()
        with self._reading:
            if self._pools.memory:
                self.kv = self._compute(self._pools.on_host, manifest)
        self._compute(_collect, self._device)

    def read_kv(self, query: KVQuery) -> KVData:
        """Not on the compute thread, which may be busy in `import_kv`."""
        return self._pools.read(query)

    def read_blocks(self, pool: Pool, blocks: list[int]) -> KVParts:
        with self._reading, cuda.beside_steps(cuda.find_device(self._device), "mirror"):
            return self._pools.read_blocks(pool, blocks)

    def import_kv(self, manifest: KVManifest, fetch: Fetch) -> None:
        self._compute(self._pools.take, manifest, self._empty_layers, fetch)

    def drop_stage(self) -> None:
        """It runs no more steps, and keeps only its KV."""
        if (step_loop := self.step_loop) and self._device != "cpu":
            self._context.compute.submit(step_loop.stage.release)
        self.step_loop, self._reused = None, {}

    def receive_batch(self, position: int, encoded: bytes) -> None:
        if step_loop := self.step_loop:
            step_loop.receive(position, decode_batch(encoded))

    def halt(self) -> None:
        self._halted.set()
        self.channel.close()
        if self._rendezvous:
            self._rendezvous.close()
        if self._device != "cpu" and (step_loop := self.step_loop):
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

    def _compute(self, work: Callable[..., Any], *args: Any) -> Any:
        return self._context.compute.submit(work, *args).result()

    def _build(self, group: Any) -> Stage:
        spec, report = self.spec.stage_spec, self._on_progress
        most, resident = self.spec.weight_cache_bytes, self.spec.resident_bytes
        with loading(spec.source, report, self.spec.timeout_s) as files:
            report("building the model", 0, 0)
            weights = Weights(spec.source, report, files)
            if spec.device == "cpu" and (most or resident is not None):
                form = spec.dtype, spec.activations
                self._weight_cache = WeightCache(spec.source, form, most, resident)
            reused = self._reused, self._weight_cache, self._context.trace
            return Stage(spec, report, group, weights, *reused)

    def _save_weights(self, cache: WeightCache) -> None:
        self._weight_cache = None
        if not self._halted.wait(_SAVE_AFTER_S):
            cache.save(lambda: not self._halted.is_set())

    def _link(self, hop: Hop) -> tuple[Link, str | None]:
        """The link and, if it is the fallback, why NCCL failed."""
        if hop.kind in ("direct", "socket", "ray"):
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

    def _in_background(self, work: Callable[..., None], *args: Any) -> None:
        threading.Thread(target=work, args=args, daemon=True).start()

    def _watch_gloo(self, link: GlooLink, neighbour: str) -> None:
        try:
            link.heartbeat(self.spec.timeout_s, self._halted)
        except RuntimeError:
            self._on_error(PipelineError(f"its link to the {neighbour} stage is cut"))

    def _watch_receivers(self, receivers: list[Peer]) -> None:
        """The engine's heartbeats may reach two stages that cannot reach each other."""
        try:
            while not self._halted.is_set():
                calls = [receiver.ping(_PING_S) for receiver in receivers]
                ray.get(calls, timeout=self.spec.timeout_s + _PING_S)
        except ray.exceptions.RayError as error:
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


def _collect(device: str) -> None:
    gc.collect()  # A model's modules refer to each other.
    cuda.release_memory(cuda.find_device(device))
