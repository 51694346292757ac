"""Mixtures of experts with plain attention."""

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    EXPERTS,
    GRANITE,
    GRANITE_EXPERTS,
    LLAMA,
    NORMED,
    PARTIAL_ROPE,
    PERMUTED,
    QUERY_BIAS,
    SCALED_EXPERTS,
    SHARED_EXPERT,
    SHARED_WIDTH,
    SIGMOID,
    SOFTMAX,
    SSM_KEYS,
    WINDOWS,
    shared_experts,
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import PERIOD, WINDOW, count, has_tensor, number, scale, size

_EXPERT_WIDTH = "expert_feed_forward_length"
_MIXTRAL = LLAMA | {
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
}
_ONLY_EXPERTS = _MIXTRAL | {"intermediate_size": size(_EXPERT_WIDTH)}
_GLM = (
    LLAMA | PARTIAL_ROPE | SCALED_EXPERTS | QUERY_BIAS | {"use_qk_norm": has_tensor("attn_q_norm")}
)
_BAILING = _GLM | {"n_shared_experts": shared_experts}
_DOTS = LLAMA | SCALED_EXPERTS | {"sliding_window": None}
_ERNIE = LLAMA | {
    "moe_num_experts": size("expert_count"),
    "moe_k": settings.experts_used,
    "moe_intermediate_size": size(_EXPERT_WIDTH),
    "moe_num_shared_experts": shared_experts,
    "moe_layer_start_index": count("leading_dense_block_count"),
    "moe_layer_interval": number("interleave_moe_layer_step"),
}
_HUNYUAN = LLAMA | {
    "num_experts": size("expert_count"),
    "moe_topk": settings.experts_used,
    "intermediate_size": size(_EXPERT_WIDTH),
}
_HY: Rules = {
    **LLAMA,
    **EXPERTS,
    "num_shared_experts": shared_experts,
    "router_scaling_factor": scale("expert_weights_scale"),
    "mlp_layer_types": settings.mlp_layer_types,
}
_OLMO = LLAMA | {"num_experts": size("expert_count"), "num_experts_per_tok": settings.experts_used}
_PHI: Rules = {
    **_MIXTRAL,
    **QUERY_BIAS,
    "rope_parameters": lambda file: (
        file.rope
        | dict.fromkeys(("long_mscale", "short_mscale"), file.rope.get("attention_factor"))
    ),
    "sliding_window": lambda file: file.stated.get(WINDOW, Count) or None,
    "lm_head_bias": lambda file: "output.bias" in file.tensors,
}
_ROTATES = {"rope.scaling.finetuned": True}  # To Granite, whether it has RoPE at all.


def _gate_and_up_in_turn(rows: torch.Tensor, _: PreTrainedConfig) -> torch.Tensor:
    return rows.unflatten(-1, (2, -1)).mT.flatten(-2)


MIXTURES = [
    Architecture("bailingmoe2", "glm4_moe", _BAILING, SIGMOID),
    Architecture("dots1", "dots1", _DOTS, SIGMOID),
    Architecture("ernie4_5-moe", "ernie4_5_moe", _ERNIE, SOFTMAX),
    Architecture("glm4moe", "glm4_moe", _GLM, SIGMOID),
    Architecture(
        "gpt-oss", "gpt_oss", _ONLY_EXPERTS | WINDOWS, SOFTMAX,
        defaults={PERIOD: 2, "rope.scaling.yarn_truncate": False},
        undo={"ffn_gate_up_exps": _gate_and_up_in_turn},
    ),
    # Granite 4's converter gives these names to its models that have no Mamba layer.
    Architecture(
        "granite", "granite", GRANITE | {"mlp_bias": has_tensor("ffn_up.bias")}, _ROTATES,
        idle=(*SSM_KEYS, SHARED_WIDTH), undo=PERMUTED,
    ),
    Architecture(
        "granitemoe", "granitemoeshared", GRANITE_EXPERTS, SOFTMAX | _ROTATES,
        idle=SSM_KEYS, undo=PERMUTED,
    ),
    Architecture(
        "hunyuan-moe", "hunyuan_v1_moe", _HUNYUAN, SOFTMAX,
        idle=["expert_shared_count", SHARED_WIDTH],
    ),
    Architecture("hy_v3", "hy_v3", _HY, SIGMOID | NORMED),
    Architecture(
        "llama", "mixtral", _MIXTRAL, SOFTMAX,
        when=lambda stated: stated.get("expert_count", Count),
        undo=PERMUTED,
    ),
    Architecture("minimax-m2", "minimax_m2", _ONLY_EXPERTS | PARTIAL_ROPE, SIGMOID),
    Architecture("olmoe", "olmoe", _OLMO, SOFTMAX),
    Architecture("phimoe", "phimoe", _PHI, SOFTMAX),
    Architecture("qwen2moe", "qwen2_moe", LLAMA | SHARED_EXPERT, SOFTMAX),
    Architecture(
        "qwen3moe", "qwen3_moe", LLAMA | EXPERTS | {"norm_topk_prob": True}, SOFTMAX | NORMED
    ),
]  # fmt: skip
