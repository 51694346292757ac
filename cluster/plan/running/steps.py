"""Sums over the steps that a chain has run in a window of time."""

from collections import defaultdict
from typing import NamedTuple

from cluster.messages import Batch, BatchResult
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription

_LEAST_STEPS = 4
# Steps are alike if their contexts are within this ratio, or are both short.
_LIKE_CONTEXT, _SHORT_CONTEXT = 1.5, 1024


class Sample(NamedTuple):
    """A window's mean step, of decodes if it had enough and otherwise of prompts."""

    costs: Costs
    seconds: list[float]  # By position in the order of execution.
    stretch: float  # A batch's turn, with its links and waits, over the slowest range's time.
    has_prompts: bool
    context: float
    end_s: float

    def is_like(self, other: "Sample") -> bool:
        """Whether the cost model errs alike for both, so that their times can be compared."""
        short, long = sorted(sample.context + _SHORT_CONTEXT for sample in (self, other))
        return self.has_prompts == other.has_prompts and long <= _LIKE_CONTEXT * short


class _Steps:
    """A request here is a chunk that decodes or samples."""

    def __init__(self) -> None:
        self.count = self.requests = self.context = self.prompt_tokens = self.longest_contexts = 0
        self.seconds = defaultdict[int, float](float)

    def add(self, batch: Batch, result: BatchResult) -> None:
        ends = [c.end for c in batch.chunks if c.sampling or len(c.token_ids) == 1]
        self.count += 1
        self.requests += len(ends)
        self.context += sum(ends)
        self.longest_contexts += max(chunk.end for chunk in batch.chunks)
        self.prompt_tokens += sum(len(chunk.token_ids) for chunk in batch.chunks) - len(ends)
        for position, span in enumerate(result.spans):
            self.seconds[position] += span.end_s - span.start_s


class StepWindow:
    def __init__(self) -> None:
        self._decodes, self._prompts, self._turns_s = _Steps(), _Steps(), 0.0

    def add(self, batch: Batch, result: BatchResult, turn_s: float) -> None:
        """`turn_s` is its trip, divided among the batches that the chain can run at once."""
        has_prompt = any(len(chunk.token_ids) > 1 for chunk in batch.chunks)
        (self._prompts if has_prompt else self._decodes).add(batch, result)
        self._turns_s += turn_s

    def sample(self, model: ModelDescription, dtype: str, now_s: float) -> Sample | None:
        """None until it has enough steps."""
        kinds = self._decodes, self._prompts
        if not (steps := next((kind for kind in kinds if kind.count >= _LEAST_STEPS), None)):
            return None
        positions = sorted(steps.seconds)
        busiest_s = max(sum(kind.seconds[at] for kind in kinds) for at in positions)
        requests, context = steps.requests / steps.count, steps.context / max(1, steps.requests)
        return Sample(
            Costs(model, dtype, 1, requests, context, steps.prompt_tokens / steps.count),
            [steps.seconds[at] / steps.count for at in positions],
            self._turns_s / busiest_s,
            steps is self._prompts,
            steps.longest_contexts / steps.count,
            now_s,
        )
