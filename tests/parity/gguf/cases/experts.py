"""Mixtures of experts with plain attention."""

from tests.parity.gguf.cases import AS_WRITTEN, FEW, GRANITE, ROUTED, WINDOWS, YARN, Case, with_mtp

_GLM = ROUTED | {"head_dim": 32, "num_nextn_predict_layers": 0}
_PARTIAL = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}}
_OF_GRANITE_4 = AS_WRITTEN | {"layer_types": ["attention"] * 2}
_NO_MAMBA = GRANITE | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
_NO_MAMBA |= {"mamba_d_head": 16}

_OF_HUNYUAN = {"moe_intermediate_size": [96] * 2, "moe_topk": [2] * 2, "num_shared_expert": [1] * 2}
_SARVAM = _GLM | {"n_shared_experts": 1}
_PHI = {"rope_type": "longrope", "original_max_position_embeddings": 128}
_PHI |= {"long_factor": [2.0 + i for i in range(8)], "short_factor": [1.0] * 4 + [1.5] * 4}
_PHI |= dict.fromkeys(["long_mscale", "short_mscale"], (9 / 7) ** 0.5)  # As the converter has it.

CASES = {
    "bailingmoe2": Case(
        "sarvam_moe",
        _SARVAM,
        published={
            "architectures": ["SarvamMoEForCausalLM"],
            "num_shared_experts": 1,
            "num_experts": 8,
            **AS_WRITTEN,
        },
    ),
    "dots1": Case("dots1", ROUTED | {"norm_topk_prob": True, "layer_types": None}),
    "ernie4_5-moe": Case("ernie4_5_moe"),
    "hunyuan-moe": Case("hunyuan_v1_moe", published=AS_WRITTEN | _OF_HUNYUAN),
    "hy_v3": Case("hy_v3", {"num_shared_experts": 2}),
    "olmoe": Case("olmoe", {"rms_norm_eps": 1e-5}),  # The converter states no other.
    "phimoe": Case(
        "phimoe",
        {"attention_bias": True, "lm_head_bias": True, "rope_parameters": _PHI},
        published={"architectures": ["PhiMoEForCausalLM"]},
    ),
    "glm4moe": Case(
        "glm4_moe",
        _GLM | FEW | _PARTIAL | {"use_qk_norm": True, "attention_bias": True},
        is_kept=True,
    ),
    "glm4moe-fused": Case("glm4_moe", _GLM | {"attention_bias": True}, ("--fuse-qkv",)),
    "glm4moe-mtp": Case("glm4_moe", _GLM | {"num_nextn_predict_layers": 1}, tensors=with_mtp),
    "glm4moe-solar": Case("solar_open", {"partial_rotary_factor": 1.0}),
    "granite": Case("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-4": Case(
        "granitemoehybrid",
        _NO_MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 160},
        published=_OF_GRANITE_4,
    ),
    "granitemoe": Case("granitemoe", GRANITE),
    "granitemoe-4": Case("granitemoehybrid", _NO_MAMBA, published=_OF_GRANITE_4),
    "granitemoe-shared": Case("granitemoeshared", GRANITE),
    "gpt-oss": Case("gpt_oss", WINDOWS | {"rope_parameters": YARN | {"truncate": False}}),
    "minimax-m2": Case("minimax_m2", {"rotary_dim": 8, "scoring_func": "sigmoid"}),
    "mixtral": Case("mixtral"),
    "qwen2moe": Case("qwen2_moe", {"layer_types": None, "sliding_window": None}),
    "qwen3moe": Case("qwen3_moe", {"norm_topk_prob": True}),
}
