"""What a move for speed really gained, and which such moves are not to be tried again yet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cluster.config import PipelineSettings
from cluster.plan.nodes import Node, Speed
from cluster.plan.plan import Plan
from cluster.plan.running import balance
from cluster.plan.running.steps import Sample

SAME_NODES = ""  # In place of a node's id: any move that brings in no node.
_LEAST_SAMPLES = 3
_HOLD_GROWTH = 4
_WORSENED = 1.3


class Record(NamedTuple):
    """A split, and its latest steps."""

    plan: Plan
    samples: Sequence[Sample]
    settings: PipelineSettings

    def times_as_fast_as(self, other: "Record") -> float | None:
        """At their best, since noise only ever slows. None if their work was too different."""
        if not self.samples:
            return None
        ours, theirs = (
            [
                balance.pace(record.plan, sample, record.settings)
                for sample in record.samples
                if sample.is_like(self.samples[-1])
            ]
            for record in (self, other)
        )
        return min(theirs) / min(ours) if theirs and len(ours) >= _LEAST_SAMPLES else None


class Trial(NamedTuple):
    before: Record
    nodes: Sequence[Node]  # As timed just before the move.
    plan: Plan
    least_gain: float

    @property
    def changes(self) -> set[str]:
        return self.plan.node_ids - self.before.plan.node_ids or {SAME_NODES}

    def is_of(self, current: Record) -> bool:
        """Not once another move or a repartition has followed."""
        return self.plan.is_like(current.plan) and self.before.settings is current.settings

    def slowdown(self, speeds: dict[str, Speed]) -> float:
        """How much slower the old split would be now, when some of its nodes have `speeds`."""
        plan, samples, settings = self.before
        nodes = [replace(node, speed=speeds.get(node.id, node.speed)) for node in self.nodes]
        now_s, then_s = (
            balance.predicted_s(samples[-1].costs, plan, timed, settings)
            for timed in (nodes, self.nodes)
        )
        return max(1, now_s / then_s)


class _Hold(NamedTuple):
    until_s: float
    seconds: float
    before: Record


class Holds:
    """Each hold on the same change lasts longer. It ends early if the pipeline slows down."""

    def __init__(self) -> None:
        self._holds: dict[str, _Hold] = {}

    def add(self, changes: set[str], before: Record, now_s: float, least_s: float) -> None:
        for change in changes:
            last = self._holds.get(change)
            seconds = max(least_s, last.seconds * _HOLD_GROWTH if last else 0)
            self._holds[change] = _Hold(now_s + seconds, seconds, before)

    def forget(self, changes: set[str]) -> None:
        for change in changes:
            self._holds.pop(change, None)

    def held(self, current: Record, now_s: float) -> set[str]:
        return {
            change
            for change, hold in self._holds.items()
            if now_s < hold.until_s and _WORSENED * (current.times_as_fast_as(hold.before) or 1) > 1
        }
