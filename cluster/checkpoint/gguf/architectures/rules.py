"""What the records of several kinds of model share."""

from collections.abc import Mapping
from operator import attrgetter

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Rules, Undo
from cluster.checkpoint.gguf.metadata import Amount, Size
from cluster.checkpoint.gguf.settings import (
    WINDOW,
    amount,
    count,
    flag,
    has_tensor,
    number,
    scale,
    size,
)


def rotary_halves(heads: str) -> Undo:
    """llama.cpp rotates neighbouring rows together, and Transformers the halves of a head."""
    return lambda rows, config: (
        rows.unflatten(0, (attrgetter(heads)(config), -1, 2)).transpose(1, 2).flatten(0, 2)
    )


def rope_layers(file: settings.Settings) -> list[int]:
    """Transformers' `no_rope_layers`, in which 1 is a layer with RoPE."""
    usual = [layer % 4 < 3 for layer in range(file.layers)]
    return list(map(int, file.each("attention.rope_pattern", bool, usual)))


def shared_experts(file: settings.Settings) -> int:
    """The tensors tell, and some files' keys are wrong."""
    file.stated.ignore("expert_shared_count", SHARED_WIDTH)
    return file.rows("ffn_up_shexp") // file.size("expert_feed_forward_length")


KV_HEADS, WIDTH = "attention.head_count_kv", "feed_forward_length"
SHARED_WIDTH = "expert_shared_feed_forward_length"
RMS_EPSILON = amount("attention.layer_norm_rms_epsilon")
SOFTMAX, SIGMOID = {"expert_gating_func": 1}, {"expert_gating_func": 2}
NORMED = {"expert_weights_norm": True}
EVEN_HEADS: Rules = {"attention.key_length": lambda file: file.width // file.heads}
PERMUTED = {
    ".attn_q.": rotary_halves("num_attention_heads"),
    ".attn_k.": rotary_halves("num_key_value_heads"),
}
A_LOG: Mapping[str, Undo] = {".ssm_a.": lambda decay, _: (-decay).log()}
NORMS_PLUS_ONE: Mapping[str, Undo] = {"norm.weight": lambda weight, _: weight - 1}

LLAMA: Rules = {
    "head_dim": lambda file: file.head,
    "num_key_value_heads": lambda file: file.size(KV_HEADS, file.heads),
    "rms_norm_eps": RMS_EPSILON,
    "rope_parameters": lambda file: file.rope,
}
WINDOWS: Rules = {"sliding_window": number(WINDOW), "layer_types": settings.sliding_layers}
EXPERTS: Rules = {
    "num_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    "moe_intermediate_size": lambda file: (
        file.stated.get("expert_feed_forward_length", Size)  # Early files leave it out.
        or file.number(WIDTH) // file.size("expert_used_count")
    ),
}
SHARED_EXPERT = EXPERTS | {
    "shared_expert_intermediate_size": lambda file: (
        file.stated.get(SHARED_WIDTH, Size) or file.number(WIDTH)
    ),
}
PARTIAL_ROPE: Rules = {"rope_parameters": settings.partial_rope}

ROUTER_BIAS = "exp_probs_b"
# DeepSeek's: shared experts beside the routed ones, whose weights are scaled.
SCALED_EXPERTS: Rules = {
    "n_routed_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    "moe_intermediate_size": size("expert_feed_forward_length"),
    "n_shared_experts": count("expert_shared_count"),
    "first_k_dense_replace": count("leading_dense_block_count"),
    "routed_scaling_factor": scale("expert_weights_scale"),
    "norm_topk_prob": flag("expert_weights_norm"),
    "n_group": settings.expert_groups,
    "topk_group": settings.expert_groups_used,
}
QUERY_BIAS: Rules = {"attention_bias": has_tensor("attn_q.bias", "attn_qkv.bias")}
GRANITE: Rules = {
    **LLAMA,
    **QUERY_BIAS,
    "embedding_multiplier": scale("embedding_scale"),
    "residual_multiplier": scale("residual_scale"),
    "logits_scaling": scale("logit_scale"),
    "attention_multiplier": lambda f: f.stated.get("attention.scale", Amount) or f.head**-0.5,
}
GRANITE_EXPERTS = GRANITE | {
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    "shared_intermediate_size": count(SHARED_WIDTH),
}
SSM_KEYS = tuple(
    f"ssm.{key}"
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
)
