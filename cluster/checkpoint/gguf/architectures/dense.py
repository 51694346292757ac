"""Transformers with RMS norms, and one MLP in each layer."""

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    LLAMA,
    NORMS_PLUS_ONE,
    PARTIAL_ROPE,
    PERMUTED,
    QUERY_BIAS,
    WINDOWS,
    rope_layers,
)
from cluster.checkpoint.gguf.metadata import Amount, Count
from cluster.checkpoint.gguf.settings import (
    FULL,
    PERIOD,
    SLIDING,
    WINDOW,
    Settings,
    has_tensor,
    soft_cap,
)

_SCORE_CAP = "attn_logit_softcapping"
_GEMMA = LLAMA | WINDOWS | {"final_logit_softcapping": soft_cap("final_logit_softcapping")}


def _query_scale(layers_of_27b: int) -> Rules:
    """No key says that the largest Gemma scales its queries otherwise."""
    return {
        "query_pre_attn_scalar": lambda file: (
            file.width // file.heads if file.layers == layers_of_27b else file.head
        )
    }


def _window_or_none(file: Settings) -> int | None:
    return file.stated.get(WINDOW, Count) or None


def _olmo_rope(file: Settings) -> dict[str, object]:
    """Only the layers that see everything are scaled."""
    theta = file.stated.get("rope.freq_base_swa", Amount) or file.rope["rope_theta"]
    return {FULL: file.rope, SLIDING: {"rope_type": "default", "rope_theta": theta}}


def _xielu(file: Settings) -> dict[str, list[float]]:
    """The learned numbers of each layer's activation. The file has them as keys."""
    stated, found = file.under("xielu"), {}
    for key in ("alpha_n", "alpha_p", "beta", "eps"):
        is_list = stated.is_list(key)
        found[key] = (
            stated.need(key, list[float]) if is_list else [stated.need(key, float)] * file.layers
        )
        if len(found[key]) != file.layers:
            raise stated.refusal(key, f"but {file.layers} layers")
    return found


def _from_xielu(config: PreTrainedConfig, name: str) -> torch.Tensor:
    *_, layer, _, _, key = name.split(".")
    return torch.tensor(config.xielu[key][int(layer)])


_GLM = LLAMA | PARTIAL_ROPE | QUERY_BIAS

DENSE = [
    Architecture(
        "apertus", "apertus", LLAMA | {"xielu": _xielu}, from_config={".act_fn.": _from_xielu}
    ),
    Architecture("arcee", "arcee", LLAMA, undo=PERMUTED),
    Architecture("chatglm", "glm", _GLM),
    Architecture("ernie4_5", "ernie4_5", LLAMA | {"use_bias": has_tensor("attn_output.bias")}),
    Architecture("exaone", "exaone", LLAMA),
    Architecture(
        "exaone4", "exaone4",
        LLAMA | {"sliding_window": _window_or_none, "layer_types": settings.sliding_layers},
        defaults={PERIOD: 4},
    ),
    Architecture("gemma", "gemma", LLAMA, undo=NORMS_PLUS_ONE),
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
    Architecture(  # With sections it is GLM-4V's, whose rows the converter reorders.
        "glm4", "glm4", _GLM, when=lambda stated: not stated.has("rope.dimension_sections")
    ),
    Architecture("hunyuan-dense", "hunyuan_v1_dense", LLAMA),
    Architecture(
        "llama", "llama", LLAMA | QUERY_BIAS | {"mlp_bias": has_tensor("ffn_down.bias")},
        undo=PERMUTED,
    ),
    Architecture(
        "olmo2", "olmo3", LLAMA | WINDOWS | {"rope_parameters": _olmo_rope},
        defaults={PERIOD: 4},
        when=lambda stated: stated.get(WINDOW, Count),
    ),
    Architecture("olmo2", "olmo2", LLAMA),
    Architecture(
        "phi3", "phi3",
        LLAMA | PARTIAL_ROPE | {
            "original_max_position_embeddings": lambda file: file.number(
                "rope.scaling.original_context_length", file.number("context_length")
            ),
            "sliding_window": _window_or_none,
        },
    ),
    Architecture("qwen2", "qwen2", LLAMA),
    Architecture("qwen3", "qwen3", LLAMA),
    Architecture("seed_oss", "seed_oss", LLAMA | QUERY_BIAS),
    Architecture("smollm3", "smollm3", LLAMA | {"no_rope_layers": rope_layers}, undo=PERMUTED),
]  # fmt: skip
