"""Models with recurrent layers."""

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    EVEN_HEADS,
    KV_HEADS,
    LLAMA,
    RMS_EPSILON,
    SHARED_EXPERT,
    SOFTMAX,
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import FULL, size

_STACKS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", None),
}
_DELTA = LLAMA | {
    "rope_parameters": settings.sectioned_rope,
    "layer_types": settings.recurrent_layers,
    "linear_conv_kernel_dim": size("ssm.conv_kernel"),
    "linear_key_head_dim": size("ssm.state_size"),
    "linear_num_key_heads": size("ssm.group_count"),
    "linear_num_value_heads": size("ssm.time_step_rank"),
    "linear_value_head_dim": lambda f: f.size("ssm.inner_size") // f.size("ssm.time_step_rank"),
}
_SHORT_CONVOLUTIONS: Rules = {
    "num_key_value_heads": lambda file: max(file.stated.need(KV_HEADS, list[Count])),
    "layer_types": lambda f: [FULL if n else "conv" for n in f.stated.need(KV_HEADS, list[Count])],
    "norm_eps": RMS_EPSILON,
    "conv_L_cache": size("shortconv.l_cache"),
    "conv_bias": lambda file: any(n.endswith("shortconv.in_proj.bias") for n in file.tensors),
    "block_auto_adjust_ff_dim": False,
    "rope_parameters": lambda file: file.rope,
}

HYBRIDS = [
    Architecture("lfm2", "lfm2", _SHORT_CONVOLUTIONS, EVEN_HEADS),
    Architecture("qwen35", "qwen3_5_text", _DELTA, stacked=_STACKS),
    Architecture(
        "qwen35moe", "qwen3_5_moe_text", _DELTA | SHARED_EXPERT, SOFTMAX, stacked=_STACKS
    ),
]  # fmt: skip
