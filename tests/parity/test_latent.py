"""Latent and sparse attention, and rounded KV, inside the CPU's fused layers."""

import numpy as np
import pytest

from tests.parity.gguf import samples
from tests.support import tiny
from tests.support.fusion import fused_parts
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of, steps_of


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 4}),
        ("deepseek_v3", {"attention_bias": True}),
        ("glm4_moe_lite", {"rope_interleave": False}),
        ("deepseek_v32", {}),
        ("glm_moe_dsa", {}),
    ],
)
def test_whole_steps_are_fused_and_the_same_on_any_split(tmp_path, family, options):
    model = tiny.save_model(tmp_path, family, **options)
    whole, split = Chain(model, (0, 4)), Chain(model, (0, 1, 4), threads=2)
    assert steps_of(*whole.stages, *split.stages) == {"FusedStep"}
    results = whole.greedy(PROMPTS, 6)
    assert_as_transformers(model, PROMPTS, results)
    for (_, logits), (_, others) in zip(results, split.greedy(PROMPTS, 6, budget=5), strict=True):
        assert np.array_equal(logits, others)


@pytest.mark.parametrize("family", ["mistral4", "kimi_linear", "bailing_hybrid", "hy_v4"])
def test_growing_queries_keys_with_no_rope_and_gates(tmp_path, family):
    model = tiny.save_model(tmp_path, family)
    [stage] = (chain := Chain(model, (0, 4))).stages
    assert all("self_attn" in fused_parts(stage, index) for index in stage._runner.attention)
    assert_as_transformers(model, PROMPTS, chain.greedy(PROMPTS, 6))


@pytest.mark.parametrize("changed", [1, 2])
def test_a_selection_passes_between_fused_layers_and_others(tmp_path, changed):
    """Layer 2 uses the index of layer 1."""
    model = tiny.save_model(tmp_path, "glm_moe_dsa")
    stage = stage_of(model, [(0, 4)], warm=False)
    norm = stage._traced_model.layers[changed].self_attn.kv_a_layernorm
    norm.register_forward_hook(lambda module, given, output: output.clamp(max=1e9))
    stage.warm_up()
    assert stage.compiler.fused == {0, 1, 2, 3} - {changed}
    results = Chain(model, (0, 4), built={(0, 4): stage}).greedy(PROMPTS, 6)
    assert_as_transformers(model, PROMPTS, results)


@pytest.mark.parametrize("name", ["wq_b", "wk", "weights_proj"])
def test_an_index_that_works_in_another_way_is_not_fused(tmp_path, name):
    stage = stage_of(tiny.save_model(tmp_path, "deepseek_v32"), [(3, 4)], warm=False)
    linear = getattr(stage._traced_model.layers[3].self_attn.indexer, name)
    linear.register_forward_hook(lambda module, given, output: -output)
    stage.warm_up()
    assert "self_attn" not in fused_parts(stage, 3)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "int16", "int8"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_rounded_kv_is_fused_and_holds_what_the_modules_store(tmp_path, family, kv_dtype):
    model, found = tiny.save_model(tmp_path, family), []
    for fuse in True, False:
        chain = Chain(model, (0, 4), kv_dtype=kv_dtype, fuse=fuse)
        assert steps_of(*chain.stages) == {"FusedStep" if fuse else "EagerStep"}
        [(_, logits)] = chain.greedy(PROMPTS[3:], 1, blocks=1)
        cache = chain.stages[0]._runner.caches[0]
        assert str(cache.keys.dtype) == f"torch.{kv_dtype}"
        found.append((logits, cache.gather([0])[0][: len(PROMPTS[3])]))
    np.testing.assert_allclose(found[0][0], found[1][0], atol=2e-2)
    assert (found[0][1] - found[1][1]).abs().median() < 1e-5


def test_a_gguf_files_stacks_are_held_quantized():
    [stage, _] = samples.two_stages(samples.sample("deepseek2-v3")).stages
    projection = stage._traced_model.layers[0].self_attn.kv_b_proj
    held = sum(stack.nbytes for stack in projection.grouped.products)
    assert "self_attn" in fused_parts(stage, 0) and held < 2 * projection.weight.numel()
