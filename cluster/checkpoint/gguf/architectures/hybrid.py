"""Models with gated delta layers or short convolutions."""

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures import latent
from cluster.checkpoint.gguf.architectures.record import Architecture, Join, Rules, Undo
from cluster.checkpoint.gguf.architectures.rules import (
    A_LOG,
    EVEN_HEADS,
    EXPERTS,
    KV_HEADS,
    LLAMA,
    NORMED,
    PARTIAL_ROPE,
    RMS_EPSILON,
    SCALED_EXPERTS,
    SHARED_EXPERT,
    SHARED_WIDTH,
    SIGMOID,
    SOFTMAX,
    WINDOWS,
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import (
    LINEAR,
    Settings,
    amounts,
    count,
    has_tensor,
    layers_without_heads,
    size,
)


def _by_key_head(rows: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    """llama.cpp deals the value heads out to the key heads in turn, and Transformers in runs."""
    keys = config.linear_num_key_heads
    heads = rows.unflatten(0, (config.linear_num_value_heads // keys, keys, -1))
    return heads.transpose(0, 1).flatten(0, 2)


def _values_by_key_head(rows: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([rows[:start], _by_key_head(rows[start:], config)])


def _of_each_head(whole: str, *wanted: int) -> Join:
    """`whole` has, for one key head after another, its q, k, v and z, or its beta and alpha."""

    def combine(rows: list[torch.Tensor], config: PreTrainedConfig) -> torch.Tensor:
        heads = rows[0].view(config.linear_num_key_heads, -1)
        keys = [config.linear_key_head_dim] * 2 if whole == "ssm_in" else []
        parts = heads.split([*keys, *[(heads.shape[1] - sum(keys)) // 2] * 2], 1)
        return torch.cat([parts[index].flatten() for index in wanted])

    return Join((whole,), combine)


def _lfm3_layers(file: Settings) -> list[str]:
    kinds = zip(settings.sliding_layers(file), file.each(KV_HEADS, Count), strict=True)
    return [kind if heads else "conv" for kind, heads in kinds]


_DELTA = LLAMA | {
    "rope_parameters": settings.sectioned_rope,
    "layer_types": settings.recurrent_layers,
    "linear_conv_kernel_dim": size("ssm.conv_kernel"),
    "linear_key_head_dim": size("ssm.state_size"),
    "linear_num_key_heads": size("ssm.group_count"),
    "linear_num_value_heads": size("ssm.time_step_rank"),
    "linear_value_head_dim": lambda f: f.size("ssm.inner_size") // f.size("ssm.time_step_rank"),
}
_NORMS = (
    "attn_norm",
    "attention_norm",
    "q_norm",
    "k_norm",
    "output_norm",
    "enorm",
    "hnorm",
    "head_norm",
)
_QWEN3NEXT: dict[str, Undo] = {**A_LOG, **dict.fromkeys(_NORMS, lambda weight, _: weight - 1)}
QWEN35 = Architecture(
    "qwen35", "qwen3_5_text", _DELTA,
    undo=_QWEN3NEXT
    | dict.fromkeys(("ssm_a.", "ssm_dt", "ssm_alpha", "ssm_beta", "attn_gate"), _by_key_head)
    | dict.fromkeys(("attn_qkv", "ssm_conv1d"), _values_by_key_head),
    undo_columns={"ssm_out": _by_key_head},
    stacked={
        "attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")
    },
)  # fmt: skip
_SHORT_CONVOLUTIONS: Rules = {
    "num_key_value_heads": size(KV_HEADS),
    "layer_types": layers_without_heads("conv"),
    "norm_eps": RMS_EPSILON,
    "conv_L_cache": size("shortconv.l_cache"),
    "conv_bias": has_tensor("shortconv.in_proj.bias"),
    "block_auto_adjust_ff_dim": False,
    "rope_parameters": lambda file: file.rope,
}
_KIMI: Rules = {
    **latent.ATTENTION,
    **SCALED_EXPERTS,
    "norm_topk_prob": True,
    "layer_types": layers_without_heads(LINEAR),
    "linear_conv_kernel_dim": size("ssm.conv_kernel"),
    "linear_head_dim": size("kda.head_dim"),
    "linear_num_heads": lambda file: file.heads,
    "num_local_experts": size("expert_count"),
}
_KIMI_NAMES = {r"forget_gate\.": "", "self_attn.conv1d": "ssm_conv1d"}
_CONVOLUTIONS = {
    "ssm_conv1d": Join(
        ("ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"), lambda qkv, _: torch.stack(qkv)
    )
}
_BAILING: Rules = {
    **latent.ATTENTION,
    **SCALED_EXPERTS,
    "rope_parameters": lambda file: file.rope,
    "layer_types": layers_without_heads(LINEAR),
    "num_local_experts": size("expert_count"),
    "short_conv_kernel_size": size("ssm.conv_kernel"),
    "head_dim": size("kda.head_dim"),
    "kda_lower_bound": lambda file: file.stated.need("kda.gate_lower_bound", float),
    "expert_swiglu_limit_list": amounts("swiglu_clamp_exp"),
    "share_expert_swiglu_limit_list": amounts("swiglu_clamp_shexp"),
}
_LFM2_EXPERTS = (
    _SHORT_CONVOLUTIONS | EXPERTS | {"num_dense_layers": count("leading_dense_block_count")}
)
_LFM3: Rules = {
    **_SHORT_CONVOLUTIONS,
    **WINDOWS,
    "head_dim": lambda file: file.head,
    "layer_types": _lfm3_layers,
    "rope_parameters": settings.rope_by_layer_type,
    "use_sandwich_norm": has_tensor("post_ffw_norm"),
    "use_attention_gate": has_tensor("attn_gate"),
}

HYBRIDS = [
    Architecture(
        "bailingmoe3", "bailing_hybrid", _BAILING, SIGMOID | {"kda.safe_gate": True},
        idle=[SHARED_WIDTH],
        renames=_KIMI_NAMES | {"self_attn.f_proj": "ssm_f_a"},
        undo={".ssm_a.": lambda decay, _: decay.log()},
        joins=_CONVOLUTIONS | {"attn_gate": Join(("ssm_g_a",))},
    ),
    Architecture(
        "kimi-linear", "kimi_linear", _KIMI, SIGMOID | NORMED,
        renames=_KIMI_NAMES,
        undo=A_LOG,
        joins=_CONVOLUTIONS,
    ),
    Architecture("lfm2", "lfm2", _SHORT_CONVOLUTIONS, EVEN_HEADS),
    Architecture("lfm2moe", "lfm2_moe", _LFM2_EXPERTS, EVEN_HEADS | SIGMOID),
    Architecture(
        "lfm3", "lfm3", _LFM3,
        renames={
            "post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm",
            "embedding_norm": "output_norm",
        },
    ),
    QWEN35,
    QWEN35._replace(
        name="qwen35moe", model_type="qwen3_5_moe_text", config=_DELTA | SHARED_EXPERT,
        expects=SOFTMAX,
    ),
    # Qwen3.5 computes the same. Qwen3-Next's own model would join matrices of different types.
    Architecture(
        "qwen3next", "qwen3_5_moe_text", _DELTA | SHARED_EXPERT | PARTIAL_ROPE, SOFTMAX,
        undo=_QWEN3NEXT,
        joins={
            "attn_qkv": _of_each_head("ssm_in", 0, 1, 2), "attn_gate": _of_each_head("ssm_in", 3),
            "ssm_beta": _of_each_head("ssm_ba", 0), "ssm_alpha": _of_each_head("ssm_ba", 1),
        },
    ),
]  # fmt: skip
