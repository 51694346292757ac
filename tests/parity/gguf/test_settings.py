"""Each setting of a GGUF file is followed as llama.cpp follows it, or is refused by name."""

import contextlib
import re

import gguf
import numpy as np
import pytest
from huggingface_hub.errors import StrictDataclassError
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from cluster.checkpoint.gguf.config import read_config
from cluster.checkpoint.gguf.header import Header, Part
from cluster.errors import ModelError
from serving.core.options import Defaults
from tests.parity.gguf.edited import edited, folder_of, keys_of, rewritten
from tests.parity.gguf.samples import NAMES, assert_as_transformers, sample
from tests.support.in_process import PROMPTS, Chain

FULL, SLIDING = "full_attention", "sliding_attention"
DIVISORS = "rope_freqs.weight"
ROPE, TYPES = "rope_parameters", "layer_types"
YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}
NO_GROUPS = {".expert_group_count": None, ".expert_group_used_count": None}
NEW_GEMMA = YARN | {".attention.sliding_window": None, ".final_logit_softcapping": 0.5}


def config_of(path):
    data = path.read_bytes()
    return read_config(Header({path.name: Part(path, lambda at, n: data[at : at + n])})).to_dict()


def linear(factor, theta=1e4):
    return {"rope_type": "linear", "factor": factor, "rope_theta": theta}


def plain(theta):
    return {"rope_type": "default", "rope_theta": theta}


@pytest.mark.parametrize(
    ("name", "changes", "key", "right"),
    [
        ("qwen3", {".rope.scale_linear": 4.0}, ROPE, linear(4)),
        ("qwen3", {".rope.scale_linear": 4.0, ".rope.scaling.factor": 2.0}, ROPE, linear(2)),
        ("qwen3", {".rope.scale_linear": 4.0, ".rope.scaling.type": "none"}, ROPE, plain(1e4)),
        ("mixtral", {".rope.freq_base": None}, ROPE, plain(1e4)),
        ("lfm2", {".rope.scaling.factor": 2.0}, ROPE, linear(2, 1e6)),
        (
            "gemma3",
            {".rope.scaling.factor": 8.0, ".rope.freq_base_swa": 50.0},
            ROPE,
            {FULL: linear(8, 1e6), SLIDING: plain(50)},
        ),
        (
            "gemma3",
            {".rope.global.freq_base": 70.0, ".rope.local.freq_base": 50.0},
            ROPE,
            {FULL: plain(70), SLIDING: plain(50)},
        ),
        ("gemma3", {".attention.sliding_window": None}, TYPES, [FULL] * 6),
        ("gemma3", {".attention.sliding_window": 0}, TYPES, [FULL] * 6),
        ("gemma3", {".attention.sliding_window_pattern": 3}, TYPES, [SLIDING, SLIDING, FULL] * 2),
        ("gemma3", {".final_logit_softcapping": 30.0}, "final_logit_softcapping", 30),
        ("gemma2", {".attention.sliding_window": None}, "sliding_window", 4096),
        ("gpt-oss", {".attention.sliding_window_pattern": [False, True]}, TYPES, [FULL, SLIDING]),
        ("qwen35", {".full_attention_interval": 1}, TYPES, ["linear_attention", FULL]),
        ("qwen3", {".attention.head_count_kv": [2, 2]}, "num_key_value_heads", 2),
        ("qwen3", {".block_count": 3, ".nextn_predict_layers": 1}, "num_hidden_layers", 2),
        ("deepseek2-v3", NO_GROUPS, "n_group", 1),
        ("deepseek2-v3", {".expert_gating_func": None}, "model_type", "deepseek_v3"),
        ("deepseek2-v3", {".expert_weights_scale": None}, "routed_scaling_factor", 1),
        ("deepseek2-v3", {".expert_weights_norm": None}, "norm_topk_prob", False),
        ("glm-dsa", {".attention.indexer.types": None}, "indexer_types", ["full"] * 3),
    ],
)
def test_a_setting_is_followed(tmp_path, name, changes, key, right):
    assert config_of(edited(name, tmp_path, changes))[key] == right


def test_stages_follow_a_gemma3_with_yarn_a_soft_cap_and_no_window(tmp_path):
    path = edited("gemma3", tmp_path, NEW_GEMMA)
    full = config_of(path)["rope_parameters"][FULL]
    assert (full["rope_type"], full["original_max_position_embeddings"]) == ("yarn", 512)
    results = Chain(str(path), (0, 1, 6)).greedy(PROMPTS[:2], 2)
    assert_as_transformers(path, PROMPTS[:2], results, with_our_config=True)
    assert 0.25 < max(np.abs(logits).max() for _, logits in results) <= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_divisors_of_any_llama3_scaling_give_its_frequencies(tmp_path, seed):
    draw = np.random.default_rng(seed)
    low, context = float(draw.choice([0.5, 1, 2])), int(draw.choice([512, 1024, 2048]))
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": float(draw.integers(2, 32))}
    rope |= {"low_freq_factor": low, "high_freq_factor": low * float(draw.integers(32, 64))}
    rope["original_max_position_embeddings"] = context

    def frequencies(rope):
        config = LlamaConfig(head_dim=16, rope_parameters=rope, max_position_embeddings=16384)
        return LlamaRotaryEmbedding(config).inv_freq.numpy()

    divisors = frequencies(plain(5e5)) / frequencies(rope)
    path = rewritten(
        sample("llama3"), tmp_path / "a.gguf", {}, lambda all: all.update({DIVISORS: divisors})
    )
    assert frequencies(config_of(path)[ROPE]) == pytest.approx(frequencies(rope), rel=2e-3)


