"""Mixtures of experts with plain attention."""

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.architectures.rules import (
    EXPERTS,
    GRANITE,
    GRANITE_EXPERTS,
    LLAMA,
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
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import PERIOD, has_tensor, size

_MIXTRAL = LLAMA | {
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
}
_ONLY_EXPERTS = _MIXTRAL | {"intermediate_size": size("expert_feed_forward_length")}
_GLM = (
    LLAMA | PARTIAL_ROPE | SCALED_EXPERTS | QUERY_BIAS | {"use_qk_norm": has_tensor("attn_q_norm")}
)
_ROTATES = {"rope.scaling.finetuned": True}  # To Granite, whether it has RoPE at all.


def _gate_and_up_in_turn(rows: torch.Tensor, _: PreTrainedConfig) -> torch.Tensor:
    return rows.unflatten(-1, (2, -1)).mT.flatten(-2)


MIXTURES = [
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
        "llama", "mixtral", _MIXTRAL, SOFTMAX,
        when=lambda stated: stated.get("expert_count", Count),
        undo=PERMUTED,
    ),
    Architecture("minimax-m2", "minimax_m2", _ONLY_EXPERTS | PARTIAL_ROPE, SIGMOID),
    Architecture("qwen2moe", "qwen2_moe", LLAMA | SHARED_EXPERT, SOFTMAX),
    Architecture(
        "qwen3moe", "qwen3_moe", LLAMA | EXPERTS | {"norm_topk_prob": True},
        expects=SOFTMAX | {"expert_weights_norm": True},
    ),
]  # fmt: skip
