"""What the planner and the server make of experts, state, legal cuts and multimodal configs."""

import json
import random
from dataclasses import replace

import pytest

from cluster.cache_spec import PoolSpec
from cluster.config import load_settings
from cluster.errors import CapacityError, ConfigError
from cluster.messages import AttentionShape
from cluster.model.hf.traced_model import TracedModel
from cluster.plan.choosing.context_fit import lowering, plan_with_longest_context
from cluster.plan.choosing.planner import check_settings, plan_pipeline
from cluster.plan.description import LayerDescription, ModelDescription
from cluster.plan.nodes import GB, Node
from cluster.runtime.model_info import inspect_model
from serving.core.options import Defaults
from tests.support import tiny
from tests.support.in_process import stage_of
from tests.support.tiny_configs import tiny_config

DENSE = LayerDescription(10**7, AttentionShape(8, 8, 64, 0.125))
SHARING = replace(DENSE, shares_kv=True, can_begin_range=False)
RECURRENT = LayerDescription(10**7, None, state_bytes=10**6)


def model_of(*layers):
    return ModelDescription(layers, 0, 0, 0, 2, 512, 100, 1024)


def plan(layers, machines=2, **settings):
    nodes = [Node(f"n{i}", f"10.0.0.{i}", cores=1, memory_bytes=8 * GB) for i in range(machines)]
    return plan_pipeline(model_of(*layers), nodes, load_settings("m", **settings))


def load(layers, **settings):
    return plan(layers, 1, stages=1, **settings).stages[0].load


@pytest.mark.parametrize(("machines", "stages"), [(2, 2), (5, None)])
def test_the_planner_cuts_only_where_it_may(machines, stages):
    ranges = plan([DENSE] * 2 + [SHARING] * 6, machines, stages=stages).ranges
    assert [(part.start, part.end) for part in ranges] == [(0, 1), (1, 8)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": (4, 4)}, "cut before layer 4"),
        ({"stages": 2, "chunks": 2}, "cut before layer 4"),
        ({"stages": 4}, "into 4 stages"),
    ],
)
def test_an_illegal_split_is_refused_with_the_legal_cuts(settings, message):
    with pytest.raises(ConfigError, match=f"{message}.*before layers: 1, 2$"):
        check_settings(model_of(*[DENSE] * 3, *[SHARING] * 5), load_settings("m", **settings))


def test_shared_kv_is_counted_once():
    assert load([DENSE, SHARING]).token_bytes[0] == load([DENSE]).token_bytes[0]


def test_state_is_counted_for_each_request_that_may_run():
    held = load([RECURRENT], max_num_seqs=10)
    assert (held.weight_bytes, held.token_bytes[0]) == (2 * 10**7 + 14 * 10**6, 0)
    with pytest.raises(CapacityError, match=r"recurrent state.*--max-num-seqs"):
        load([replace(RECURRENT, state_bytes=GB)], max_num_seqs=10)


def test_all_experts_take_memory_and_the_chosen_ones_take_time():
    sparse = load([replace(DENSE, expert_parameters=9 * 10**6, chosen_share=1 / 64)])
    assert sparse.weight_bytes == load([DENSE]).weight_bytes
    assert sparse.compute_s < load([DENSE]).compute_s / 2


def test_a_wider_boundary_costs_both_ends_of_its_link():
    narrow, wide = (plan([DENSE, replace(DENSE, extra_inputs=n)], stages=2) for n in (0, 9000))
    for a, b in zip(narrow.stages, wide.stages, strict=True):
        assert a.load.compute_s == b.load.compute_s and a.load.step_s < b.load.step_s


def test_the_description_follows_the_config(tmp_path):
    def layers_of(family):
        tiny_config(family).save_pretrained(tmp_path)
        return TracedModel(tmp_path).describe("auto").layers

    gemma, (recurrent, attending, *_) = layers_of("gemma4_text"), layers_of("qwen3_next")
    assert [layer.extra_inputs for layer in gemma] == [0, 32, 24, 16, 8]
    assert [layer.shares_kv for layer in gemma] == [False] * 3 + [True] * 2
    assert recurrent.state_bytes and not (recurrent.attention or attending.state_bytes)
    assert (attending.expert_parameters, attending.chosen_share) == (8 * 3 * 48 * 40, 2 / 8)


