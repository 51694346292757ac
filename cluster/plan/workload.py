"""The steps that a pipeline has run of late, and the cuts that would suit them best.

The LM head costs as much as several layers in a decode and nothing in a prompt, so unless it is
shared no one cut suits both.
"""

from collections import defaultdict

import numpy as np

from cluster.messages import Batch, BatchResult
from cluster.plan import search
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.plan import Plan

_LEAST_GAIN, _OVERLAP = 1.04, 1.1
_BUSY_SHARE = 0.7  # Below this, the busiest stage is not what requests wait for.


class Steps:
    """Sums over some steps. A request here is a chunk that decodes or samples."""

    def __init__(self) -> None:
        self.count = self.requests = self.context = self.prompt_tokens = self.shared_heads = 0
        self.seconds = defaultdict[int, float](float)  # By position in the order of execution.

    def add(self, batch: Batch, result: BatchResult) -> None:
        ends = [c.end for c in batch.chunks if c.sampling or len(c.token_ids) == 1]
        self.count += 1
        self.requests += len(ends)
        self.context += sum(ends)
        self.prompt_tokens += sum(len(chunk.token_ids) for chunk in batch.chunks) - len(ends)
        self.shared_heads += bool(result.head_span)
        for position, span in result.spans_by_position():
            self.seconds[position] += span.end_s - span.start_s

    def costs(self, model: ModelDescription, dtype: str) -> Costs:
        """Of the mean step."""
        requests, context = self.requests / self.count, self.context / max(1, self.requests)
        prompt_tokens, head_share = self.prompt_tokens / self.count, self.shared_heads / self.count
        return Costs(model, dtype, 1, requests, context, prompt_tokens, head_share)


class StepWindow:
    def __init__(self) -> None:
        self.decodes, self.prompts = Steps(), Steps()

    def add(self, batch: Batch, result: BatchResult) -> None:
        has_prompt = any(len(chunk.token_ids) > 1 for chunk in batch.chunks)
        (self.prompts if has_prompt else self.decodes).add(batch, result)

    @property
    def busy_s(self) -> list[float]:
        decodes, prompts = self.decodes.seconds, self.prompts.seconds
        return [decodes[position] + prompts[position] for position in sorted({*decodes, *prompts})]

    def is_saturated(self, seconds: float) -> bool:
        """Not by a lone stream, which runs on one stage at a time and gains from no cut."""
        return sum(self.busy_s) > _OVERLAP * seconds and max(self.busy_s) >= _BUSY_SHARE * seconds


def better_layers(
    model: ModelDescription, dtype: str, plan: Plan, window: StepWindow, seconds: float
) -> tuple[int, ...] | None:
    """Each stage's layers, if others would have run a window of `seconds` clearly sooner."""
    if len(plan.ranges) > len(plan.stages) or not window.is_saturated(seconds):
        return None
    kinds = [steps for steps in (window.decodes, window.prompts) if steps.count]
    barred = np.array([0 if layer.can_begin_range else np.inf for layer in model.layers] + [0])
    tables, costs = [], [steps.costs(model, dtype) for steps in kinds]
    for part in plan.ranges:
        times = barred
        for steps, own in zip(kinds, costs, strict=True):
            # The prediction says only how a stage's measured time would change.
            predicted = own.of_every_range(plan.stages[part.stage].device).compute_s
            times = times + predicted * steps.seconds[part.stage] / predicted[part.start, part.end]
        tables.append(search.table(times, may_skip=False))
    slowest_s, cuts = search.best_cuts(tables)
    is_better = max(window.busy_s) >= _LEAST_GAIN * slowest_s
    return tuple(end - start for _, start, end in cuts) if is_better else None
