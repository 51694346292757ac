"""The actors of one plan: start them, link them, prove that a token passes, and end them."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.errors import CapacityError, PipelineError
from cluster.messages import BLOCK_TOKENS, Batch, BatchResult, Chunk, Sampling
from cluster.plan.devices import GPU_STEP_BYTES, Device
from cluster.plan.plan import Plan
from cluster.runtime import placement
from cluster.runtime.connection import failure
from cluster.runtime.orders import Assignment, Hop, LinkKind, Parcel
from cluster.runtime.worker import StageWorker

_POLL_S = 0.25
_TOKENS_A_THREAD, _MOST_TOKENS, _GPU_TOKENS = 64, 512, 2048


@dataclass(eq=False)
class Member:
    """One rank's actor, and the last that was heard from it."""

    assignment: Assignment
    actor: Any
    progress: tuple[str, int, int] = ("starting", 0, 0)
    facts: dict[str, Any] = field(default_factory=dict)


def link_between(sender: Device, receiver: Device, setting: str) -> LinkKind:
    # NCCL refuses two ranks on one GPU.
    own_gpus = all(device.is_gpu and device.share == 1 for device in (sender, receiver))
    if setting == "ray" or (setting == "auto" and not own_gpus):
        return "ray"
    return "nccl" if own_gpus else "gloo"


class Chain:
    """`start` blocks, and `close` may be called from another thread while it does."""

    def __init__(self, source: ModelSource, plan: Plan, settings: Settings) -> None:
        self.plan, self._source, self._settings = plan, source, settings
        self.members: list[Member] = []
        devices = [stage.device for stage in plan.stages]
        # Small steps fill the pipe sooner, and large ones use a fast device better.
        self.token_budget = settings.max_num_batched_tokens or min(
            _GPU_TOKENS if d.is_gpu else min(_MOST_TOKENS, _TOKENS_A_THREAD * d.threads * d.ranks)
            for d in devices
        )
        self.links: list[LinkKind] = [
            "direct" if a == b else link_between(devices[a], devices[b], settings.link)
            for a, b in pairwise(part.stage for part in plan.ranges)
        ]
        self._group: Any = None
        self._lock, self._closed = threading.Lock(), False

    def ranks_of(self, stage: int) -> list[Member]:
        return [member for member in self.members if member.assignment.stage == stage]

    def start(self, report: Callable[[str], None]) -> None:
        report("placing the stages")
        self._launch(placement.reserve(self.plan, self._settings.stage_timeout))
        members = self.members
        self.first, self.last = (self.ranks_of(self.plan.ranges[i].stage)[0] for i in (0, -1))
        report("loading the stages")
        for member, facts in zip(members, self._each(members, "prepare"), strict=True):
            member.facts = facts
        if len(members) > len(self.plan.stages) or {"gloo", "nccl"} & set(self.links):
            self._each(members, "meet", *self._each([self.first], "meet"))
        self._each(members, "load")

        report("warming up")
        self._size_pool()
        self._finish({member: self._connect(member) for member in members})
        self.send(Batch(0, [Chunk([0], 0, [0], Sampling(), slot=0)]))
        [packed] = self._finish({self.last: self.results()})
        result: BatchResult = pickle.loads(packed)[0]
        if result.error:
            raise PipelineError(f"during warm-up, {result.error}")

    def send(self, batch: Batch) -> None:
        self.first.actor.receive.remote(0, Parcel(batch, {}, []).packed())

    def results(self) -> Any:
        """A reference to the next finished batches, pickled."""
        return self.last.actor.results.remote()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            group, self._group = self._group, None
        if group and ray.is_initialized():
            for member in self.members:
                ray.kill(member.actor)
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(group)

    def _launch(self, group: Any) -> None:
        with self._lock:
            if self._closed:
                remove_placement_group(group)
                raise PipelineError("the pipeline was closed")
            self._group = group
            stages = enumerate(self.plan.stages)
            places = [(i, rank) for i, stage in stages for rank in range(stage.device.ranks)]
            self.members = [self._member(bundle, *place) for bundle, place in enumerate(places)]

    def _member(self, bundle: int, stage: int, rank: int) -> Member:
        plan, device = self.plan, self.plan.stages[stage].device
        ranges = {i: (p.start, p.end) for i, p in enumerate(plan.ranges) if p.stage == stage}
        assignment = Assignment(
            f"rank {rank} of " * (device.ranks > 1) + plan.stage_name(stage),
            self._source, self._settings, ranges,
            "cuda:0" if device.is_gpu else "cpu",  # Ray shows each actor only its own GPU.
            device.threads, stage, rank, device.ranks,
        )  # fmt: skip
        resources = placement.bundle_of(device)
        options = {
            "num_cpus": resources.get("CPU", 0),
            "num_gpus": resources.get("GPU", 0),
            "max_concurrency": 6 + len(ranges),  # Some threads sit in long polls.
            "enable_task_events": False,  # Every hop would otherwise be reported to the head.
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle),
        }
        return Member(assignment, ray.remote(StageWorker).options(**options).remote(assignment))

    def _size_pool(self) -> None:
        """The plan guessed what a step takes of a GPU's memory. A trial step measures it."""
        plan, trials, limits = self.plan, {}, [self.plan.most_blocks]
        for member in self.members:
            stage = plan.stages[member.assignment.stage]
            if member.assignment.device == "cpu":
                limits.append(stage.kv_capacity_tokens // BLOCK_TOKENS)
                continue
            kv_bytes = stage.kv_capacity_tokens * stage.load.kv_bytes_per_token
            budget = stage.load.weight_bytes + kv_bytes + GPU_STEP_BYTES
            trials[member] = member.actor.blocks_that_fit.remote(budget, self.token_budget)
        for member, blocks in zip(trials, self._finish(trials), strict=True):
            if blocks < plan.least_blocks:
                raise CapacityError(
                    f"after a trial step, {member.assignment.name} has room for only "
                    f"{blocks * BLOCK_TOKENS} tokens of KV: "
                    "lower --max-num-batched-tokens or --max-model-len"
                )
            limits.append(blocks)
        self.plan = replace(plan, kv_blocks=min(limits))

    def _connect(self, member: Member) -> Any:
        job, hops, followers = member.assignment, [], []
        if job.rank == 0:
            followers = [other.actor for other in self.ranks_of(job.stage)[1:]]
            hops = [
                Hop(position, kind, self.ranks_of(self.plan.ranges[position].stage)[0].actor)
                for position, kind in enumerate(self.links, start=1)
                if job.ranges.keys() & {position - 1, position}
            ]
        return member.actor.connect.remote(self.plan.kv_blocks, hops, followers)

    def _each(self, members: list[Member], method: str, *args: Any) -> list[Any]:
        return self._finish({m: getattr(m.actor, method).remote(*args) for m in members})

    def _finish(self, calls: dict[Member, Any]) -> list[Any]:
        """Wait on some calls for as long as every worker has a pulse."""
        patience_s = self._settings.node_wait + self._settings.stage_timeout
        while True:
            done, busy = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_POLL_S)
            answers = [_get(member, call, None) for member, call in calls.items() if call in done]
            for member, call in [(member, member.actor.pulse.remote()) for member in self.members]:
                member.progress, problem = _get(member, call, patience_s)
                if problem:
                    raise PipelineError(f"{member.assignment.name} did not start: {problem}")
            if not busy:
                return answers


def _get(member: Member, call: Any, timeout_s: float | None) -> Any:
    try:
        return ray.get(call, timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise PipelineError(f"{member.assignment.name} did not start: {failure(error)}") from error
