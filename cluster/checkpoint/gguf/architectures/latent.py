"""Models with latent attention."""

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures.record import Architecture, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    KV_HEADS,
    RMS_EPSILON,
    ROUTER_BIAS,
    SCALED_EXPERTS,
    SIGMOID,
    SOFTMAX,
    WINDOWS,
)
from cluster.checkpoint.gguf.metadata import Amount, Count
from cluster.checkpoint.gguf.settings import FULL, SLIDING, Settings, heads_in, number, size

_TEMPERATURE = "attention.temperature_scale"
_INDEXED = "attention.indexer.types"
_TWICE = r"\.attn_[kv]_b\."  # Some files have these beside the matrix that they were cut from.
_ORIGINAL = "original_max_position_embeddings"


def _head_size(file: Settings, kind: str) -> int:
    """Newer files give the latent's size under the plain key, as if it were one shared head."""
    plain = file.size(f"attention.{kind}_length", file.width // file.heads)
    return file.size(f"attention.{kind}_length_mla", plain)


def _all_heads(file: Settings) -> int:
    file.stated.ignore(KV_HEADS)
    return file.heads


def _rope(file: Settings) -> dict[str, object]:
    """With a multiplier, YaRN's gain goes to the whole score, and none to the rotated part."""
    multiplier = round(10 * file.stated.get("rope.scaling.yarn_log_multiplier", Amount, 0.0), 5)
    file.stated.expect("rope.scaling.attn_factor", 1)
    if file.rope["rope_type"] != "yarn" or not multiplier:
        return file.rope
    return file.rope | {"attention_factor": 1.0, "mscale": multiplier, "mscale_all_dim": multiplier}


def _rope_with_temperature(file: Settings) -> dict[str, object]:
    original = file.number("rope.scaling.original_context_length", file.number("context_length"))
    file.stated.expect("attention.temperature_length", original)
    beta = file.stated.get(_TEMPERATURE, Amount, 0.0)
    return _rope(file) | {_ORIGINAL: original, "llama_4_scaling_beta": beta}


def indexer_types(file: Settings) -> list[str]:
    """Files from before the key: GLM-5.2, which its context gives away, shares its indexes."""
    period = 4 if file.number("context_length") >= 1 << 20 else 1
    usual = [layer < 2 or (layer - 2) % period == 0 for layer in range(file.layers)]
    own = file.each(_INDEXED, bool, usual)
    return ["full" if one else "shared" for one in own]


ATTENTION: Rules = {
    "num_key_value_heads": _all_heads,
    "q_lora_rank": lambda file: file.stated.get("attention.q_lora_rank", Count) or None,
    "kv_lora_rank": size("attention.kv_lora_rank"),
    "qk_rope_head_dim": size("rope.dimension_count"),
    "qk_nope_head_dim": lambda file: _head_size(file, "key") - file.size("rope.dimension_count"),
    "v_head_dim": lambda file: _head_size(file, "value"),
    "rms_norm_eps": RMS_EPSILON,
}
ROTATED = ATTENTION | {"rope_parameters": _rope}
_V3 = ROTATED | SCALED_EXPERTS
_V2: Rules = _V3 | {
    "topk_method": lambda file: (
        "group_limited_greedy" if file.stated.get("expert_group_count", Count, 0) > 1 else "greedy"
    ),
    "norm_topk_prob": False,
}
_MISTRAL: Rules = _V3 | {"rope_parameters": _rope_with_temperature}
INDEXER: Rules = {
    "index_n_heads": size("attention.indexer.head_count"),
    "index_head_dim": size("attention.indexer.key_length"),
    "index_topk": number("attention.indexer.top_k"),
}
_DENSE: Rules = {
    "leading_dense_block_count": lambda file: file.layers,
    "expert_feed_forward_length": number("feed_forward_length"),
}
_DOTS: Rules = {
    **_V3,
    **INDEXER,
    **WINDOWS,
    "layer_types": lambda file: [
        kind.replace("full", "indexed") for kind in settings.sliding_layers(file)
    ],
    "rope_parameters": lambda file: {
        kind.replace("full", "indexed"): dict(rope)
        for kind, rope in settings.rope_by_layer_type(file).items()
    },
    "num_attention_heads": heads_in(FULL),
    "num_key_value_heads": heads_in(FULL),
    "shared_experts_intermediate_size": lambda file: file.rows("ffn_up_shexp"),
    "swa_num_attention_heads": heads_in(SLIDING),
    "swa_num_key_value_heads": heads_in(SLIDING),
    "swa_q_lora_rank": ATTENTION["q_lora_rank"],
    "swa_kv_lora_rank": size("attention.kv_lora_rank_swa"),
    "swa_head_dim": size("attention.key_length_mla_swa"),
    "swa_qk_nope_head_dim": lambda file: (
        file.size("attention.key_length_mla_swa") - file.size("rope.dimension_count")
    ),
    "swa_v_head_dim": size("attention.value_length_mla_swa"),
}

LATENT = [
    # Some leave their sigmoid unstated, but only those with one have this bias.
    Architecture("deepseek2", "deepseek_v3", _V3, SIGMOID, with_tensor=ROUTER_BIAS, unused=_TWICE),
    Architecture(
        "deepseek2", "mistral4", _MISTRAL, SOFTMAX, when=lambda stated: stated.has(_TEMPERATURE)
    ),
    Architecture(
        "deepseek2", "deepseek_v2", _V2, SOFTMAX | {"expert_weights_norm": False},
        with_tensor="_exps.", unused=_TWICE,
    ),
    Architecture("deepseek2", "youtu", ROTATED, _DENSE),
    Architecture("deepseek32", "deepseek_v32", _V3 | INDEXER, SIGMOID),
    Architecture(
        "dots3note", "dots3_note_text", _DOTS, SIGMOID,
        idle=(KV_HEADS, "attention.key_length_swa", "attention.value_length_swa", _INDEXED),
        renames={"self_attn.k_rope_only_layernorm": "attn_k_norm"},
        # The converter folds the latents' rescaling into their norms.
        undo={"_a_norm": lambda norm, config: norm * (len(norm) / config.hidden_size) ** 0.5},
    ),
    Architecture(
        "glm-dsa", "glm_moe_dsa", _V3 | INDEXER | {"indexer_types": indexer_types}, SIGMOID,
        unused=r"\.indexer\.",  # Some files repeat an indexer in the layers that share it.
    ),
    Architecture(
        "minicpm3", "minicpm3",
        ATTENTION | {"rope_parameters": lambda file: file.rope},
    ),
    Architecture("mistral4", "mistral4", _MISTRAL, SOFTMAX),
]  # fmt: skip
