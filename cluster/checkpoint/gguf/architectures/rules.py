"""What the records of several kinds of model share."""

from collections.abc import Mapping

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Rules, Undo
from cluster.checkpoint.gguf.metadata import Size
from cluster.checkpoint.gguf.settings import WINDOW, amount, number, size


def _rotary_halves(heads: str) -> Undo:
    """llama.cpp rotates neighbouring rows together, and Transformers the halves of a head."""
    return lambda rows, config: (
        rows.unflatten(0, (getattr(config, heads), -1, 2)).transpose(1, 2).flatten(0, 2)
    )


KV_HEADS, WIDTH = "attention.head_count_kv", "feed_forward_length"
RMS_EPSILON = amount("attention.layer_norm_rms_epsilon")
SOFTMAX, SIGMOID = {"expert_gating_func": 1}, {"expert_gating_func": 2}
EVEN_HEADS: Rules = {"attention.key_length": lambda file: file.width // file.heads}
PERMUTED = {
    ".attn_q.": _rotary_halves("num_attention_heads"),
    ".attn_k.": _rotary_halves("num_key_value_heads"),
}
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
        file.stated.get("expert_shared_feed_forward_length", Size) or file.number(WIDTH)
    ),
}
PARTIAL_ROPE: Rules = {"rope_parameters": settings.partial_rope}
