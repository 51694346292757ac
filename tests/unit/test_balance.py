"""What measured steps say of nodes and of splits."""

from dataclasses import replace

import pytest

from cluster.config import load_settings
from cluster.messages import Batch, BatchResult, Chunk, Span
from cluster.plan.running import balance
from cluster.plan.running.steps import StepWindow
from tests.unit.test_planner import model_of, node, plan

MODEL = replace(model_of([10**7] * 32), head_parameters=1, vocab_size=1)
NODES = A, B, C = [node(name) for name in "abc"]


def sample(seconds, tokens=1, context=99, turn_s=0):
    window = StepWindow()
    for _ in range(9):
        batch = Batch(1, [Chunk([1] * tokens, context, [], None)] * 4)
        window.add(batch, BatchResult(0, spans=[Span(0, s) for s in seconds]), turn_s)
    return window.sample(MODEL, "auto", 0)


def slowdowns(layers, *windows, nodes=NODES):
    current = plan(MODEL, NODES[: len(layers)], layers=layers, nodes=list("abc")[: len(layers)])
    rated = balance.rated(current, list(map(sample, windows)), nodes)
    return pytest.approx([A.speed.flops / one.speed.flops for one in rated], rel=0.02)


def test_steps_compare_only_the_nodes_that_ran_them():
    assert slowdowns([16, 16], (1, 3)) == [1, 3, 1]
    assert slowdowns([16, 16], (50, 50)) == [1, 1, 1] == slowdowns([32], (50,))


def test_steps_correct_a_timing_from_a_busy_moment():
    assert slowdowns([16, 16], (1, 1), nodes=[node("a", speed=0.25), B]) == [4, 4]


def test_one_odd_window_changes_nothing():
    assert slowdowns([16, 16], (1, 1), (1, 9), (1, 1)) == [1, 1, 1]


def test_a_fixed_cost_is_not_charged_to_a_few_layers_and_favours_no_equal_stage():
    assert slowdowns([31, 1], (33, 3)) == [1, 1, 1]
    assert slowdowns([11, 11, 10], (13.1, 13, 12)) == [1, 1, 1]


def test_a_splits_pace_counts_its_links():
    one, two, settings = plan(MODEL, [A]), plan(MODEL, [A, B], stages=2), load_settings("m")

    def gain(turn_s):
        before = balance.pace(one, sample([2], turn_s=2), settings)
        return before / balance.pace(two, sample([1, 1], turn_s=turn_s), settings)

    assert (gain(1), gain(4)) == pytest.approx((2, 0.5))


def test_only_like_work_is_compared():
    usual = sample([1])
    assert usual.is_like(sample([9], context=300))
    assert not (usual.is_like(sample([1], tokens=9)) or usual.is_like(sample([1], context=9000)))
