"""Models with Mamba layers."""

from tests.parity.gguf.cases import AS_WRITTEN, FEW, GRANITE, Case

_MIXER = {"mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_conv": 3}
_GRANITE = GRANITE | _MIXER | {"layer_types": ["linear_attention", "full_attention"]}
_OF_GRANITE = AS_WRITTEN | {"layer_types": ["mamba", "attention"]}
# Powers of two, which leave the matrices exact in Q8_0.
_FALCON = _MIXER | {
    "mamba_d_ssm": 96, "mamba_n_heads": 6, "head_dim": 32, "mamba_norm_before_gate": False,
    "lm_head_multiplier": 0.5, "embedding_multiplier": 2.0, "mlp_multipliers": [0.5, 2.0],
    "key_multiplier": 0.5, "attention_out_multiplier": 2.0, "attention_in_multiplier": 0.5,
    "ssm_multipliers": [0.5, 2.0, 0.25, 4.0, 0.5], "ssm_in_multiplier": 2.0,
    "ssm_out_multiplier": 0.5,
}  # fmt: skip
_NEMOTRON = {"head_dim": 32, "mamba_head_dim": 24, "conv_kernel": 3}
_PATTERN = {"layers_block_type": ["linear_attention", "mlp", "full_attention"]}
_OF_DENSE = AS_WRITTEN | {"hybrid_override_pattern": "M-*"}
_OF_DENSE |= dict.fromkeys(["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"])
_EXPERTS = {"layers_block_type": ["linear_attention", "moe", "full_attention"]}
_EXPERTS |= {"routed_scaling_factor": 1.75}

CASES = {
    "falcon-h1": Case("falcon_h1", _FALCON | {"mamba_rms_norm": True}),
    "falcon-h1-unnormed": Case("falcon_h1", _FALCON),
    "granitehybrid": Case(
        "granitemoehybrid",
        _GRANITE | FEW | {"shared_intermediate_size": 64},
        published=_OF_GRANITE,
        is_kept=True,
    ),
    "granitehybrid-bamba": Case(
        "bamba", _MIXER | {"attn_layer_indices": [1]}, published={"attn_rotary_emb": 8}
    ),
    "granitehybrid-dense": Case(
        "granitemoehybrid",
        _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 160},
        published=_OF_GRANITE,
    ),
    "jamba": Case("jamba", {"num_hidden_layers": 4, "expert_layer_offset": 0}),
    "mamba": Case("mamba", {"time_step_rank": 32}),
    "mamba-falcon": Case("falcon_mamba"),
    "mamba2": Case("mamba2"),
    "nemotron_h": Case(
        "nemotron_h",
        _NEMOTRON | _PATTERN,
        published=_OF_DENSE,
    ),
    "nemotron_h_moe": Case("nemotron_h", _NEMOTRON | _EXPERTS),
    "nemotron_h_moe-latent": Case(
        "nemotron_h", _NEMOTRON | _EXPERTS | FEW | {"moe_latent_size": 32}, is_kept=True
    ),
}
