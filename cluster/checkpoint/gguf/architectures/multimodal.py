"""The language models of families that take images. `projectors.py` has their encoders."""

import math
from statistics import NormalDist
from typing import cast

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Join, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    EXPERTS,
    KV_HEADS,
    LLAMA,
    PERMUTED,
    SIGMOID,
    SOFTMAX,
    WIDTH,
    WINDOWS,
    rope_layers,
)
from cluster.checkpoint.gguf.metadata import Amount, Size
from cluster.checkpoint.gguf.settings import (
    FULL,
    PERIOD,
    WINDOW,
    Settings,
    count,
    has_tensor,
    number,
    size,
    soft_cap,
)

_SHARED_KV, _TEMPERATURE = "attention.shared_kv_layers", "attention.temperature_scale"
_SLIDING_HEAD, _PER_LAYER = "attention.key_length_swa", "embedding_length_per_layer_input"
_CAP = "final_logit_softcapping"
_OWN_KV = r"\.attn_(k|v|k_norm)\.weight"  # Of a layer that borrows another's.


def _kv_heads(is_full: bool) -> settings.Rule:
    def rule(file: Settings) -> int:
        layers = zip(file.each(KV_HEADS, Size), settings.sliding_layers(file), strict=True)
        return next((heads for heads, kind in layers if (kind == FULL) == is_full), file.heads)

    return rule


def _gemma_4_layers(file: Settings) -> list[str]:
    if (kinds := settings.sliding_layers(file))[-1] != FULL:  # Transformers would make it so.
        raise file.stated.refusal(PERIOD)
    return kinds


def _keys_are_values(file: Settings) -> bool:
    return f"blk.{settings.sliding_layers(file).index(FULL)}.attn_v.weight" not in file.tensors


def _sparsities(file: Settings) -> list[float]:
    """The file has the standard score below which an activation is dropped."""
    scores = file.stated.need("activation_sparsity_scale", list[float])
    return list(map(NormalDist().cdf, scores))


def _one_of(stack: str, index: int) -> Join:
    return Join((stack,), lambda stacks, _: stacks[0][index])


def _tempered_rope(file: Settings) -> dict[str, object]:
    original = file.number("rope.scaling.original_context_length", file.number("context_length"))
    beta = file.stated.need(_TEMPERATURE, Amount)
    rope = file.rope | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    if rope["rope_type"] == "yarn":
        share = file.stated.get("rope.scaling.yarn_log_multiplier", Amount, 0.0)
        factor, gain = (cast(float, rope[key]) for key in ("factor", "attention_factor"))
        rope["attention_factor"] = gain / (1 + 0.1 * share * math.log(max(factor, 1)))
    return rope


_QWEN = LLAMA | {
    "rope_parameters": settings.sectioned_rope,
    # Not Transformers' own. The encoder must give features for so many layers.
    "deepstack_layers": count("n_deepstack_layers"),
}
_GEMMA: Rules = LLAMA | WINDOWS | {
    _CAP: soft_cap(_CAP),
    "rope_parameters": settings.rope_by_layer_type,
    "hidden_size_per_layer_input": count(_PER_LAYER),
    "vocab_size_per_layer_input": lambda file: (
        file.tensors.get("per_layer_token_embd.weight") or file.tensors["token_embd.weight"]
    ).shape[0],
    # Early files have it as a float.
    "num_kv_shared_layers": lambda file: int(file.stated.get(_SHARED_KV, Amount, 0)),
}  # fmt: skip
_GEMMA_4 = _GEMMA | {
    "layer_types": _gemma_4_layers,
    "head_dim": size(_SLIDING_HEAD),
    "global_head_dim": lambda file: file.head,
    "num_key_value_heads": _kv_heads(is_full=False),
    "num_global_key_value_heads": _kv_heads(is_full=True),
    "attention_k_eq_v": _keys_are_values,
    "intermediate_size": lambda file: file.each(WIDTH, Size)[0],
    "use_double_wide_mlp": lambda file: len(set(file.each(WIDTH, Size))) > 1,
    "enable_moe_block": has_tensor("ffn_gate_inp.weight"),
    "num_experts": count("expert_count"),
    "top_k_experts": lambda file: settings.experts_used(file) if file.has("_exps") else None,
    "moe_intermediate_size": count("expert_feed_forward_length"),
    # No key says that an image sees all of itself, but in the sizes with per-layer embeddings.
    "use_bidirectional_attention": lambda file: None if file.has("per_layer_") else "vision",
}
_LLAMA_4 = LLAMA | {
    "intermediate_size": size("expert_feed_forward_length"),
    "intermediate_size_mlp": number(WIDTH),
    "num_local_experts": size("expert_count"),
    "num_experts_per_tok": settings.experts_used,
    "interleave_moe_layer_step": size("interleave_moe_layer_step"),
    "no_rope_layers": rope_layers,
    # No key says that Maverick lacks these norms.
    "use_qk_norm": lambda file: file.size("expert_count") != 128,
}

MULTIMODAL = [
    Architecture(
        "gemma3n", "gemma3n_text",
        _GEMMA | {
            "intermediate_size": lambda file: file.each(WIDTH, Size),
            "altup_active_idx": count("altup.active_idx"),
            "altup_num_inputs": size("altup.num_inputs"),
            "activation_sparsity_pattern": _sparsities,
            "laurel_rank": lambda file: file.tensors["blk.0.laurel_l.weight"].shape[0],
        },
        expects={"rope.scaling.attn_factor": 1},
        defaults={PERIOD: 5, _CAP: 30.0},
        renames={
            r".*\.altup_projections\.(\d)": r"altup_proj\1",
            r".*\.altup_unembed_projections\.(\d)": r"altup_unembd_proj\1",
        },
        joins={
            f"{stack}{index}": _one_of(stack, index)
            for stack in ("altup_proj", "altup_unembd_proj") for index in range(3)
        },
        unused=_OWN_KV,
    ),
    Architecture(
        "gemma4", "gemma4_text", _GEMMA_4,
        expects=dict.fromkeys(
            ("attention.value_length_swa", "rope.dimension_count_swa"), size(_SLIDING_HEAD)
        ) | {"rope.scaling.attn_factor": 1},
        renames={
            r".*\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
            r".*\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
            r"\.experts\.": ".mlp.experts.",
        },
        unused=_OWN_KV,
    ),
    Architecture("llama4", "llama4_text", _LLAMA_4, SIGMOID | {WINDOW: 8192}),
    Architecture(
        "mistral3", "ministral3", LLAMA | {"rope_parameters": _tempered_rope},
        when=lambda stated: stated.has(_TEMPERATURE),
        undo=PERMUTED,
    ),
    Architecture("mistral3", "llama", LLAMA, undo=PERMUTED),
    # A text's three axes of RoPE are one.
    Architecture("qwen2vl", "qwen2", LLAMA),
    Architecture("qwen3vl", "qwen3_vl_text", _QWEN),
    Architecture("qwen3vlmoe", "qwen3_vl_moe_text", _QWEN | EXPERTS, SOFTMAX),
]  # fmt: skip
