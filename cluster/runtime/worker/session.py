"""One rank's part in one chain: its stage, its links, and what it hands to the next chain.

During a move a worker has two, which share their weights and their compute thread.
"""

import gc
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import ray
import torch

from cluster.engine.scheduler import KVManifest
from cluster.errors import PipelineError, one_line
from cluster.model.kv_transfer import KVData, KVQuery
from cluster.model.loading.loader import LoadedWeights
from cluster.model.stage import OnProgress, Stage
from cluster.runtime.ray_env.connect import failure
from cluster.runtime.transport.activations import CollectiveLink, DirectLink, InlineLink, Link
from cluster.runtime.transport.channel import WorkerChannel
from cluster.runtime.transport.messages import BatchMessage, Hop, SessionSpec
from cluster.runtime.transport.process_groups import Rendezvous
from cluster.runtime.transport.tcp import Address
from cluster.runtime.worker.step_loop import StepLoop

_LINK_CHECK_S = 2
_CPU = torch.device("cpu")


class Workshop(NamedTuple):
    """What a worker lends to each of its duties."""

    compute: Executor
    loading: Executor
    on_progress: OnProgress
    on_problem: Callable[[], None]


class Session:
    """The chain calls these in the order in which they stand here."""

    def __init__(self, job: SessionSpec, shop: Workshop, kept: LoadedWeights) -> None:
        self.job, self._shop, self._kept = job, shop, kept
        self.step_loop: StepLoop | None = None
        self.problem: str | None = None
        self._timeout_s = job.settings.stage_timeout
        self._meeting: Rendezvous | None = None
        self._halted = threading.Event()
        self.post = WorkerChannel(job, self._halted, self._on_error)
        self._stash: Callable[[KVQuery], KVData] | None = None
        self._is_warm = False

    @property
    def stage(self) -> Stage:
        assert self.step_loop
        return self.step_loop.stage

    def meet(self, address: tuple[str, int] | None = None) -> tuple[str, int]:
        """Join the chain's rendezvous, or host it."""
        host, port = address or (ray.util.get_node_ip_address(), 0)
        self._meeting = self._meeting or Rendezvous(host, port, self._timeout_s)
        if self._halted.is_set():
            self._meeting.close()
        return self._meeting.address

    def load(self) -> None:
        job, group = self.job, None
        if self._meeting and job.ranks > 1:
            device = torch.device(job.device) if job.device.startswith("cuda") else _CPU
            name = f"the ranks of stage {job.stage}"
            group = self._meeting.join(name, job.rank, job.ranks, device)
        stage = self._shop.loading.submit(self._build, group).result()
        compute = self._shop.compute
        self.step_loop = StepLoop(
            job, stage, group, compute, self._halted, self.post, self._on_error
        )
        self._kept = {}
        if not group:  # Ranks that served two chains at once would wait for each other.
            self.warm_up()

    def open_doors(self, end: int) -> dict[int, Address]:
        return {} if self.job.rank else self.post.open_doors(end, self.receive)

    def connect(self, hops: list[Hop], followers: list[Any]) -> list[int]:
        """Every worker takes its hops in the order of execution, so all can form.

        Gives the positions to which it has no wire, and so will send by Ray call.
        """
        assert self.step_loop
        self.step_loop.lead(followers)
        for hop in hops:
            self.step_loop.connect(hop.position, self._link(hop))
        if onward := [hop for hop in hops if hop.position not in self.job.ranges]:
            self._in_background(self._watch_receivers, [hop.receiver for hop in onward])
        return [hop.position for hop in onward if not self.post.connect(hop)]

    def make_way(self, cargo: KVManifest) -> bool:
        """A GPU has no room for two pools. True if this duty left it, and can serve no more."""
        if self.job.device != "cpu":
            self._stash = self._shop.compute.submit(self.stage.kv_transfer.offload, *cargo).result()
            self.step_loop = None
            gc.collect()
        return self.step_loop is None

    def warm_up(self) -> None:
        if not self._is_warm:
            self._on_progress("preparing kernels (slow only the first time)", 0, 0)
            self._shop.compute.submit(self.stage.warm_up).result()
            self._is_warm = True
        self._on_progress("loaded", 1, 1)

    def blocks_that_fit(self, budget_bytes: int, max_tokens: int) -> int:
        terms = budget_bytes, max_tokens, self.job.settings.max_num_seqs
        return self._shop.compute.submit(self.stage.blocks_that_fit, *terms).result()

    def allocate(self, blocks: int) -> None:
        slots = self.job.settings.max_num_seqs
        self._shop.compute.submit(self.stage.allocate, blocks, slots).result()

    def read_kv(self, query: KVQuery) -> KVData:
        """Not on the compute thread, which may be busy taking."""
        return (self._stash or self.stage.kv_transfer.read_kv)(query)

    def take(self, cargo: KVManifest, fetch: Callable[[KVQuery], list[KVData]]) -> None:
        self._shop.compute.submit(self.stage.kv_transfer.take, *cargo, fetch).result()

    def receive(self, position: int, message: BatchMessage) -> None:
        if step_loop := self.step_loop:
            step_loop.receive(position, message)

    def halt(self) -> None:
        """Drop the work in hand and break the links. The weights stay."""
        self._halted.set()
        self.post.close()
        if self._meeting:
            self._meeting.close()

    def loaded_weights(self, job: SessionSpec) -> LoadedWeights:
        """The weights here that `job` can use."""
        return (
            self.stage.loaded_weights(list(job.ranges.values())) if self.step_loop else self._kept
        )

    def _build(self, group: Any) -> Stage:
        job = self.job
        self._on_progress("building the model", 0, 0)
        return Stage(
            job.source,
            list(job.ranges.values()),
            job.threads,
            job.settings.dtype,
            self._on_progress,
            device=job.device,
            group=group,
            max_graph_seqs=job.settings.max_num_seqs,
            kept=self._kept,
            warm=False,
            quantize=job.settings.quantize,
        )

    def _link(self, hop: Hop) -> Link:
        if hop.kind in ("direct", "socket", "ray"):
            return DirectLink() if hop.kind == "direct" else InlineLink()
        assert self._meeting
        device = self.stage.device if hop.kind == "nccl" else _CPU
        receives = hop.position in self.job.ranges
        group = self._meeting.join(f"link {hop.position}", int(receives), 2, device)
        link = CollectiveLink(group, device, self._on_error)
        if hop.kind == "gloo":
            self._in_background(self._watch_gloo, link, "previous" if receives else "next")
        return link

    def _in_background(self, work: Callable[..., None], *args: Any) -> None:
        threading.Thread(target=work, args=args, daemon=True).start()

    def _watch_gloo(self, link: CollectiveLink, neighbour: str) -> None:
        try:
            link.beat(self._timeout_s, self._halted)
        except RuntimeError:
            self._on_error(PipelineError(f"its link to the {neighbour} stage is cut"))

    def _watch_receivers(self, others: list[Any]) -> None:
        """The engine may reach two stages that cannot reach each other."""
        try:
            while not self._halted.is_set():
                calls = [other.hold.remote(_LINK_CHECK_S) for other in others]
                ray.get(calls, timeout=self._timeout_s + _LINK_CHECK_S)
        except ray.exceptions.RayError as error:
            self._on_error(PipelineError(f"it cannot reach the next stage ({failure(error)})"))

    def _on_progress(self, what: str, done: int, total: int) -> None:
        if self._halted.is_set():  # This is how a load or a download is called off.
            raise PipelineError("its chain was given up")
        self._shop.on_progress(what, done, total)

    def _on_error(self, error: BaseException) -> None:
        if not (self.problem or self._halted.is_set()):
            self.problem = one_line(error)
            self._shop.on_problem()