@pytest.mark.parametrize(("outer", "right"), [(None, {5, 9}), ([1, 106], {1, 106, 9})])
def test_eos_ids_of_a_multimodal_config(tmp_path, outer, right):
    config = {"eos_token_id": outer, "text_config": {"eos_token_id": 5}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Defaults.read(tmp_path, tokenizer_eos=9).eos_ids == right


BIG = [Node("big", "10.0.0.1", cores=8, memory_bytes=0, gpus=1, gpu_memory_bytes=2000 * GB)]
LATENT = replace(DENSE, attention=AttentionShape(128, 1, 576, 0.1, latent=512))
GPT_OSS = [replace(DENSE, attention=AttentionShape(64, 8, 64, 0.1, window)) for window in (128, 0)]
GEMMA = [replace(DENSE, attention=AttentionShape(32, 16, 256, 0.1, 1024))] * 5
GEMMA += [replace(DENSE, attention=AttentionShape(32, 4, 512, 0.1))]


def long_model(layers, **changes):
    return replace(model_of(*layers), max_positions=1 << 18, **changes)


@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"kv_cache_tokens": 65_536}])
@pytest.mark.parametrize(
    ("layers", "values"),
    [
        ([LATENT] * 61, 61 * 576 * 65_536),
        (GPT_OSS * 18, 18 * 1024 * (65_536 + 128)),
        (GEMMA * 10, 10 * 4096 * 65_536 + 50 * 8192 * 1024),
    ],
    ids=["R1", "gpt-oss-120b", "Gemma 4 31B"],
)
def test_one_long_request_reserves_little_more_than_it_needs(layers, values, limit):
    def reserved(**changes):
        settings = load_settings("m", max_model_len=65_536, **limit)
        [stage] = plan_pipeline(long_model(layers, **changes), BIG, settings).describe()
        return stage["kv_bytes"]

    assert 2 * values <= reserved() <= 1.25 * 2 * values
    assert reserved(kv_dtype="int8") == pytest.approx(reserved() / 2, rel=0.07)


def test_the_pool_that_fits_is_the_largest_that_does():
    draw = random.Random(0)
    for _ in range(2000):
        base, least, more = (32 * draw.randint(1, 99) for _ in range(3))
        pools, sizes = (
            PoolSpec(9, False, base, least, least + more),
            (draw.randint(1, 9), draw.randint(0, 99)),
        )
        tokens = pools.tokens_within(room := draw.randint(0, 600_000), *sizes)
        assert pools.nbytes(tokens, *sizes) <= room < pools.nbytes(tokens + 1, *sizes)


def test_a_context_that_does_not_fit_is_lowered_unless_it_was_asked_for():
    model, nodes = long_model([DENSE] * 16), [Node("n", "10.0.0.1", cores=2, memory_bytes=8 * GB)]
    chosen, used = plan_with_longest_context(model, nodes, asked := load_settings("m"))
    length = used.model.max_model_len
    assert 65_536 < length <= chosen.kv_tokens
    assert f"lowered to {length:,}" in lowering(model, asked, used)
    with pytest.raises(CapacityError, match="--max-model-len"):
        plan_with_longest_context(model, nodes, load_settings("m", max_model_len=length + 1024))
    with pytest.raises(CapacityError, match="KV for 1024 tokens"):
        plan_with_longest_context(long_model([DENSE] * 999), nodes, asked)
    with pytest.raises(CapacityError, match="KV for 262144 tokens"):
        plan_with_longest_context(model, nodes, asked, may_wait=True)
    assert plan_with_longest_context(model, BIG, asked)[1] is asked


@pytest.mark.parametrize(("gpu_gb", "uses_cpu"), [(10, False), (4, True)])
def test_a_cpu_is_not_added_for_the_last_part_of_a_context(gpu_gb, uses_cpu):
    gpu, cpu = (
        replace(BIG[0], gpu_memory_bytes=gpu_gb * GB),
        Node("cpu", "10.0.0.2", cores=8, memory_bytes=99 * GB),
    )
    chosen, used = plan_with_longest_context(
        long_model([DENSE] * 16), [gpu, cpu], load_settings("m")
    )
    assert ("cpu" in chosen.node_ids) == uses_cpu == (used.model.max_model_len is None)


@pytest.mark.parametrize(
    "given", [{}, {"kv_dtype": "bfloat16"}, {"kv_dtype": "int8"}, {"activations": "bfloat16"}]
)
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v4", "glm_moe_dsa"])
def test_the_plan_counts_the_bytes_that_the_caches_have(tmp_path, family, given):
    def held(blocks):
        stage.allocate(blocks)
        caches = [cache for layer in stage._runner.attention.values() for cache in layer.caches]
        parts = [part for cache in caches for part in getattr(cache, "pages", [cache])]
        arrays = [v for part in parts for v in vars(part).values() if hasattr(v, "nbytes")]
        return sum(a.nbytes for a in {id(a): a for a in arrays if a.shape}.values())

    folder = tiny.save_model(tmp_path, family)
    stage = stage_of(folder, [(0, 4)], warm=False, **given)
    settings = load_settings(folder, stages=1, **given)
    nodes = [Node("n", "10.0.0.1", cores=2, memory_bytes=8 * GB)]
    [planned] = plan_pipeline(inspect_model(settings).description, nodes, settings).stages
    assert (held(96) - held(64)) / 1024 == pytest.approx(sum(planned.load.token_bytes), rel=0.005)
