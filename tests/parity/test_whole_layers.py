"""The families that a CPU runs with no Python between their layers, and layers that it must not."""

import logging
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from cluster.checkpoint.source import ModelSource
from cluster.messages import Chunk, Sampling
from cluster.model.hf.traced_model import TracedModel
from tests.parity.gguf.samples import sample
from tests.support import tiny
from tests.support.fusion import NORMS, fused_parts
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of, steps_of

GEMMA4 = {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
# Each has something that the others lack.
QUICK = {
    "qwen3_5_moe_text": {},  # Gated delta layers, a gate on attention, partial M-RoPE.
    "gemma4_text": GEMMA4,  # Two RoPE tables and pools, shared KV, capped logits.
    "llama4_text": {},  # A complex table, layers with none, weightless norms, a temperature.
    "ministral3": {},  # Queries that grow at far positions.
    "nemotron_h": {},  # Layers of one part, and no RoPE.
    "falcon_h1": {"key_multiplier": 0.7, "attention_in_multiplier": 1.3, "lm_head_multiplier": 0.5},
    "phi3": {},  # Joined matrices.
    "cohere": {},  # LayerNorm, parts side by side, RoPE of neighbours.
    "stablelm": {},  # Norms with biases.
    "olmo2": {},  # Norms only after the parts.
    "mimo_v2_flash": {"v_head_dim": 8},  # Values narrower than keys, and sinks.
    "hunyuan_v1_dense": {},  # Norms after RoPE.
    "laguna": {},  # A softplus of its gate.
    "step3p7": {},  # A gate for each head.
    "phimoe": {"router_jitter_noise": 0.2},  # Experts weighed among those that come near.
    "apertus": {},  # An activation with weights.
}
OTHERS = """afmoe bamba deepseek_v3 deepseek_v32 exaone4 falcon_mamba gemma2 gemma3 gemma3_text glm4
glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granite granitemoe granitemoehybrid jamba kimi_k25
kimi_linear lfm2 lfm2_moe lfm3 llama mamba mamba2 minicpm5_moe minimax_m2 mistral mistral3 mixtral
olmo3 olmo_hybrid qwen2 qwen3 qwen3_5 qwen3_moe qwen3_next qwen3_vl_moe seed_oss smollm3
ernie4_5_moe jais2 nemotron starcoder2 gemma4 bailing_hybrid mistral4"""
SLOW = [
    ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 0, "attention_k_eq_v": True}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    *((family, {}) for family in OTHERS.split()),
]


@pytest.mark.parametrize(
    ("family", "options"),
    [*QUICK.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_a_family_runs_whole(tmp_path, family, options):
    model = tiny.save_model(tmp_path, family, **options)
    layers = tiny.oracle(model).config.get_text_config().num_hidden_layers
    chain = Chain(model, (0, layers), threads=2)
    assert steps_of(*chain.stages) == {"FusedStep"}
    assert_as_transformers(model, PROMPTS, results := chain.greedy(PROMPTS, 4))
    [(_, alone)] = chain.greedy(PROMPTS[2:3], 4, budget=64)
    assert np.array_equal(alone, results[2][1])


# The model's own `forward` runs before their layers and after them.
TAPED = {
    "deepseek_v4": {},  # Hyper-connections, compressed attention, and experts by token id.
    "qwen4_moe_text": {},  # Gated residuals, an index of pooled keys, and n-grams.
    "gemma3n_text": {},  # Streams on the first axis, and sparse activations.
    "falcon": {},  # Attention in an older layout, a subclass of `Linear`, and exact GELU.
}
SLOW_TAPED = [
    ("deepseek_v4", {"hc_mult": 3, "hc_sinkhorn_iters": 1, "hc_eps": 0.01, "hidden_size": 44}),
    ("gemma3n_text", {"num_kv_shared_layers": 1}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    *((family, {}) for family in ("qwen4_text", "qwen4_exp_text", "hy_v4", "zamba2", "bitnet")),
    *((family, {}) for family in ("gpt2", "gpt_neox", "opt", "phi", "olmo")),
]


@pytest.mark.parametrize(
    ("family", "options"),
    [*TAPED.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_TAPED)],
)
def test_a_family_is_taped_and_the_same_on_any_split(tmp_path, family, options):
    model = tiny.save_model(tmp_path, family, **options)
    whole = Chain(model, (0, 4))
    split = Chain(model, (0, *whole.stages[0]._traced_model.cuts, 4), threads=2)
    for chain in whole, split:
        assert set().union(*(stage.compiler.fused for stage in chain.stages)) == {0, 1, 2, 3}
    assert_as_transformers(model, PROMPTS, results := whole.greedy(PROMPTS, 6))
    for (_, ours), (_, others) in zip(results, split.greedy(PROMPTS, 6, 5), strict=True):
        assert np.array_equal(ours, others)


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_moe_text"])
@pytest.mark.parametrize("kv_dtype", ["auto", pytest.param("int8", marks=pytest.mark.slow)])
def test_modules_and_kernels_take_turns_on_one_request(tmp_path, family, kv_dtype):
    """As after a move between devices. RoPE's positions are not the tokens' after an image."""
    model, prompt, found = tiny.save_model(tmp_path, family), PROMPTS[2], []
    shift = 40 * family.startswith("qwen")
    fused, plain = (stage_of(model, [(0, 4)], kv_dtype=kv_dtype, fuse=f) for f in (True, False))
    for stages in (plain, plain), (fused, plain), (plain, fused):
        pools = None
        for stage, (start, end) in zip(stages, pairwise((0, 37, len(prompt))), strict=True):
            stage.allocate(2, 1, 2, pools)
            chunk = Chunk(prompt[start:end], start, [0, 1], Sampling(), 0, rope_shift=shift)
            logits, pools = stage.forward((0, 4), [chunk], {})[1], stage.kv_pools()
        found.append(np.asarray(logits)[0])
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-3 if kv_dtype == "auto" else 0.03)
    if kv_dtype == "auto":
        np.testing.assert_allclose(found[0], tiny.oracle_logits(model, prompt)[-1], atol=1e-3)


@pytest.mark.slow
def test_deepseek_v4_runs_whole_from_a_gguf_file_with_rounded_activations():
    model = sample("deepseek4")
    layers = len(TracedModel(ModelSource.find(str(model)).folder()).layers)
    chains = [Chain(str(model), cuts, activations="int8") for cuts in ((0, layers), (0, 1, layers))]
    assert len(chains[0].stages[0].compiler.fused) == layers
    [(_, whole)], [(_, split)] = (
        chain.greedy(PROMPTS[2:3], 4, budget) for chain, budget in zip(chains, (64, 5), strict=True)
    )
    assert np.array_equal(whole, split)


def test_a_hybrid_loads_with_no_advice_from_transformers(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, "transformers")
    logging.Logger.warning_once.cache_clear()
    for family in "qwen3_5_text", "apertus":
        TracedModel(Path(tiny.save_model(tmp_path / family, family)))
    assert "falling back" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen35", "qwen35moe", "qwen3next", "granitehybrid", "nemotron_h_moe-latent", "lfm2"]
)
def test_a_hybrid_runs_whole_from_a_gguf_file(name):
    """A quantized Qwen3.5 keeps the inputs of its mixers' last products in llama.cpp's order."""
    model = ModelSource.find(str(sample(name)))
    layers = len(TracedModel(model.folder()).layers)
    assert steps_of(stage_of(model, [(0, layers)], activations="int8")) == {"FusedStep"}


