"""Dense transformers whose norms subtract the mean."""

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf.architectures.record import Architecture, Rules, Undo
from cluster.checkpoint.gguf.architectures.rules import (
    EVEN_HEADS,
    KV_HEADS,
    NORMS_PLUS_ONE,
    PARTIAL_ROPE,
    PERMUTED,
    WIDTH,
    WINDOWS,
)
from cluster.checkpoint.gguf.settings import PERIOD, amount, has_tensor, number, scale, soft_cap

_EPSILON = amount("attention.layer_norm_epsilon")
_GROUPED: Rules = {
    "num_key_value_heads": lambda file: file.size(KV_HEADS, file.heads),
    "rope_parameters": lambda file: file.rope,
}
_ROTARY = _GROUPED | {"layer_norm_eps": _EPSILON}
_GPT_2: Rules = {"n_inner": number(WIDTH), "layer_norm_epsilon": _EPSILON}
_UNGROUPED = EVEN_HEADS | {KV_HEADS: lambda file: file.heads}
_COHERE = _ROTARY | {"logit_scale": scale("logit_scale")}


def _by_group(groups: str) -> dict[str, Undo]:
    """llama.cpp has all of Q, then K, then V. The model has each group of heads together."""

    def undo(rows: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
        count = getattr(config, groups)
        keys = (len(rows) - config.hidden_size) // 2
        parts = rows.split([config.hidden_size, keys, keys])
        return torch.cat([part.unflatten(0, (count, -1)) for part in parts], 1).flatten(0, 1)

    return {".attn_qkv.": undo}


LAYER_NORMED = [
    Architecture("cohere2", "cohere2", _COHERE | WINDOWS, EVEN_HEADS, defaults={PERIOD: 4}),
    Architecture(
        "command-r", "cohere", _COHERE | {"use_qk_norm": has_tensor("attn_q_norm.weight")},
        expects=EVEN_HEADS,
    ),
    Architecture(
        "falcon", "falcon",
        {
            "rope_parameters": lambda file: file.rope,
            "layer_norm_epsilon": _EPSILON,
            "ffn_hidden_size": number(WIDTH),
            "new_decoder_architecture": True,  # The older one is this with one group and one norm.
            "num_kv_heads": lambda file: file.size(KV_HEADS, file.heads),
            "num_ln_in_parallel_attn": lambda f: 1 + f.has("attn_norm_2"),
        },
        expects=EVEN_HEADS | {"tensor_data_layout": "jploski"},
        undo=_by_group("num_kv_heads"),
    ),
    Architecture("gpt2", "gpt2", _GPT_2, _UNGROUPED),
    Architecture(
        "gptneox", "gpt_neox",
        PARTIAL_ROPE | {
            "layer_norm_eps": _EPSILON,
            "use_parallel_residual": lambda file: file.stated.need("use_parallel_residual", bool),
        },
        expects=_UNGROUPED,
        undo=_by_group("num_attention_heads"),
    ),
    Architecture("jais2", "jais2", _ROTARY | {"head_dim": lambda file: file.head}),
    Architecture(
        "nemotron", "nemotron",
        _GROUPED | PARTIAL_ROPE | {"head_dim": lambda file: file.head, "norm_eps": _EPSILON},
        undo=NORMS_PLUS_ONE,
    ),
    Architecture(
        "olmo", "olmo", _GROUPED | {"clip_qkv": soft_cap("attention.clamp_kqv")}, EVEN_HEADS,
        undo=PERMUTED,
    ),
    Architecture("phi2", "phi", _ROTARY | PARTIAL_ROPE, EVEN_HEADS),
    Architecture(
        "stablelm", "stablelm",
        _ROTARY | PARTIAL_ROPE | {
            "use_qkv_bias": has_tensor("attn_q.bias", "attn_qkv.bias"),
            "use_parallel_residual": lambda file: not file.has("ffn_norm"),
        },
        expects=EVEN_HEADS,
        idle=["use_parallel_residual"],  # The converter writes True for a config that is silent.
    ),
    Architecture("starcoder", "gpt_bigcode", _GPT_2, EVEN_HEADS | {KV_HEADS: 1}),
    Architecture("starcoder2", "starcoder2", _GROUPED | {"norm_epsilon": _EPSILON}, EVEN_HEADS),
]  # fmt: skip
