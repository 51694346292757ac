"""The actors of one plan: start them, link them, prove that a token passes, and end them."""

import contextlib
import pickle
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.checkpoint.source import ModelSource
from cluster.config import Settings
from cluster.errors import PipelineError
from cluster.messages import Batch, BatchResult, Chunk, Sampling
from cluster.plan.plan import Plan
from cluster.runtime import placement
from cluster.runtime.connection import failure
from cluster.runtime.worker import Assignment, Parcel, StageWorker

_POLL_S = 0.25


class Chain:
    """`start` blocks, and `close` may be called from another thread while it does."""

    def __init__(self, source: ModelSource, plan: Plan, settings: Settings) -> None:
        self.plan, self._source, self._settings = plan, source, settings
        self.actors: list[Any] = []  # One for each stage.
        self.reports: list[dict[str, Any]] = []
        self.progress = [("starting", 0, 0)] * len(plan.stages)
        self._group: Any = None
        self._lock, self._closed = threading.Lock(), False

    def start(self, report: Callable[[str], None]) -> None:
        plan = self.plan
        report("placing the stages")
        group = placement.reserve(plan, self._settings.stage_timeout)
        with self._lock:
            self._group = group
            if self._closed:
                remove_placement_group(group)
                raise PipelineError("the pipeline was closed")
            self.actors = [self._launch(stage) for stage in range(len(plan.stages))]
        report("loading the stages")
        self.reports = self._finish({i: actor.load.remote() for i, actor in enumerate(self.actors)})

        report("warming up")
        following: list[dict[int, Any]] = [{} for _ in plan.stages]
        for position, part in enumerate(plan.ranges[:-1]):
            following[part.stage][position] = self.actors[plan.ranges[position + 1].stage]
        terms = plan.kv_blocks, self._settings.stage_timeout
        self._finish({i: a.connect.remote(following[i], *terms) for i, a in enumerate(self.actors)})
        self.send(Batch(0, [Chunk([0], 0, [0], Sampling())]))
        [packed] = self._finish({plan.ranges[-1].stage: self.results()})
        result: BatchResult = pickle.loads(packed)[0]
        if result.error:
            raise PipelineError(f"during warm-up, {result.error}")

    def send(self, batch: Batch) -> None:
        self.actors[self.plan.ranges[0].stage].receive.remote(0, Parcel(batch, {}, []).packed())

    def results(self) -> Any:
        """A reference to the next finished batches, pickled."""
        return self.actors[self.plan.ranges[-1].stage].results.remote()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            actors, group, self._group = self.actors, self._group, None
        if group and ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(group)

    def _launch(self, stage: int) -> Any:
        plan, device = self.plan, self.plan.stages[stage].device
        ranges = {i: (p.start, p.end) for i, p in enumerate(plan.ranges) if p.stage == stage}
        assignment = Assignment(
            plan.stage_name(stage), self._source, ranges, device.threads, self._settings.dtype
        )
        bundle = placement.bundle_of(device)
        options = {
            "num_cpus": bundle.get("CPU", 0),
            "num_gpus": bundle.get("GPU", 0),
            "max_concurrency": 6 + len(ranges),  # Some threads sit in long polls.
            "enable_task_events": False,  # They cost more than a hop does.
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, stage),
        }
        return ray.remote(StageWorker).options(**options).remote(assignment)

    def _finish(self, calls: dict[int, Any]) -> list[Any]:
        """Wait on a call to each of some stages, for as long as every stage has a pulse."""
        patience_s = self._settings.node_wait + self._settings.stage_timeout
        while True:
            done, busy = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_POLL_S)
            answers = [
                self._get(stage, call, None) for stage, call in calls.items() if call in done
            ]
            for stage, call in enumerate([a.pulse.remote() for a in self.actors]):
                self.progress[stage], problem = self._get(stage, call, patience_s)
                if problem:
                    raise PipelineError(f"{self.plan.stage_name(stage)} did not start: {problem}")
            if not busy:
                return answers

    def _get(self, stage: int, call: Any, timeout_s: float | None) -> Any:
        try:
            return ray.get(call, timeout=timeout_s)
        except ray.exceptions.RayError as error:
            name = self.plan.stage_name(stage)
            raise PipelineError(f"{name} did not start: {failure(error)}") from error
