"""The planner, against brute force and against common sense."""

import random
import re
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import pytest

from cluster.config import load_settings
from cluster.errors import CapacityError, ConfigError
from cluster.messages import AttentionShape
from cluster.plan.choosing import advice
from cluster.plan.choosing.planner import (
    plan_pipeline,
    propose_degree,
)
from cluster.plan.costs import Costs
from cluster.plan.description import LayerDescription, ModelDescription, Packing
from cluster.plan.devices import candidates
from cluster.plan.nodes import GB, Link, Node, Speed, nodes_of_replica
from cluster.plan.splits.split import LayerRange
from cluster.runtime.executor.chain_config import token_budget

SHAPE = AttentionShape(8, 2, 64, 0.125)


def model_of(sizes, head=10**7):
    layers = tuple(LayerDescription(size, SHAPE) for size in sizes)
    halves = tuple(
        LayerDescription(size // 2, replace(SHAPE, heads=4, kv_heads=1)) for size in sizes
    )
    return ModelDescription(layers, head, head, head, 2, 512, 20_000, 1024, {2: halves})


def node(name, memory_gb=100, speed=1.0, cores=1, host_gb=0, **rest):
    """With `gpus`, `memory_gb` is each one's."""
    if rest.get("gpus"):
        memory_gb, rest["gpu_memory_bytes"] = host_gb, int(memory_gb * GB)
    return Node(name, name, cores, int(memory_gb * GB), Speed(1e10, 1e11).scaled(speed), **rest)


def plan(model, nodes, /, **given):
    return plan_pipeline(model, nodes, load_settings("m", **given))


def split(result):
    return [(result.stages[r.stage].device.node.id, r.end - r.start) for r in result.ranges]


def brute_force(model, orders, key=None):
    """The best (slowest stage, all stages) over every cut of each order, or Nones."""
    costs, layers, times = Costs(model, "auto"), len(model.layers), []
    for order in orders:
        for cuts in combinations(range(1, layers), len(order) - 1):
            spans = zip(order, pairwise((0, *cuts, layers)), strict=True)
            loads = [(d, costs.of_ranges(d, [LayerRange(0, *span)])) for d, span in spans]
            if all(x.weight_bytes + 1024 * x.token_bytes[0] <= d.memory_bytes for d, x in loads):
                steps = [load.step_s for _, load in loads]
                times.append((max(steps), sum(steps)))
    return min(times, key=key, default=(None, None))


@pytest.mark.parametrize("freedom", ["cuts", "order", "devices"])
def test_the_plan_is_the_best_there_is(freedom):
    outcomes = set()
    for seed in range(40):
        draw = random.Random(seed)
        sizes = [draw.randint(10**6, 3 * 10**8) for _ in range(draw.randint(4, 7))]
        model = model_of(sizes, head=draw.randint(10**6, 3 * 10**8))
        nodes = [
            node(
                name, draw.uniform(0.6, 3), draw.uniform(0.1, 2), link=Link(draw.random() / 30, 1e6)
            )
            for name in "abcd"[: draw.randint(2, 4 if freedom == "cuts" else 3)]
        ]
        given = {"cuts": {"nodes": [n.id for n in nodes]}, "order": {"stages": 2}, "devices": {}}
        devices = candidates(nodes, load_settings("m")).devices
        orders = {
            "cuts": [devices],
            "order": list(permutations(devices, 2)),
            "devices": [order for count in (1, 2, 3) for order in permutations(devices, count)],
        }
        best, its_latency = brute_force(model, orders[freedom])
        outcomes.add(best is None)
        if best is None:
            with pytest.raises(CapacityError, match="does not fit"):
                plan(model, nodes, **given[freedom])
        else:
            result = plan(model, nodes, **given[freedom])
            if result.slowest_s != pytest.approx(best, rel=1e-8):  # A device was not worth its hop.
                assert freedom == "devices" and result.left_out, seed
                assert 1 < (result.slowest_s / best) ** 3 < its_latency / result.latency_s, seed
            assert result.kv_tokens >= 1024
            _, quickest = brute_force(model, orders[freedom], key=lambda times: times[1])
            for_latency = plan(model, nodes, optimize="latency", **given[freedom])
            assert 1 - 1e-8 < for_latency.latency_s / quickest <= 1.03, seed
    assert outcomes == {True, False}


def test_every_layer_count_to_40_on_every_stage_count():
    for layers in range(1, 41):
        model = model_of([10**6] * layers)
        for stages in range(1, layers + 1):
            ranges = plan(model, [node("a", cores=2)], stages=stages).ranges
            assert [part.stage for part in ranges] == list(range(stages))
            assert [i for r in ranges for i in range(r.start, r.end)] == list(range(layers))
            assert all(part.end > part.start for part in ranges)
        with pytest.raises(ConfigError, match="each needs a layer"):
            plan(model, [node("a")], stages=layers + 1)


def test_a_slow_node_gets_fewer_layers_and_a_hopeless_one_none():
    model = model_of([10**8] * 30, head=1)
    result = plan(model, [node("a"), node("b", speed=0.5), node("c", speed=0.01)])
    assert sorted(split(result)) == [("a", 20), ("b", 10)]
    assert [device.node.id for device in result.left_out] == ["c"]


def test_memory_limits_a_fast_node_and_the_head_counts():
    assert dict(split(plan(model_of([10**8] * 30, 1), [node("a", 2, 9), node("b")])))["a"] == 6
    heavy_head = model_of([10**8] * 30, head=2 * 10**9)  # Half of the tokens skip it.
    assert [count for _, count in split(plan(heavy_head, [node("a"), node("b")]))] == [20, 10]


def test_many_unequal_nodes_beat_their_given_order():
    draw = random.Random(1)
    model = model_of([10**9] * 128, head=3 * 10**9)
    nodes = [node(f"n{i}", draw.uniform(12, 40), draw.uniform(0.3, 3)) for i in range(64)]
    free, fixed = plan(model, nodes), plan(model, nodes, nodes=[n.id for n in nodes])
    assert free.slowest_s < fixed.slowest_s
    assert free == plan(model, nodes)


@pytest.mark.parametrize(
    ("cores", "stages", "threads"), [(8, 2, [4, 4]), (5, 2, [2, 3]), (2, 4, [1] * 4), (4, 1, [4])]
)
def test_stages_share_out_one_machine(cores, stages, threads):
    result = plan(model_of([10**6] * 8), [node("a", cores=cores)], stages=stages)
    assert sorted(stage.device.threads for stage in result.stages) == threads


def test_stages_on_one_machine_share_one_memory_budget():
    model, machine = model_of([10**8] * 20, head=1), node("a", 6, cores=2)
    result = plan(model, [machine], layers=[19, 1], kv_mirror="off")
    used = sum(
        s.load.weight_bytes + s.load.token_bytes[0] * result.kv_tokens for s in result.stages
    )
    assert 0.99 * 4.4 * GB < used <= 4.4 * GB  # Nine tenths, less what two workers take.


def test_v_placement_holds_tied_weights_once():
    model, nodes = model_of([10**6] * 8), [node("a"), node("b")]
    held = [
        sum(stage.load.weight_bytes for stage in plan(model, nodes, chunks=2, placement=p).stages)
        for p in ("interleaved", "v")
    ]
    assert held[0] - held[1] == 2 * 10**7


def test_nodes_by_address_label_or_schedule():
    model = model_of([10**7] * 8, head=1)
    nodes = [node("a", cores=2), node("b", labels={"zone": "x"}), node("c", labels={"zone": "x"})]
    assert [name for name, _ in split(plan(model, nodes, nodes="c,a"))] == ["c", "a"]
    assert {name for name, _ in split(plan(model, nodes, nodes="zone=x"))} == {"b", "c"}
    assert [name for name, _ in split(plan(model, nodes, nodes="a,b,a"))] == ["a", "b", "a"]
    assert split(plan(model, nodes, schedule={"a": [5, 8], "c": [0, 5]})) == [("c", 5), ("a", 3)]
    with pytest.raises(CapacityError, match=r"no node matches 'zone=y' \(the cluster has: a, b, c"):
        plan(model, nodes, nodes="zone=y")


def test_given_cuts_still_get_the_best_devices():
    nodes = [node("slow", speed=0.2), node("fast"), node("middling", speed=0.5)]
    assert split(plan(model_of([10**8] * 9), nodes, layers=[2, 7])) == [
        ("middling", 2),
        ("fast", 7),
    ]


def test_too_many_stages_says_needed_against_free():
    with pytest.raises(CapacityError, match=r"3 needed .* 2 free \(a: 1 CPU, b: 1 CPU\)"):
        plan(model_of([10**6] * 8), [node("a"), node("b")], stages=3)


def test_a_model_that_does_not_fit_says_by_how_much_and_the_advice_works():
    model, nodes = model_of([10**9] * 8, head=1), [node("a", 5), node("b", 5)]
    with pytest.raises(
        CapacityError, match=r"needs 16\.0 GB .* 8\.0 GB short.* 3 more nodes like a"
    ):
        plan(model, nodes)
    long = replace(model_of([10**8] * 8), max_positions=2**20)
    with pytest.raises(CapacityError) as caught:
        plan(long, nodes)
    length = int(re.search(r"--max-model-len (\d+)", str(caught.value))[1])
    assert plan(long, nodes, max_model_len=length).kv_tokens >= length
    with pytest.raises(CapacityError):
        plan(long, nodes, max_model_len=length + 32)


def test_ranks_stay_on_one_node_and_a_degree_is_proposed_for_like_gpus():
    model = model_of([10**9] * 16)
    nodes = [node(name, 24, 50, gpus=gpus) for name, gpus in (("a", 3), ("b", 2), ("c", 1))]
    assert sorted(name for name, _ in split(plan(model, nodes, tp=2))) == ["a", "b"]
    assert [stage.device.ranks for stage in plan(model, nodes, tp=[1, 2]).stages] == [1, 2]
    with pytest.raises(CapacityError, match="a stage's ranks on one node"):
        plan(model, nodes, tp=2, stages=3)
    pairs, settings = [node(name, 24, 50, gpus=2) for name in "ab"], load_settings("m")
    proposal = propose_degree(model, pairs, settings)
    assert proposal == plan(model, pairs, tp="auto") == plan(model, pairs, tp=2)
    assert proposal.latency_s < 0.6 * plan(model, pairs).latency_s
    assert propose_degree(model, [node("a", cores=8)], settings) is None


def test_replicas_get_whole_nodes_or_shares_of_one():
    def shares(nodes, replicas):
        settings = load_settings("m", replicas=replicas)
        return [
            [(n.id, n.cores, n.memory_bytes // GB) for n in nodes_of_replica(nodes, settings, i)]
            for i in range(replicas)
        ]

    assert shares([node("a"), node("b", cores=2), node("c")], 2) == [
        [("b", 2, 100)],
        [("a", 1, 100), ("c", 1, 100)],
    ]
    assert shares([node("a", cores=8)], 2) == [[("a", 4, 50)]] * 2


def test_on_gpus_the_default_number_of_requests_grows_with_the_stages():
    model, gpus = model_of([10**7] * 40), [node(f"g{i}", gpus=4) for i in range(5)]
    assert [plan(model, gpus, stages=count).max_seqs for count in (1, 4, 20)] == [64, 256, 1024]
    assert plan(model, gpus, stages=4, max_num_seqs=10).max_seqs == 10
    assert plan(model, [gpus[0], node("cpu")], nodes=["g0", "cpu"], stages=2).max_seqs == 64
    recurrent = replace(model, layers=(replace(model.layers[0], state_bytes=8),) * 40)
    assert plan(recurrent, gpus, stages=4).max_seqs == 64


def test_on_gpus_the_most_kv_wins_among_splits_of_nearly_equal_speed():
    """The head and the embedding take equal memory, but only the head takes time."""
    model = model_of([10**8] * 160, head=4 * 10**8)
    gpus = [node(name, memory_gb=20.8, gpus=1) for name in "ab"]
    chosen, fastest = plan(model, gpus, stages=2), plan(model, gpus, layers=[81, 79])
    assert [count for _, count in split(chosen)] == [80, 80]
    assert fastest.slowest_s < chosen.slowest_s < 1.03 * fastest.slowest_s
    assert chosen.kv_tokens > 1.5 * fastest.kv_tokens
    # With KV to spare, nothing is gained by a slower split.
    roomy = plan(model, [node(name, gpus=1) for name in "ab"], stages=2)
    assert [count for _, count in split(roomy)] == [81, 79]


def test_a_machine_is_added_only_for_a_gain_worth_its_hop():
    model, pair = model_of([10**8] * 64), [node("a"), node("b")]
    slow, fair = (node("c", speed=speed) for speed in (0.04, 0.5))
    forced = plan(model, [*pair, slow], stages=3)
    chosen = plan(model, [*pair, slow])
    assert forced.slowest_s < chosen.slowest_s and forced.latency_s > 1.3 * chosen.latency_s
    assert chosen.node_ids == {"a", "b"} and len(plan(model, [*pair, fair]).stages) == 3


def test_for_latency_the_fastest_device_takes_all_it_can_and_equal_ones_share():
    model = model_of([10**8] * 20)
    assert split(plan(model, [node("a"), node("b", speed=2)], optimize="latency")) == [("b", 20)]
    equal = plan(model, [node("a", 4), node("b", 4)], optimize="latency")
    assert [count for _, count in split(equal)] == [10, 10]


def test_rates_follow_from_the_time_to_read_the_weights():
    """Each of two stages reads 2 GB at 10 GB/s, and a crowd keeps both busy."""
    model, settings = model_of([10**9] * 2, head=1000), load_settings("m", max_num_seqs=4)
    found = advice.rates(model, plan_pipeline(model, [node("a"), node("b")], settings), settings)
    assert found == pytest.approx((2.5, 10, 4), rel=0.03)


def test_an_option_is_named_only_if_it_is_much_better():
    model, settings = model_of([5 * 10**8] * 64), load_settings("m")
    quarter = tuple(
        replace(x, packed=Packing(x.parameters, x.parameters // 2)) for x in model.layers
    )
    rounded = {"int4": replace(model, layers=quarter)}

    def named(gpu_gb):
        nodes = [node("gpus", gpu_gb, speed=80, gpus=2), node("cpu", 128, speed=4)]
        chosen = plan_pipeline(model, nodes, settings)
        return list(advice.better_options(model, rounded, chosen, nodes, settings))

    assert named(24) == ["--quantize int4"] and named(80) == []


@pytest.mark.parametrize(
    ("chosen", "cores", "stages", "tokens"),
    [
        (1, 1, 1, 48), (1, 2, 1, 96), (1 / 4, 2, 1, 384), (1 / 8, 2, 1, 512), (1 / 8, 2, 2, 256),
        (1 / 8, 8, 2, 384), (1 / 32, 1, 2, 512),
    ],
)  # fmt: skip
def test_a_step_has_enough_tokens_for_each_expert_that_it_reads(chosen, cores, stages, tokens):
    model, settings = model_of([10**8]), load_settings("m", stages=stages).pipeline
    sparse = replace(model.layers[0], expert_parameters=10**7, chosen_share=chosen)
    model = replace(model, layers=(*model.layers, sparse), split_layers={})
    plan = plan_pipeline(model, [node(name, cores=cores) for name in "ab"[:stages]], settings)
    assert token_budget(plan, settings.scheduler) == tokens