def test_what_changes_nothing_is_let_be(tmp_path):
    idle = {".attention.causal": True, ".expert_count": 0, ".rope.scaling.finetuned": True}
    idle |= {".rope.dimension_count": 32, "quantize.imatrix.file": "x", "someone.made_on": "Monday"}
    assert config_of(edited("qwen3", tmp_path, idle)) == config_of(sample("qwen3"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {".of_tomorrow": 1}),
        ("qwen3", {".attention.causal": False}),
        ("qwen3", {".attention.value_length": 16}),
        ("qwen3", {".attention.head_count_kv": [2, 1]}),
        ("qwen3", {".attention.head_count": 0}),
        ("qwen3", {".rope.dimension_count": 16}),
        ("qwen3", {".rope.freq_base": float("nan")}),
        ("qwen3", {".rope.scaling.type": "dynamic"}),
        ("qwen3", {".rope.scaling.attn_factor": 2.0}),
        ("qwen3", {".block_count": 10_000_000}),
        ("qwen3", {".context_length": 1 << 30}),
        ("qwen35", {".ssm.inner_size": 1 << 23}),
        ("qwen3", {"prism.hadamard.version": 1}),
        ("qwen2", {".rope.scaling.yarn_log_multiplier": 0.5}),
        ("llama3", {".rope.scaling.factor": 2.0}),
        ("gemma2", {".rope.freq_base_swa": 5.0}),
        ("experts", {".expert_weights_scale": 2.5}),
        ("experts", {".expert_used_count": 5}),
        ("minimax-m2", {".expert_gating_func": 1}),
        ("deepseek2-v3", {".expert_gating_func": 1}),
        ("deepseek2-v3", {".expert_group_count": 4}),
        ("deepseek2-v3", {".expert_group_used_count": 3}),
        ("deepseek2-v3", {".attention.temperature_scale": 0.1}),
        ("deepseek4", {".swiglu_clamp_exp": [1.0, 2.0, 2.0]}),
        ("granitehybrid", {".attention.head_count_kv": [2]}),
        ("granitehybrid", {".ssm.inner_size": 100}),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, name, changes):
    with pytest.raises(ModelError, match=next(iter(changes))[1:]):
        folder_of(edited(name, tmp_path, changes))


def _known_keys():
    groups = (group for group in vars(gguf.Keys).values() if isinstance(group, type))
    names = (name for group in groups for name in vars(group).values() if isinstance(name, str))
    return sorted(name.removeprefix("{arch}") for name in names if name.startswith("{arch}."))


# llama.cpp computes no logits with these either. `scale_linear` yields to the newer key.
IDLE = {".vocab_size", ".pooling_type", ".rope.scaling.finetuned", ".rope.scaling.yarn_attn_factor"}
IDLE |= {".rope.scale_linear", ".rope.dimension_sections", ".attention.layer_norm_epsilon"}
_BETAS = {".rope.scaling.yarn_beta_fast", ".rope.scaling.yarn_beta_slow"}
_ROPE = {key for key in _known_keys() if key.startswith(".rope.")}
_AS_ONE_HEAD = {".attention.key_length", ".attention.value_length", ".attention.head_count_kv"}
IDLE_IN = {
    "gpt2": _ROPE | {".attention.layer_norm_rms_epsilon"},
    **dict.fromkeys(
        ("gemma4-experts", "llama3"), _BETAS | {".rope.scaling.original_context_length"}
    ),
    "phi3": _BETAS,
    **{name: {".feed_forward_length"} for name in ("gpt-oss", "minimax-m2")},  # All is experts.
    # Beside a list.
    **{name: {".full_attention_interval"} for name in NAMES if re.match("qwen3(5|n)", name)},
    # Beside the keys that state the same for latent attention.
    **{name: _AS_ONE_HEAD for name in NAMES if name.startswith(("deepseek2", "glm-dsa"))},
    "nemotron_h_moe-latent": _ROPE,
    "deepseek4": {".feed_forward_length", ".embedding_length_out"},
}


def test_the_tokens_that_a_file_suppresses_become_a_default(tmp_path):
    folder = folder_of(edited("qwen3", tmp_path, {"tokenizer.ggml.suppress_tokens": [3, 5]}))
    assert Defaults.read(folder, None).suppressed == (3, 5)


@pytest.mark.parametrize("name", NAMES)
def test_no_key_of_the_format_is_passed_over(tmp_path, name):
    """Each is given another value, which must change the config or be refused."""
    base = {} if name in ("gemma4-experts", "llama3", "phi3") else YARN
    usual, own, idle = config_of(edited(name, tmp_path, base)), keys_of(name), set()
    for key in _known_keys():
        old = base.get(key, own.get(own["general.architecture"] + key))
        path = edited(name, tmp_path, base | {key: 8 if old in (1, 2, 3, 4) else 3})
        with contextlib.suppress(ModelError, StrictDataclassError):
            idle |= {key} if config_of(path) == usual else set()
    assert ".vocab_size" in idle <= IDLE | IDLE_IN.get(name, set())
