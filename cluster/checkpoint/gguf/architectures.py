"""One record for each architecture: all that sets its files apart. Each has a tested sample."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.metadata import Count, Metadata, Size
from cluster.checkpoint.gguf.settings import FULL, PERIOD, WINDOW, amount, number, size, soft_cap

Rules = dict[str, settings.Rule]
Undo = Callable[[torch.Tensor, PreTrainedConfig], torch.Tensor]


class Architecture(NamedTuple):
    name: str  # The file's.
    model_type: str
    config: Mapping[str, settings.Rule]  # The entries of Transformers' config.
    expects: Mapping[str, settings.Rule] = {}  # Keys that must be absent or have these values.
    defaults: Mapping[str, object] = {}  # llama.cpp's, for keys that are absent.
    when: Callable[[Metadata], object] = bool  # For a name that has several model types.
    renames: Mapping[str, str] = {}  # Parts of the model's names, as `gguf`'s table has them.
    # Undoes the converter's change to tensors with that in their names. Of a matrix, it may only
    # reorder the rows.
    undo: Mapping[str, Undo] = {}
    # Matrices that may be stored one below the other: their names, and the key with the rows of
    # the second unless they are halves.
    stacked: Mapping[str, tuple[str, str, str | None]] = {}
    interleaves_experts: bool = False  # The model has their gate and up rows in turn.


def _rotary_halves(heads: str) -> Undo:
    """llama.cpp rotates neighbouring rows together, and Transformers the halves of a head."""
    return lambda rows, config: (
        rows.unflatten(0, (getattr(config, heads), -1, 2)).transpose(1, 2).flatten(0, 2)
    )


_KV_HEADS, _WIDTH = "attention.head_count_kv", "feed_forward_length"
_SCORE_CAP = "attn_logit_softcapping"
_RMS_EPSILON = amount("attention.layer_norm_rms_epsilon")
_SOFTMAX, _SIGMOID = {"expert_gating_func": 1}, {"expert_gating_func": 2}
_EVEN_HEADS: Rules = {"attention.key_length": lambda file: file.width // file.heads}
_PERMUTED = {
    ".attn_q.": _rotary_halves("num_attention_heads"),
    ".attn_k.": _rotary_halves("num_key_value_heads"),
}
_NORMS_PLUS_ONE: Mapping[str, Undo] = {"norm.weight": lambda weight, _: weight - 1}
_STACKS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", None),
}

LLAMA: Rules = {
    "head_dim": lambda file: file.head,
    "num_key_value_heads": lambda file: file.size(_KV_HEADS, file.heads),
    "rms_norm_eps": _RMS_EPSILON,
    "rope_parameters": lambda file: file.rope,
}
_MIXTRAL = LLAMA | {
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
}
_ONLY_EXPERTS = _MIXTRAL | {"intermediate_size": size("expert_feed_forward_length")}
_WINDOWS: Rules = {"sliding_window": number(WINDOW), "layer_types": settings.sliding_layers}
_QWEN_EXPERTS: Rules = {
    "num_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    "moe_intermediate_size": lambda file: (
        file.stated.get("expert_feed_forward_length", Size)  # Early files leave it out.
        or file.number(_WIDTH) // file.size("expert_used_count")
    ),
}
_SHARED_EXPERT = _QWEN_EXPERTS | {
    "shared_expert_intermediate_size": lambda file: (
        file.stated.get("expert_shared_feed_forward_length", Size) or file.number(_WIDTH)
    ),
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
    "num_key_value_heads": lambda file: max(file.stated.need(_KV_HEADS, list[Count])),
    "layer_types": lambda f: [FULL if n else "conv" for n in f.stated.need(_KV_HEADS, list[Count])],
    "norm_eps": _RMS_EPSILON,
    "conv_L_cache": size("shortconv.l_cache"),
    "conv_bias": lambda file: any(n.endswith("shortconv.in_proj.bias") for n in file.tensors),
    "block_auto_adjust_ff_dim": False,
    "rope_parameters": lambda file: file.rope,
}
_PARTIAL_ROPE: Rules = {"rope_parameters": settings.partial_rope}
_GEMMA = LLAMA | _WINDOWS | {"final_logit_softcapping": soft_cap("final_logit_softcapping")}


def _query_scale(layers_of_27b: int) -> Rules:
    """No key says that the largest Gemma scales its queries otherwise."""
    return {
        "query_pre_attn_scalar": lambda file: (
            file.width // file.heads if file.layers == layers_of_27b else file.head
        )
    }


# The first that fits a file is its own.
ARCHITECTURES = [
    Architecture(
        "gemma2", "gemma2",
        _GEMMA | _query_scale(46) | {_SCORE_CAP: soft_cap(_SCORE_CAP)},
        defaults={WINDOW: 4096, PERIOD: 2, _SCORE_CAP: 50.0, "final_logit_softcapping": 30.0},
        undo=_NORMS_PLUS_ONE,
    ),
    Architecture(
        "gemma3", "gemma3_text",
        _GEMMA | _query_scale(62) | {
            "sliding_window": lambda file: file.stated.get(WINDOW, Count) or 4096,  # Then unused.
            "rope_parameters": settings.rope_by_layer_type,
        },
        expects={"rope.scaling.attn_factor": 1},  # It would apply to every layer.
        defaults={PERIOD: 6},
        undo=_NORMS_PLUS_ONE,
    ),
    Architecture(
        "gpt-oss", "gpt_oss", _ONLY_EXPERTS | _WINDOWS, _SOFTMAX,
        defaults={PERIOD: 2, "rope.scaling.yarn_truncate": False},
        renames={"_proj_bias": "_proj.bias"},
        interleaves_experts=True,
    ),
    Architecture(
        "gpt2", "gpt2",
        {"n_inner": number(_WIDTH), "layer_norm_epsilon": amount("attention.layer_norm_epsilon")},
        expects=_EVEN_HEADS | {_KV_HEADS: lambda file: file.heads},
    ),
    Architecture("lfm2", "lfm2", _SHORT_CONVOLUTIONS, _EVEN_HEADS),
    Architecture(
        "llama", "mixtral", _MIXTRAL, _SOFTMAX,
        when=lambda stated: stated.get("expert_count", Count),
        undo=_PERMUTED,
    ),
    Architecture(
        "llama", "llama",
        LLAMA | {"attention_bias": lambda file: "blk.0.attn_q.bias" in file.tensors},
        undo=_PERMUTED,
    ),
    Architecture(
        "minimax-m2", "minimax_m2", _ONLY_EXPERTS | _PARTIAL_ROPE, _SIGMOID,
        renames={"mlp.e_score_correction_bias": "mlp.gate.e_score_correction.bias"},
    ),
    Architecture(
        "phi3", "phi3",
        LLAMA | _PARTIAL_ROPE | {
            "original_max_position_embeddings": lambda file: file.number(
                "rope.scaling.original_context_length", file.number("context_length")
            ),
            "sliding_window": lambda file: file.stated.get(WINDOW, Count) or None,
        },
    ),
    Architecture("qwen2", "qwen2", LLAMA),
    Architecture("qwen2moe", "qwen2_moe", LLAMA | _SHARED_EXPERT, _SOFTMAX),
    Architecture("qwen3", "qwen3", LLAMA),
    Architecture("qwen35", "qwen3_5_text", _DELTA, stacked=_STACKS),
    Architecture(
        "qwen35moe", "qwen3_5_moe_text", _DELTA | _SHARED_EXPERT, _SOFTMAX, stacked=_STACKS
    ),
    Architecture(
        "qwen3moe", "qwen3_moe", LLAMA | _QWEN_EXPERTS | {"norm_topk_prob": True},
        expects=_SOFTMAX | {"expert_weights_norm": True},
    ),
]  # fmt: skip
