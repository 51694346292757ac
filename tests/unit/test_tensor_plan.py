"""Which slice of each layer a rank holds."""

import pytest
from transformers import AutoConfig

from cluster.checkpoint.weights import Slice
from cluster.errors import ConfigError
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.tensor_plan import legal_degrees, rank_layers, tensor_plan
from tests.support import tiny

WITHOUT_A_PLAN = ("gpt2", "opt", "stablelm")
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"


@pytest.fixture
def build(tmp_path):
    def build(family="llama", **overrides):
        options = tiny.SIZES | tiny.FAMILIES[family] | overrides
        AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
        return TracedModel(tmp_path)

    return build


def test_heads_and_features_are_split_and_a_row_bias_is_whole(build):
    plan = tensor_plan(build(attention_bias=True), 2, 1)
    assert {name: part for name, part in plan.slices.items() if ".1." in name} == {
        f"{ATTENTION}.q_proj.weight": Slice(0, 24, 48),
        f"{ATTENTION}.q_proj.bias": Slice(0, 24, 48),
        f"{ATTENTION}.k_proj.weight": Slice(0, 12, 24),
        f"{ATTENTION}.k_proj.bias": Slice(0, 12, 24),
        f"{ATTENTION}.v_proj.weight": Slice(0, 12, 24),
        f"{ATTENTION}.v_proj.bias": Slice(0, 12, 24),
        f"{ATTENTION}.o_proj.weight": Slice(1, 24, 48),
        f"{MLP}.gate_proj.weight": Slice(0, 36, 72),
        f"{MLP}.up_proj.weight": Slice(0, 36, 72),
        f"{MLP}.down_proj.weight": Slice(1, 36, 72),
    }
    assert plan.linears[f"{MLP}.up_proj"] == ("column", False, Slice(0, 36, 72))
    assert plan.linears[f"{MLP}.down_proj"] == ("row", False, Slice(1, 36, 72))
    assert {(shape.heads, shape.kv_heads) for shape in plan.shapes} == {(2, 1)}


def test_each_rank_gets_the_kv_head_of_its_queries_when_there_are_too_few(build):
    traced_model = build()
    plans = [tensor_plan(traced_model, 4, rank) for rank in range(4)]
    assert [plan.slices[f"{ATTENTION}.k_proj.weight"].start for plan in plans] == [0, 0, 12, 12]
    assert {(plan.shapes[0].heads, plan.shapes[0].kv_heads) for plan in plans} == {(1, 1)}


@pytest.mark.parametrize("family", sorted(set(tiny.FAMILIES) - set(WITHOUT_A_PLAN)))
def test_two_ranks_hold_every_matrix_of_a_layer_once(build, family):
    traced_model = build(family)
    first, second = (tensor_plan(traced_model, 2, rank).slices for rank in range(2))
    matrices = {
        name: parameter.shape
        for name, parameter in traced_model.model.named_parameters()
        if ".layers." in name and parameter.dim() == 2
    }
    assert matrices
    for name, shape in matrices.items():
        axis = first[name].axis
        half = shape[axis] // 2
        assert (first[name], second[name]) == ((axis, 0, half), (axis, half, shape[axis]))


@pytest.mark.parametrize(
    ("family", "options"), [("olmo2", {}), ("phi3", {}), ("cohere", {"use_qk_norm": True})]
)
def test_attention_that_needs_every_head_keeps_them(build, family, options):
    traced_model = build(family, **options)
    plan = tensor_plan(traced_model, 2, 0)
    assert list(plan.shapes) == traced_model.shapes
    assert {split.gather for name, split in plan.linears.items() if "attn" in name} == {True}


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3", {}), ("gpt_neox", {}), ("phi", {"qk_layernorm": True})]
)
def test_norms_and_fusions_within_a_head_still_split(build, family, options):
    assert tensor_plan(build(family, **options), 2, 0).shapes[0].heads == 2


@pytest.mark.parametrize("family", WITHOUT_A_PLAN)
def test_a_model_without_a_plan_is_refused_by_name(build, family):
    traced_model = build(family)
    assert legal_degrees(traced_model) == [1]
    assert not tensor_plan(traced_model, 1, 0).slices
    with pytest.raises(ConfigError, match=f"'{family}' has no tp_plan"):
        tensor_plan(traced_model, 2, 0)


def test_an_unknown_style_is_refused_by_name(build):
    traced_model = build()
    traced_model.config.base_model_tp_plan = {"layers.*.mlp.up_proj": "diagonal"}
    with pytest.raises(ConfigError, match=r"layers\.0\.mlp\.up_proj as 'diagonal'"):
        tensor_plan(traced_model, 2, 0)


def test_a_degree_that_does_not_divide_lists_those_that_would(build):
    # The shape of SmolLM2-135M.
    traced_model = build(
        hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3
    )
    assert legal_degrees(traced_model) == [1, 3]
    with pytest.raises(ConfigError, match=r"tp 2 does not divide the 9 attention heads.*: 1, 3$"):
        tensor_plan(traced_model, 2, 0)
    with pytest.raises(ConfigError, match=r"tp 9 does not divide the 1536 features.*: 1, 3$"):
        tensor_plan(traced_model, 9, 0)
    with pytest.raises(ConfigError, match="no rank 3"):
        tensor_plan(traced_model, 3, 3)


def test_the_planner_learns_what_one_rank_holds(build):
    traced_model = build()
    assert rank_layers(traced_model, 1) == traced_model.describe("auto").layers
    layer = rank_layers(traced_model, 4)[0]
    assert layer.parameters == 48 * (4 * 12 + 3 * 18 + 2)
    assert layer.attention.kv_heads == 1
