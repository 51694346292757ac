"""Transformers with one MLP in each layer."""

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    EVEN_HEADS,
    KV_HEADS,
    LLAMA,
    NORMS_PLUS_ONE,
    PARTIAL_ROPE,
    PERMUTED,
    WIDTH,
    WINDOWS,
)
from cluster.checkpoint.gguf.metadata import Count
from cluster.checkpoint.gguf.settings import PERIOD, WINDOW, amount, number, soft_cap

_SCORE_CAP = "attn_logit_softcapping"
_GEMMA = LLAMA | WINDOWS | {"final_logit_softcapping": soft_cap("final_logit_softcapping")}


def _query_scale(layers_of_27b: int) -> Rules:
    """No key says that the largest Gemma scales its queries otherwise."""
    return {
        "query_pre_attn_scalar": lambda file: (
            file.width // file.heads if file.layers == layers_of_27b else file.head
        )
    }


DENSE = [
    Architecture(
        "gemma2", "gemma2",
        _GEMMA | _query_scale(46) | {_SCORE_CAP: soft_cap(_SCORE_CAP)},
        defaults={WINDOW: 4096, PERIOD: 2, _SCORE_CAP: 50.0, "final_logit_softcapping": 30.0},
        undo=NORMS_PLUS_ONE,
    ),
    Architecture(
        "gemma3", "gemma3_text",
        _GEMMA | _query_scale(62) | {
            "sliding_window": lambda file: file.stated.get(WINDOW, Count) or 4096,  # Then unused.
            "rope_parameters": settings.rope_by_layer_type,
        },
        expects={"rope.scaling.attn_factor": 1},  # It would apply to every layer.
        defaults={PERIOD: 6},
        undo=NORMS_PLUS_ONE,
    ),
    Architecture(
        "gpt2", "gpt2",
        {"n_inner": number(WIDTH), "layer_norm_epsilon": amount("attention.layer_norm_epsilon")},
        expects=EVEN_HEADS | {KV_HEADS: lambda file: file.heads},
    ),
    Architecture(
        "llama", "llama",
        LLAMA | {"attention_bias": lambda file: "blk.0.attn_q.bias" in file.tensors},
        undo=PERMUTED,
    ),
    Architecture(
        "phi3", "phi3",
        LLAMA | PARTIAL_ROPE | {
            "original_max_position_embeddings": lambda file: file.number(
                "rope.scaling.original_context_length", file.number("context_length")
            ),
            "sliding_window": lambda file: file.stated.get(WINDOW, Count) or None,
        },
    ),
    Architecture("qwen2", "qwen2", LLAMA),
    Architecture("qwen3", "qwen3", LLAMA),
]  # fmt: skip
