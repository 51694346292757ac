"""The language models of families that take images. `image_cases.py` adds their encoders."""

from tests.parity.gguf.cases import YARN, Case

_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2]}
QWEN = {"rope_parameters": _AXES | {"mrope_interleaved": True}}
OBLONG = {"moe_intermediate_size": 96}  # Transformers tells its experts' layout by their shape.
_SLIDING, _FULL = "sliding_attention", "full_attention"
_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0}
_THETAS = {_SLIDING: {"rope_type": "default", "rope_theta": 50.0}}
GEMMA_4 = {
    "vocab_size": 300,  # The converter cuts off any more.
    "layer_types": [_SLIDING, _FULL],
    "num_kv_shared_layers": 0,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
    "rope_parameters": _THETAS | {_FULL: _PROPORTIONAL},
}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_SMALL = GEMMA_4 | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, *[_SLIDING, _FULL] * 2],
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "use_double_wide_mlp": True,
}
_GEMMA_3N = {
    "vocab_size": 300,
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "intermediate_size": [96, 64, 96, 32],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "laurel_rank": 32,
    "final_logit_softcapping": 5.0,
    "rope_parameters": _THETAS | {_FULL: {"rope_type": "default", "rope_theta": 300.0}},
}
_TEMPERED = {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3, "factor": 16.0}
MINISTRAL = {"rope_parameters": YARN | _TEMPERED | {"mscale": 1.0, "mscale_all_dim": 0.5}}
# No key has the size of its chunks or of its steps of temperature.
_LLAMA_4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "layer_types": None}
_LLAMA_4 |= {"num_hidden_layers": 4, "intermediate_size": 32}
_SCOUT = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0, "high_freq_factor": 1.0}
_SCOUT |= {"low_freq_factor": 1.0, "original_max_position_embeddings": 8192}


def _with_unread_keys(tensors):
    """As published: a layer that borrows another's KV has the weights to make its own."""
    for name in [name for name in tensors if ".layers.1.self_attn.k_" in name]:
        tensors[name.replace(".1.", ".3.")] = tensors[name].clone()


def transposed_experts(tensors):
    """As Qwen3-VL's are published."""
    tensors |= {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}


CASES = {
    "gemma3n": Case(
        "gemma3n_text",
        _GEMMA_3N,
        tensors=_with_unread_keys,
        keys={".attention.shared_kv_layers": 2.0},
    ),
    "gemma4": Case("gemma4", {"text_config": GEMMA_4_LARGE, "audio_config": None}),
    "gemma4-experts": Case(
        "gemma4_text",
        GEMMA_4_LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        is_kept=True,
    ),
    "gemma4-small": Case("gemma4_text", GEMMA_4_SMALL, tensors=_with_unread_keys),
    "gemma4-unified": Case("gemma4_unified", {"text_config": GEMMA_4_LARGE}),
    "llama4-maverick": Case(
        "llama4_text",
        _LLAMA_4 | {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False},
        keys={".attention.rope_pattern": None},
    ),
    "llama4-scout": Case(
        "llama4_text", _LLAMA_4 | {"rope_parameters": _SCOUT, "max_position_embeddings": 16384}
    ),
    "ministral3": Case("ministral3", MINISTRAL),
    "mistral3": Case("mistral3", {"text_config": {"sliding_window": None}}),
    "qwen2vl": Case("qwen2_5_vl", {"text_config": {"rope_parameters": _AXES, "layer_types": None}}),
    "qwen3vl": Case("qwen3_vl", {"text_config": QWEN}),
    "qwen3vlmoe": Case("qwen3_vl_moe", {"text_config": QWEN | OBLONG}, tensors=transposed_experts),
}
