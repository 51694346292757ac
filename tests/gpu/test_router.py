"""The routing kernel against Transformers' routers, and the trial that decides where it runs."""

import pytest
import torch

from cluster.kernels.gpu.router import choose_experts
from cluster.kernels.routing import Routing
from tests.gpu import DEVICE, TORCH_DEVICE
from tests.gpu.models import save_two_layers
from tests.support import fusion
from tests.support.in_process import stage_of

ROUTERS = {
    "qwen3_moe": {"num_experts": 20, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": 6, "norm_topk_prob": False},
    "mixtral": {},
    "gpt_oss": {},
    "deepseek_v3": {"n_routed_experts": 30, "n_group": 5, "topk_group": 2},
    "glm4_moe": {"n_routed_experts": 128, "n_group": 1},
    "beam": {"routed_scaling_factor": 2.5},  # Its block scales, and not its router.
}


def stage_and_router(folder, family, dtype="float32", **changes):
    """The stage has not warmed up yet."""
    changes = {"num_experts_per_tok": 3} | ROUTERS.get(family, {}) | changes
    model = save_two_layers(folder, family, **changes)
    stage = stage_of(model, [(1, 2)], warm=False, device=DEVICE, dtype=dtype)
    block = stage._traced_model.layers[1].mlp
    return stage, block.router if family == "gpt_oss" else block.gate


def try_fusing(stage, router):
    stage.warm_up()
    return fusion.is_fused(router)


def by_expert(logits, weights, choices):
    return torch.zeros_like(logits).scatter(1, choices, weights)


@pytest.mark.parametrize("family", [pytest.param(f, marks=pytest.mark.smoke) for f in ROUTERS])
def test_a_fused_router_chooses_and_weighs_as_transformers(tmp_path, family):
    stage, router = stage_and_router(tmp_path, family)
    hidden = torch.randn(9, router.weight.shape[1], device=TORCH_DEVICE)
    expected = by_expert(*router(hidden))
    assert try_fusing(stage, router)
    torch.testing.assert_close(by_expert(*router(hidden)), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_ties_in_16_bits_do_not_fail_the_trial(tmp_path, family):
    stage, router = stage_and_router(tmp_path, family, "bfloat16")
    for tensor in router.state_dict().values():
        tensor[1::2] = tensor[::2]
    assert try_fusing(stage, router)


def test_a_router_with_other_arithmetic_is_left_alone(tmp_path):
    stage, router = stage_and_router(tmp_path, "mixtral")
    own = router.forward
    router.forward = lambda hidden: own(1.01 * hidden)
    assert not try_fusing(stage, router)


def test_groups_ranked_by_their_best_expert_are_left_alone(tmp_path):
    stage, router = stage_and_router(tmp_path, "deepseek_v2", **fusion.GROUPS_BY_BEST)
    hidden = fusion.hide_ranking_of_groups(router)
    is_fused = try_fusing(stage, router)
    assert router(hidden)[2].sort().values.tolist() == [[0, 1]] and not is_fused


def test_a_router_that_scores_other_groups_as_zero_is_left_alone(tmp_path):
    stage, router = stage_and_router(tmp_path, "deepseek_v3")
    fusion.score_other_groups_as_zero(router)
    assert not try_fusing(stage, router)


def test_nan_still_chooses_experts_that_exist():
    logits = torch.full((1, 5), torch.nan, device=TORCH_DEVICE)
    weights, choices = choose_experts(logits, Routing(2), torch.float32)
    assert weights.isnan().all() and choices.min() >= 0 and choices.max() < 5
