"""What we would not honour is found in the model as it is configured, and refused."""

import json
import sys

import pytest
import torch
from transformers.models.llama import modeling_llama

from cluster.errors import ConfigError, ModelError
from cluster.model.hf import families
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.tensor_plan import legal_degrees, tensor_plan
from tests.support import sweep, tiny
from tests.support.tiny_configs import settings_for, tiny_config


def build(folder, family, **options):
    tiny_config(family, **options).save_pretrained(folder)
    return TracedModel(folder)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("doge", {}, "outside AttentionInterface"),  # It learns its mask.
        ("bloom", {}, "outside AttentionInterface"),
        ("diffllama", {}, "more than once in a layer"),
        ("jetmoe", {}, "outside Transformers' experts interface"),
        ("minimax", {}, "order of its input|mixes tokens"),
        ("roberta", {}, "positions do not start at 0"),
        # These types are served, but not with these settings.
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("falcon", {"alibi": True}, "outside AttentionInterface|passes"),
        ("gptj", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "linear RoPE scaling"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
    ],
)
def test_a_feature_that_we_lack_is_named(tmp_path, family, options, reason):
    with pytest.raises(ModelError, match=f"^model type '{family}' is not supported: .*({reason})"):
        build(tmp_path, family, **options)


def test_a_cap_that_the_multimodal_head_would_not_apply_is_refused(tmp_path):
    text = settings_for("gemma3_text") | {"final_logit_softcapping": 0.5}
    with pytest.raises(ModelError, match="scales the logits"):
        build(tmp_path, "gemma3", text_config=text)


def test_a_window_that_only_the_cache_would_keep_limits_the_length(tmp_path):
    assert build(tmp_path, "llama", sliding_window=40).max_positions == 40


def test_long_context_settings_set_the_limit(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    assert build(tmp_path, "qwen3", rope_parameters=yarn).max_positions == 1600
    dual = {"chunk_size": 256, "local_size": 16}
    assert build(tmp_path, "qwen2", dual_chunk_attention_config=dual).max_positions == 240


def after(monkeypatch, kind, change):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **named: change(forward(*args, **named)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y + 0.1 * y.roll(1, dims=1), "mixes tokens"),
        (lambda y: y * (1 + torch.arange(y.shape[1]) // 8192)[:, None], "order of its input"),
    ],
    ids=["a token shift", "a scale that begins at far rows"],
)
def test_a_proven_type_is_refused_once_its_code_changes(tmp_path, monkeypatch, change, reason):
    after(monkeypatch, modeling_llama.LlamaMLP, change)
    with pytest.raises(ModelError, match=reason):
        build(tmp_path, "llama")


def test_attention_that_does_more_than_its_arguments_say_is_refused(tmp_path, monkeypatch):
    plain = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        sys.modules[modeling_llama.__name__],
        "eager_attention_forward",
        lambda module, query, *args, **named: plain(module, query.clamp(-9, 9), *args, **named),
    )
    with pytest.raises(ModelError, match="LlamaAttention does more in attention"):
        build(tmp_path, "llama")


def test_a_type_that_the_sweep_has_not_passed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "proven_types", lambda: {"mistral"})
    with pytest.raises(ModelError, match=r"'mistral3' .* not been shown to match"):
        build(tmp_path, "mistral3")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "ours", "auto_map": {"AutoConfig": "a.B"}}, "'ours' .* remote code"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, r"\(hqq\)"),
    ],
)
def test_a_config_that_we_cannot_serve(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        TracedModel(tmp_path)


def test_experts_larger_than_any_memory_are_described(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 4096, "intermediate_size": 1 << 20}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral"} | sizes))
    [layer] = TracedModel(tmp_path).describe("auto").layers
    assert layer.expert_parameters == 3 * 4096 * 4096 << 20


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mixtral", "with experts"),
        ("lfm2", "with recurrent state"),
        ("gemma4_text", "with shared KV"),
        ("minicpm3", "with latent or sparse attention"),
        ("helium", "'helium' is untested on several ranks"),
    ],
)
def test_tensor_parallelism_is_refused_by_mechanism(tmp_path, family, reason):
    traced_model = build(tmp_path, family)
    assert legal_degrees(traced_model) == [1]
    with pytest.raises(ConfigError, match=reason):
        tensor_plan(traced_model, 2, 0)


def test_the_page_lists_what_is_served():
    rows = sweep.read_rows()
    supported = {name for name, (verdict, _) in rows.items() if verdict == "supported"}
    assert sweep.proven(rows) == families.proven_types() >= {*tiny.FAMILIES, *tiny.MECHANISMS}
    assert sum(not rows[name][1].startswith("multimodal") for name in supported) >= 100
