"""The routing kernel against Transformers' routers, and the trial that decides where it runs."""

import importlib

import pytest
import torch
import transformers

from cluster.kernels.gpu.router import Routing, choose_experts
from cluster.model.fused_router import FusedRouter, try_fusing_routers
from tests.gpu import TORCH_DEVICE

ROUTERS = {
    "qwen3_moe": ("Qwen3MoeTopKRouter", {"num_experts": 20, "norm_topk_prob": True}),
    "qwen2_moe": ("Qwen2MoeTopKRouter", {"num_experts": 6, "norm_topk_prob": False}),
    "mixtral": ("MixtralTopKRouter", {}),
    "gpt_oss": ("GptOssTopKRouter", {}),
    "deepseek_v3": (
        "DeepseekV3TopkRouter",
        {"n_routed_experts": 30, "n_group": 5, "topk_group": 2},
    ),
    "glm4_moe": ("Glm4MoeTopkRouter", {}),
}


def router_of(family, dtype):
    torch.manual_seed(0)
    name, sizes = ROUTERS[family]
    config = transformers.AutoConfig.for_model(family, num_experts_per_tok=3, **sizes)
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    router = getattr(source, name)(config).requires_grad_(False)
    for tensor in router.state_dict().values():
        tensor.normal_(0, 0.02)
    return router.to(TORCH_DEVICE, dtype)


def by_expert(logits, weights, choices):
    return torch.zeros_like(logits).scatter(1, choices, weights)


@pytest.mark.parametrize("family", [pytest.param(f, marks=pytest.mark.smoke) for f in ROUTERS])
def test_a_fused_router_chooses_and_weighs_as_transformers(family):
    router = router_of(family, torch.float32)
    hidden = torch.randn(9, router.weight.shape[1], device=TORCH_DEVICE)
    expected = by_expert(*router(hidden))
    try_fusing_routers(router, torch.float32)
    assert isinstance(router.forward, FusedRouter)
    torch.testing.assert_close(by_expert(*router(hidden)), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_ties_in_16_bits_do_not_fail_the_trial(family):
    router = router_of(family, torch.bfloat16)
    for tensor in router.state_dict().values():
        tensor[1::2] = tensor[::2]
    try_fusing_routers(router, torch.bfloat16)
    assert isinstance(router.forward, FusedRouter)


def test_a_router_with_other_arithmetic_is_left_alone():
    router = router_of("mixtral", torch.float32)
    own = router.forward
    router.forward = cooler = lambda hidden: own(1.01 * hidden)
    try_fusing_routers(router, torch.float32)
    assert router.forward is cooler


def test_nan_still_chooses_experts_that_exist():
    logits = torch.full((1, 5), torch.nan, device=TORCH_DEVICE)
    weights, choices = choose_experts(logits, Routing(2), torch.float32)
    assert weights.isnan().all() and choices.min() >= 0 and choices.max() < 5
