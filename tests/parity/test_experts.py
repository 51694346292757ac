"""Every kind of MLP and of mixture runs in the CPU's kernel, with the same bits in any batch."""

import numpy as np
import pytest
import torch

from cluster.model.fusion.cpu.base import Fused
from cluster.model.layers.linear import first_of
from tests.support import tiny
from tests.support.fusion import fused_parts
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of

MANY = {"n_routed_experts": 40, "num_experts_per_tok": 5, "n_group": 4, "topk_group": 2}
GEMMA_EXPERTS = {
    "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 40,
    "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
}  # fmt: skip
OTHERS = "afmoe", "hunyuan_v1_moe", "minimax_m2", "qwen3_next", "qwen4_moe_text", "hy_v3", "arcee"
NEMOTRON = {"layers_block_type": ["mlp", "moe", "full_attention", "moe"]}


def layer_of(model, index=3, **options):
    stage = stage_of(model, [(index, index + 1)], **options)
    return stage, stage._traced_model.layers[index]


@pytest.mark.parametrize(
    ("family", "options", "parts"),
    [
        ("gpt_oss", {"swiglu_limit": 1.0}, {"mlp"}),
        ("glm4_moe", MANY | {"n_shared_experts": 3, "routed_scaling_factor": 2.5}, {"mlp"}),
        ("nemotron_h", NEMOTRON | {"moe_latent_size": 20}, {"mixer"}),
        ("llama4_text", {}, {"feed_forward"}),
        ("gemma4_text", GEMMA_EXPERTS, {"layer"}),
        ("phi3", {}, {"mlp"}),
        ("nemotron_h", NEMOTRON, {"mixer"}),
        ("deepseek_v4", {"swiglu_limit": 1.0}, {"mlp"}),
        ("granitemoeshared", {}, {"block_sparse_moe", "shared_mlp"}),
        ("ernie4_5_moe", {"moe_norm_min": 0.8}, {"layer"}),
        ("lfm2_moe", {}, {"feed_forward"}),
        ("falcon_h1", {"mlp_multipliers": [0.5, 3.0]}, {"feed_forward"}),
        *((family, {}, {"mlp"}) for family in OTHERS),
    ],
)
def test_a_family_is_fused_and_agrees_with_transformers(tmp_path, family, options, parts):
    model = tiny.save_model(tmp_path, family, **options)
    chain = Chain(model, (0, len(tiny.oracle(model).model.layers)), threads=2)
    assert parts <= fused_parts(chain.stages[0], 3)
    assert_as_transformers(model, PROMPTS, chain.greedy(PROMPTS, 3))


@pytest.mark.parametrize(
    ("family", "options", "activations"),
    [
        ("qwen2_moe", {"num_experts": 3, "moe_intermediate_size": 600}, "exact"),
        ("glm4_moe", MANY | {"hidden_size": 96, "head_dim": 8}, "exact"),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 320}, "int8"),
        ("llama4_text", {"hidden_size": 64, "intermediate_size": 96}, "int8"),
    ],
)
def test_no_bit_depends_on_the_batch_or_the_threads(tmp_path, family, options, activations):
    quantize = "int8" if activations == "int8" else None
    model = tiny.save_model(tmp_path, family, **options)
    stage, layer = layer_of(model, quantize=quantize, activations=activations)
    block = getattr(layer, "mlp", None) or layer.feed_forward
    assert isinstance(block.forward, Fused)
    x = torch.randn(1, 300, block.forward.size, generator=torch.Generator().manual_seed(0))
    x[0, 7, 3] = torch.nan
    alone = torch.cat([first_of(block(row)) for row in x.split(1, 1)], 1)
    assert alone[0].isnan().any(1).nonzero().tolist() == [[7]]
    with torch.inference_mode():
        general = first_of(type(block).forward(block, x[:, 8:])) if not quantize else alone[:, 8:]
    torch.testing.assert_close(alone[:, 8:], general, atol=1e-3, rtol=1e-4)
    for threads, rows in (1, 300), (2, 17), (3, 1), (7, 300), (61, 40):
        stage._runner.backend.threads = threads  # More than the cores just take turns.
        together = [first_of(block(some)) for some in x[:, : 3 * rows].split(rows, 1)]
        np.testing.assert_array_equal(torch.cat(together, 1), alone[:, : 3 * rows])


def test_a_router_that_corrects_its_logits_is_not_fused_however_little_it_corrects(tmp_path):
    stage, layer = layer_of(tiny.save_model(tmp_path, "kolibri1"), warm=False)
    layer.mlp.gate.e_score_correction_bias = layer.mlp.gate.e_score_correction_bias * 1e-4
    stage.warm_up()
    assert {"mlp", "mlp.shared_experts"} & fused_parts(stage, 3) == {"mlp.shared_experts"}
