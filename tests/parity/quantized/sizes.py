"""The planner's bytes against those that stages really hold."""

import pytest

from cluster.config import load_settings
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.costs import Costs
from cluster.plan.nodes import GB, Node
from cluster.plan.splits.split import LayerRange
from cluster.runtime.model_info import inspect_model


def planned_bytes(folder, ranges, **settings):
    settings = load_settings(folder, stages=1, **settings)
    model = inspect_model(settings).description
    plan = plan_pipeline(model, [Node("n", "10.0.0.1", cores=2, memory_bytes=8 * GB)], settings)
    costs, device = Costs(model, settings.model.dtype, state_slots=0), plan.stages[0].device
    return [costs.of_ranges(device, [LayerRange(0, *layers)]).weight_bytes for layers in ranges]


def assert_planned_bytes(folder, chain, **settings):
    """Matrices as small as the tests' are padded by a noticeable share."""
    held = [stage.weight_bytes for stage in chain.stages]
    planned = planned_bytes(folder, chain.ranges, **settings)
    assert planned == pytest.approx(held, rel=0.08), (planned, held)
