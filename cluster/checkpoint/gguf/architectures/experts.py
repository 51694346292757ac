"""Mixtures of experts with plain attention."""

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.architectures.rules import (
    EXPERTS,
    LLAMA,
    PARTIAL_ROPE,
    PERMUTED,
    SHARED_EXPERT,
    SIGMOID,
    SOFTMAX,
    WINDOWS,
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import PERIOD, size

_MIXTRAL = LLAMA | {
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
}
_ONLY_EXPERTS = _MIXTRAL | {"intermediate_size": size("expert_feed_forward_length")}

MIXTURES = [
    Architecture(
        "gpt-oss", "gpt_oss", _ONLY_EXPERTS | WINDOWS, SOFTMAX,
        defaults={PERIOD: 2, "rope.scaling.yarn_truncate": False},
        renames={"_proj_bias": "_proj.bias"},
        interleaves_experts=True,
    ),
    Architecture(
        "llama", "mixtral", _MIXTRAL, SOFTMAX,
        when=lambda stated: stated.get("expert_count", Count),
        undo=PERMUTED,
    ),
    Architecture(
        "minimax-m2", "minimax_m2", _ONLY_EXPERTS | PARTIAL_ROPE, SIGMOID,
        renames={"mlp.e_score_correction_bias": "mlp.gate.e_score_correction.bias"},
    ),
    Architecture("qwen2moe", "qwen2_moe", LLAMA | SHARED_EXPERT, SOFTMAX),
    Architecture(
        "qwen3moe", "qwen3_moe", LLAMA | EXPERTS | {"norm_topk_prob": True},
        expects=SOFTMAX | {"expert_weights_norm": True},
    ),
]  # fmt: skip