def test_layers_with_inputs_of_their_own_run_whole_and_the_same_on_any_split(tmp_path):
    model = tiny.save_model(tmp_path, "gemma4_text", num_kv_shared_layers=0)
    end = tiny.oracle(model).config.num_hidden_layers
    whole, split = Chain(model, (0, end)), Chain(model, (0, 1, 3, end), threads=2)
    assert steps_of(*whole.stages, *split.stages) == {"FusedStep"}
    assert_as_transformers(model, PROMPTS, results := whole.greedy(PROMPTS, 4))
    for stage in None, *split.stages[:2]:  # Images send a batch through the model's `forward`.
        if stage:
            stage.compiler.steps |= stage.compiler.eager
        for (_, ours), (_, others) in zip(results, split.greedy(PROMPTS, 4, 7), strict=True):
            assert np.array_equal(ours, others)


def logits_with(model, change, layers=4):
    """Those of a fused stage and of one that is not, after `change` to the layers of each."""
    stages = [stage_of(model, [(0, layers)], warm=False, fuse=fuse) for fuse in (True, False)]
    for stage in stages:
        change(stage._traced_model.layers)
        stage.warm_up()
    chains = (Chain(model, (0, layers), built={(0, layers): stage}) for stage in stages)
    return stages[0], [chain.greedy(PROMPTS[1:2], 2)[0][1] for chain in chains]


@pytest.mark.parametrize(
    ("between", "is_whole"),
    [
        (lambda x, y: 0.5 * y + x * 2, True),
        (lambda x, y: y.add_(x).view(-1).mul_(0.5).view(x.shape), True),
        (lambda x, y: x + y + x, True),
        (lambda x, y: x - y, True),
        (lambda x, y: torch.add(x, y, alpha=2), False),
        (lambda x, y: x + y + 1, True),
        (lambda x, y: x + y * y, True),
        (lambda x, y: x + y * torch.arange(48), False),
        (lambda x, y: x + y.flip(-1), False),
        (lambda x, y: x + y.double().float(), False),
        (lambda x, y: x + y.clamp(max=0.5), True),
        (lambda x, y: x + y * (2 if y.max() > 1e6 else 1), False),
    ],
)
def test_a_layer_is_whole_only_if_all_between_its_parts_can_be_taped(tiny_model, between, is_whole):
    def change(layers):
        def forward(hidden, **options):
            own = layers[1]
            attended = own.self_attn(own.input_layernorm(hidden), **options)[0]
            hidden = between(hidden, attended)
            return hidden + own.mlp(own.post_attention_layernorm(hidden))

        layers[1].forward = forward

    stage, logits = logits_with(tiny_model, change)
    assert fused_parts(stage, 1) == {"self_attn", "mlp", *NORMS, *["layer"] * is_whole}
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_an_owner_of_kv_stays_unfused_for_a_reader_that_is(tmp_path):
    def change(layers):
        layers[4].self_attn.q_proj.register_forward_hook(lambda module, args, out: out.tanh())

    stage, logits = logits_with(tiny.save_model(tmp_path, "gemma4_text", **GEMMA4), change, 5)
    assert stage.compiler.fused == {0, 1, 3}
    np.testing.assert_allclose(*logits, atol=1e-4)
