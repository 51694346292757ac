"""When a plan shares the LM head, and which batches then leave it to the first stage."""

from dataclasses import replace

import pytest

from cluster.config import load_settings
from cluster.errors import ConfigError
from cluster.messages import Batch, BatchResult, Chunk, Sampling, Scoring, Span
from cluster.plan.balance import gain, rated
from cluster.plan.costs import Costs
from cluster.plan.nodes import Link
from cluster.plan.steps import Sample, StepWindow
from cluster.runtime.executor.head_turns import HeadTurns
from tests.unit.test_planner import model_of, node, plan, split

MODEL = replace(model_of([10**8] * 12, head=4 * 10**8), can_share_head=True)
NODES = [node("a"), node("b")]
DECODE = Chunk([1], 99, [0] * 4, Sampling())


def test_a_shared_head_leaves_the_cut_even_and_takes_no_memory():
    shared, usual = (plan(MODEL, NODES, stages=2, share_head=mode) for mode in ("auto", "off"))
    assert [[count for _, count in split(one)] for one in (shared, usual)] == [[6, 6], [7, 5]]
    assert [entry["shares_lm_head"] for entry in shared.describe()] == [True, False]
    assert not any(entry["shares_lm_head"] for entry in usual.describe())
    even = plan(MODEL, NODES, layers=[6, 6], share_head="off")
    assert [s.load.weight_bytes for s in shared.stages] == [
        s.load.weight_bytes for s in even.stages
    ]


@pytest.mark.parametrize(
    ("model", "nodes", "given"),
    [
        (replace(MODEL, can_share_head=False), NODES, {}),
        (replace(MODEL, head_parameters=10**6), NODES, {}),
        (MODEL, [node(name, link=Link(latency_s=0.2)) for name in "ab"], {}),
        (MODEL, [node("a"), node("b", gpus=1)], {"share_head": "on"}),
        (MODEL, [node("a", cores=4)], {"tp": 2, "share_head": "on"}),
        (MODEL, NODES, {"placement": "v", "share_head": "on"}),
        (MODEL, NODES, {"stages": 1, "share_head": "on"}),
        (MODEL, NODES, {"layers": [8, 4]}),
        (MODEL, NODES, {"optimize": "latency"}),
        (MODEL, NODES, {"link": "ray"}),
        (MODEL, NODES, {"draft": "ngram"}),
    ],
)
def test_it_is_not_shared_where_it_cannot_be_or_would_not_gain(model, nodes, given):
    assert not plan(model, nodes, **{"stages": 2} | given).head_share


def test_asking_for_what_the_model_cannot_do_is_refused():
    with pytest.raises(ConfigError, match=r"share_head is on, but .* tied to the embedding"):
        plan(replace(MODEL, can_share_head=False), NODES, share_head="on")
    with pytest.raises(ConfigError, match=r"share_head is on, but .* draft"):
        plan(MODEL, NODES, share_head="on", draft="ngram")


def turns_of(stages, in_flight, batches):
    turns, taken = HeadTurns(stages), ""
    for number, chunks in enumerate(batches):
        if number >= in_flight:
            turns.returned(number - in_flight)
        taken += "LF"[turns.is_for_first(Batch(number, chunks))]
    return taken


def test_the_ends_take_turns_only_while_decodes_fill_the_pipeline():
    decodes = [[DECODE]] * 7
    assert turns_of(2, 2, decodes) == "LFLFLFL"
    assert turns_of(3, 3, decodes) == "LLFLFLF"
    assert turns_of(2, 1, decodes) == turns_of(3, 2, decodes) == "LLLLLLL"
    for change in {"token_ids": [1, 2]}, {"sampling": None}, {"scoring": Scoring(99, [1], 0)}:
        mixed = [[DECODE], [DECODE, DECODE._replace(**change)], *decodes[:4]]
        assert turns_of(2, 2, mixed) == "LLLFLF"


@pytest.mark.parametrize("shared", [0, 5])
def test_neither_end_looks_slow_for_running_the_head(shared):
    current, window = plan(MODEL, NODES, stages=2), StepWindow()
    layers, head = Span(0, 6), Span(0, 4)
    for number in range(10):
        result = BatchResult(0, spans=[layers, Span(0, 10)])
        if number < shared:
            result = BatchResult(0, spans=[layers, layers], head_span=head)
        window.add(Batch(0, [DECODE] * 4), result, 0)
    sample = window.sample(MODEL, "auto", 0)
    assert sample.seconds == [6 + 0.4 * shared, 10 - 0.4 * shared]
    a, b = (one.speed.flops for one in rated(current, [sample], NODES))
    assert a == pytest.approx(b, rel=0.01)


def test_a_move_that_takes_the_head_off_a_slow_first_stage_is_credited_with_that():
    shared, usual = (plan(MODEL, NODES, layers=[6, 6], share_head=mode) for mode in ("on", "off"))
    slowed = [replace(NODES[0], speed=NODES[0].best_speed.scaled(0.4)), NODES[1]]
    terms = MODEL, load_settings("m").pipeline, shared, usual, slowed
    sample = Sample(Costs(MODEL, "auto", head_share=0.5), [1, 1], 1, False, 99, 0)
    # The cuts are the same, so all of the gain is the head's.
    assert gain(*terms, sample) == pytest.approx(gain(*terms)) == pytest.approx(1.17, abs=0.01)
