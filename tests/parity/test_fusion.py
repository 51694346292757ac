"""Which parts of a layer a CPU fuses, and a new kind of part that is added from outside."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama

from cluster.model.fusion import recipe
from cluster.model.fusion.trial import agree, on_cpu
from cluster.model.layers.recurrent import Mixer
from tests.support import fusion, tiny
from tests.support.fusion import NORMS, fused_parts
from tests.support.in_process import PROMPTS, Chain, assert_as_transformers, stage_of


@pytest.mark.parametrize(
    ("family", "options", "parts"),
    [
        ("llama", {"hidden_act": "mish"}, {"self_attn", *NORMS}),
        ("llama", {"hidden_act": "gelu"}, {"layer", "self_attn", *NORMS}),
        ("olmo", {"clip_qkv": 1e3}, {"layer", "mlp"}),  # No trial reaches that clamp.
        ("olmo", {"clip_qkv": None}, {"layer", "self_attn", "mlp"}),  # Its norms have no weights.
        ("deepseek_v3", {"hidden_act": "gelu"}, {"self_attn", *NORMS}),
    ],
)
def test_an_unusual_part_costs_a_layer_none_of_its_others(tmp_path, family, options, parts):
    model = tiny.save_model(tmp_path, family, **options)
    chain = Chain(model, (0, 4), threads=2)
    assert fused_parts(chain.stages[0], 3) == parts
    assert_as_transformers(model, PROMPTS, chain.greedy(PROMPTS, 8))


def test_attention_that_stores_its_keys_in_another_order_is_not_fused(tiny_model, monkeypatch):
    """Its output is the kernel's, but a batch with an image, or a move, would misread the KV."""
    own = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda *terms: [x.flip(-1) for x in own(*terms)]
    )
    assert fused_parts(stage_of(tiny_model, [(3, 4)]), 3) == {"mlp", *NORMS}


def test_a_layer_is_fused_whatever_else_its_range_holds(tmp_path):
    model = tiny.save_model(tmp_path, "deepseek_v3", hidden_act="gelu")  # No experts have that.
    chains = Chain(model, (0, 4)), Chain(model, (0, 1, 4), threads=2)
    assert [chain.stages[0].compiler.fused for chain in chains] == [{0}, {0}]
    assert np.array_equal(*(chain.greedy(PROMPTS[3:], 4)[0][1] for chain in chains))


def test_what_a_model_does_between_its_layers_is_still_done(tmp_path):
    class Doubling(list):
        """Layer 2's turn begins by doubling the hidden state in place."""

        def __getitem__(self, index):
            layers = list(super().__getitem__(index))
            own = layers[2]
            layers[2] = lambda hidden, **options: own(hidden.mul_(2), **options)
            return layers

    model, logits = tiny.save_model(tmp_path), []
    for fuse in True, False:
        stage = stage_of(model, [(0, 4)], warm=False, fuse=fuse)
        run = stage._traced_model.run
        stage._traced_model.run = lambda route, run=run, **inputs: run(Doubling(route), **inputs)
        stage.warm_up()
        assert len(stage.compiler.fused) == 4 * fuse
        logits.append(Chain(model, (0, 4), built={(0, 4): stage}).greedy(PROMPTS[:1], 1)[0][1])
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_a_router_that_scores_other_groups_as_zero_is_not_fused(tmp_path):
    stage = stage_of(tiny.save_model(tmp_path, "deepseek_v3"), [(3, 4)], warm=False)
    fusion.score_other_groups_as_zero(stage._traced_model.layers[3].mlp.gate)
    stage.warm_up()
    assert {"mlp", "mlp.shared_experts"} & fused_parts(stage, 3) == {"mlp.shared_experts"}


@pytest.mark.parametrize(
    ("family", "method"),
    [("deepseek_v2", "group_limited_greedy"), ("deepseek_v2", "greedy"), ("mistral4", None)],
)
def test_groups_are_ranked_as_their_router_does_where_no_trial_shows_how(tmp_path, family, method):
    model = tiny.save_model(tmp_path, family, **fusion.GROUPS_BY_BEST | {"topk_method": method})
    stage = stage_of(model, [(3, 4)], warm=False)
    block = stage._traced_model.layers[3].mlp
    token = fusion.hide_ranking_of_groups(block.gate)[None]
    stage.warm_up()
    assert "mlp" in fused_parts(stage, 3)
    with torch.inference_mode():
        assert agree(block(token), type(block).forward(block, token))


@pytest.mark.parametrize("expert", [-1, 8])
def test_a_table_of_experts_that_the_layer_lacks_reaches_no_kernel(tmp_path, expert):
    stage = stage_of(tiny.save_model(tmp_path, "deepseek_v4"), [(0, 1)], warm=False)
    router = stage._traced_model.layers[0].mlp.gate
    assert router in recipe.Recipe(stage._traced_model, 0).parts
    router.tid2eid[-1, 0] = expert
    assert router not in recipe.Recipe(stage._traced_model, 0).parts


@dataclass
class ShortConvolution(recipe.Part):
    """LFM2's recurrent mixer."""

    mixer: Mixer

    @classmethod
    def of(cls, module, recipe):
        mixers = (one for one in recipe.model.mixers[recipe.index] if one.module is module)
        return next((cls(module, mixer) for mixer in mixers), None)


@on_cpu.register
def _short_convolution(part: ShortConvolution, trial):
    module, runner, calls = part.module, trial.runner, []

    def convolve(keeps_state):
        def kernel(hidden_states, **_):
            calls.append(keeps_state)
            chunks, [states] = runner.inputs.chunks, part.mixer.slots.values()
            before, after, x = module.in_proj(hidden_states[0]).chunk(3, 1)
            outputs = []
            pieces = (before * x).split([len(chunk.token_ids) for chunk in chunks])
            for chunk, rows in zip(chunks, pieces, strict=True):
                state = states[chunk.read_slot]
                seen = torch.cat([state if chunk.start else torch.zeros_like(state), rows.T], 1)
                states[chunk.slot] = seen[:, -state.shape[1] :] if keeps_state else 0
                windows = seen[:, 1:].unfold(1, state.shape[1], 1)
                outputs.append((windows * module.conv.weight).sum(2).T)
            return module.out_proj(after * torch.cat(outputs))[None]

        return kernel

    def with_state(output):
        return [output, *(states[0].clone() for states in part.mixer.slots.values())]

    module.calls = calls
    return trial.first_match(module, map(convolve, (False, True)), outcome=with_state)


def test_a_new_kind_of_part_is_recognised_tried_and_run(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "KINDS", [ShortConvolution, *recipe.KINDS])
    model = tiny.save_model(tmp_path, "lfm2")
    chain = Chain(model, (0, 4))
    calls = chain.stages[0]._runner.mixers[0].module.calls
    assert calls[:2] == [False, True]  # The kernel that loses its state has failed its trial.
    calls.clear()
    assert_as_transformers(model, PROMPTS, chain.greedy(PROMPTS, 8))
    assert calls and all(calls)
