"""Mixtures of experts in which most layers attend to a window."""

from tests.parity.gguf.cases import AS_WRITTEN, GRANITE, WINDOWS, YARN, Case

FULL, SLIDING = "full_attention", "sliding_attention"
_SPARSE = WINDOWS | {"mlp_layer_types": ["dense", "sparse"], "head_dim": 32}
_SCALED = _SPARSE | {"routed_scaling_factor": 1.75}
_PLAIN = {"rope_type": "default", "rope_theta": 50.0}
_ROPES = {FULL: YARN | {"rope_theta": 300.0}, SLIDING: _PLAIN}
_PARTIAL = {FULL: _ROPES[FULL] | {"partial_rotary_factor": 0.5}, SLIDING: _PLAIN}
_THIRD = {"partial_rotary_factor": 0.334}
_MIMO = _SPARSE | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "n_group": 1}
_MIMO |= {
    "rope_parameters": {FULL: _PLAIN | _THIRD | {"rope_theta": 300.0}, SLIDING: _PLAIN | _THIRD}
}
_OF_MIMO = AS_WRITTEN | {
    "swa_head_dim": 48, "swa_v_head_dim": 32, "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2, "topk_method": "noaux_tc", "hybrid_layer_pattern": [1, 0],
    "layernorm_epsilon": 1 / 64, "rope_parameters": None, "rope_theta": 300.0,
    "swa_rope_theta": 50.0, **_THIRD,
}  # fmt: skip
_LAGUNA = {"layer_types": [FULL, SLIDING], "num_attention_heads_per_layer": [4, 6]}
_LAGUNA = _SPARSE | _LAGUNA | {"rope_parameters": _PARTIAL, "moe_routed_scaling_factor": 1.75}
_LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 32.0}
_LLAMA3 |= {"original_max_position_embeddings": 256}
_STEP = _SPARSE | {
    "layer_types": [FULL, SLIDING], "num_sliding_attention_heads": 6, "share_expert_dim": 160,
    "rope_theta": [300.0, 50.0], "partial_rotary_factors": [0.5, 1.0], "rope_scaling": _LLAMA3,
    "swiglu_limits": [0.0, 0.5], "swiglu_limits_shared": [0.0, 0.75],
    "moe_router_scaling_factor": 1.75,
}  # fmt: skip
_OF_STEP = _STEP | {
    "num_hidden_layers": 2,
    "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "vocab_size": 320,
    "num_attention_heads": 4, "num_attention_groups": 2, "moe_num_experts": 8, "moe_top_k": 2,
    "attention_other_setting": {"num_attention_heads": 6}, "moe_layers_enum": "1",
    "max_position_embeddings": 512, "rms_norm_eps": 1 / 64, "norm_expert_weight": True,
}  # fmt: skip

CASES = {
    "afmoe": Case(
        "afmoe",
        {"num_hidden_layers": 4, "layer_types": None, "mup_enabled": True, "route_scale": 1.75},
    ),
    "beam": Case(
        "beam",
        _SCALED
        | {"rope_parameters": {FULL: None, SLIDING: _PLAIN}, "final_logit_softcapping": 3.0},
    ),
    "cohere2moe": Case(
        "cohere2_moe",
        _SPARSE
        | {"layer_types": [FULL, SLIDING], "num_shared_experts": 2, "logit_scale": 0.75}
        | {"prefix_dense_intermediate_size": 160, "rope_theta": 300.0},
    ),
    "cohere2moe-sigmoid": Case(
        "cohere2_moe",
        WINDOWS | {"expert_selection_fn": "sigmoid", "logit_scale": 0.75, "rms_norm_eps": None},
    ),
    "exaone-moe": Case("exaone_moe", _SCALED | {"num_shared_experts": 2}),
    "flint": Case(
        "flint",
        WINDOWS | {"mlp_only_layers": [0]},
        published={"no_rope_layer_indices": [1], "router_expert_bias": False},
    ),
    "granite_swa": Case("granite_swa", GRANITE | WINDOWS),
    "granite_swa-experts": Case(
        "granitemoe_swa",
        GRANITE | WINDOWS | {"layer_rope_theta": [300.0, 0]},
        published={"no_rope_layers": [1, 0]},
    ),
    "kolibri1": Case("kolibri1", WINDOWS),
    "laguna": Case("laguna", _LAGUNA),
    "laguna-full": Case(
        "laguna",
        _SPARSE | {"layer_types": [FULL] * 2, "gating": "per-element"},
        published={"sliding_window": 0},
    ),
    "mellum": Case("mellum", WINDOWS | {"rope_parameters": _ROPES}),
    "mimo2": Case("mimo_v2_flash", _MIMO, ("--no-mtp",), _OF_MIMO),
    "step35": Case(
        "step3p7", {"text_config": _STEP}, published=AS_WRITTEN | {"text_config": _OF_STEP}
    ),
}
