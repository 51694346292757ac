"""Plans for a pipeline that is running: after a loss, for a move, and as nodes change speed."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from cluster.checkpoint.meta import Topology
from cluster.config import load_settings
from cluster.errors import CapacityError, ConfigError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.nodes import allowed
from cluster.plan.running import replan
from cluster.plan.running.move_memory import fits_beside
from cluster.runtime.model_info import ModelInfo
from cluster.runtime.nodes.shard_map import ShardMap
from tests.unit.test_planner import model_of, node, plan, split

MODEL = model_of([10**8] * 12)  # 2.4 GB.
A, B, C, D = (node(name) for name in "abcd")


def after_loss(current, nodes, /, **given):
    settings = load_settings("m", **given)
    return split(replan.replan(MODEL, current, allowed(nodes, settings), settings))


def test_a_free_node_stands_in_for_a_lost_one_and_no_other_layer_moves():
    current = plan(MODEL, [A, B, C], layers=[5, 3, 4])
    assert after_loss(current, [A, B, C, D]) == split(current)
    small, fast = node("small", memory_gb=1, speed=9), node("fast", speed=2)
    assert after_loss(current, [small, D, fast, C, A]) == [("a", 5), ("fast", 3), ("c", 4)]


def test_survivors_keep_their_order_even_against_a_pinned_split():
    given = {"nodes": ["c", "b", "a"], "layers": [5, 3, 4]}
    assert after_loss(plan(MODEL, [A, B, C], **given), [A, C, D], **given) == [("c", 6), ("a", 6)]


def test_a_lone_survivor_takes_every_layer_in_one_stage_if_they_fit():
    current = plan(MODEL, [A, B], stages=2, placement="v")
    assert after_loss(current, [A], stages=2, placement="v") == [("a", 12)]
    with pytest.raises(CapacityError, match=r"does not fit.* GB short"):
        after_loss(current, [node("a", memory_gb=2)], stages=2)
    with pytest.raises(CapacityError, match="0 free"):
        after_loss(current, [])


def test_tensor_parallelism_is_given_up_only_when_it_must_be():
    wide = [node(name, cores=2) for name in "abc"]
    settings = load_settings("m", stages=2, tp=2)
    current = plan_pipeline(MODEL, wide[:2], settings)
    for nodes, ranks in [(wide[1:], [2, 2]), (wide[:1], [2]), ([C, D], [1, 1])]:
        stages = replan.replan(MODEL, current, nodes, settings).stages
        assert [stage.device.ranks for stage in stages] == ranks


def test_layers_go_only_where_their_shards_are_or_the_missing_folder_is_named():
    nodes = [node(name, cores=3) for name in "abcde"]
    settings = load_settings("m", layers=[5, 3, 4])
    current = plan_pipeline(MODEL, nodes[:3], settings)
    shards, folder_of = Topology(tuple(current.ranges), (1, 1, 1)), [0] * 5 + [1] * 3 + [2] * 4
    model = ModelInfo(SimpleNamespace(name="m"), MODEL, shards)
    propose, stage_counts = partial(replan.replan, MODEL, current, settings=settings), set()
    for seed in range(150):
        draw = random.Random(seed)
        left = draw.sample(nodes, draw.randint(1, 4))
        ranks = {one.id: set(draw.sample(range(3), draw.randint(0, 3))) for one in left}
        shard_map = ShardMap(model, shards, ranks)
        if missing := {0, 1, 2}.difference(*ranks.values()):
            with pytest.raises(CapacityError, match=f"no node has rank_{min(missing)} of m"):
                shard_map.plan(propose, left, settings)
            continue
        shares = split(shard_map.plan(propose, left, settings))
        homes = [name for name, count in shares for _ in range(count)]
        assert all(f in ranks[home] for f, home in zip(folder_of, homes, strict=True))
        stage_counts.add(len(shares))
    assert stage_counts == {1, 2, 3}


def test_whatever_is_lost_the_plan_is_whole_or_no_plan_exists():
    outcomes = set()
    for seed in range(150):
        draw = random.Random(seed)
        nodes = [node(str(i), draw.uniform(1.4, 4), draw.uniform(0.5, 2)) for i in range(5)]
        current = plan(MODEL, nodes)
        left = draw.sample(nodes, draw.randint(1, 4))
        try:
            shares = after_loss(current, left)
        except CapacityError:
            with pytest.raises(CapacityError):
                plan(MODEL, left)
            shares = []
        assert sum(count for _, count in shares) in (0, 12)
        assert {name for name, _ in shares} <= {one.id for one in left}
        outcomes.add(bool(shares))
    assert outcomes == {True, False}


def test_a_repartition_keeps_each_stage_on_its_node():
    settings = load_settings("m", schedule={"c": [0, 6], "a": [6, 12]})
    current = plan_pipeline(MODEL, [A, B, C], settings)

    def moved(**given):
        terms = replan.with_split(settings, current, given)
        nodes = allowed([A, B, C], terms)
        return split(replan.resplit(MODEL, current, nodes, terms, "nodes" not in given))

    assert moved(layers="2,10") == [("c", 2), ("a", 10)]
    assert moved() == [("c", 6), ("a", 6)]
    assert moved(nodes="a,b,c") == [("a", 4), ("b", 4), ("c", 4)]
    with pytest.raises(ConfigError, match="dtype cannot change"):
        moved(dtype="float16")


def test_a_spare_gives_way_to_the_model():
    tight, roomy = node("tight", memory_gb=2.1), node("roomy", memory_gb=3)
    with_spares, without = (plan(MODEL, [tight, roomy], layers=[6, 6], spares=n) for n in (1, 0))
    assert with_spares.spare_nodes == {"roomy"}
    assert [s.kv_capacity_tokens for s in with_spares.stages] < [
        s.kv_capacity_tokens for s in without.stages
    ]


@pytest.mark.parametrize(
    ("memory_gb", "layers", "touched", "fits"),
    [(2.7, [5, 7], 10, True), (2.7, [5, 7], 3000, False), (2.7, [3, 9], 10, True)],
)
def test_room_on_cpus_counts_the_weights_gained_and_the_kv_in_use(memory_gb, layers, touched, fits):
    nodes, settings = [node(name, memory_gb) for name in "ab"], load_settings("m", spares=0)
    old, new = (plan(MODEL, nodes, layers=counts, spares=0) for counts in ([6, 6], layers))
    assert fits_beside(MODEL, settings, old, new, {(0, 0): 0, (1, 0): 1}, touched, 10) == fits


def test_stages_that_swap_nodes_need_room_for_both():
    nodes, settings = [node(name, 2.7) for name in "ab"], load_settings("m", spares=0)
    old, new = (plan(MODEL, nodes, nodes=order, spares=0) for order in ("a,b", "b,a"))
    assert not fits_beside(MODEL, settings, old, new, {(0, 0): 1, (1, 0): 0}, 1, 1)


def test_a_full_gpu_can_stay_or_be_left_but_can_gain_no_layer():
    nodes, settings = [node(name, 3.3, gpus=1) for name in "abc"], load_settings("m")
    old = plan(MODEL, nodes, nodes="a,b", layers=[6, 6])
    elsewhere = plan(MODEL, nodes, nodes="a,c", layers=[6, 6])
    shifted = plan(MODEL, nodes, nodes="a,b", layers=[5, 7])
    assert fits_beside(MODEL, settings, old, elsewhere, {(0, 0): 0}, 1, 1)
    assert not fits_beside(MODEL, settings, old, shifted, {(0, 0): 0, (1, 0): 1}, 1, 1)
    assert not fits_beside(MODEL, settings, old, old, {(0, 0): 0}, 1, 1)  # No GPU is free on b.


def test_a_split_is_made_again_on_a_machine_that_has_a_new_id():
    old, back = plan(MODEL, [A, B], nodes="b,a", layers=[5, 7]), replace(B, id="new")
    again = replan.again(MODEL, old, [A, back, C], load_settings("m"))
    assert split(again) == [("new", 5), ("a", 7)]
    with pytest.raises(CapacityError):
        replan.again(MODEL, old, [A, C], load_settings("m"))
