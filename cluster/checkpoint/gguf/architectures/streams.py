"""Models whose layers mix several residual streams (hyper-connections)."""

import torch

from cluster.checkpoint.gguf import settings
from cluster.checkpoint.gguf.architectures import hybrid, latent
from cluster.checkpoint.gguf.architectures.record import Architecture, Join, Rules
from cluster.checkpoint.gguf.architectures.rules import (
    LLAMA,
    SCALED_EXPERTS,
    SHARED_EXPERT,
    SIGMOID,
    SOFTMAX,
)
from cluster.checkpoint.gguf.metadata import Amount, Count
from cluster.checkpoint.gguf.settings import SLIDING, WINDOW, Settings, amount, number, size

_RATIOS, _LIMIT = "attention.compress_ratios", "swiglu_clamp_exp"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_TABLE = "per_layer_token_embd"


def _limit(file: Settings) -> float:
    if len(limits := set(file.each(_LIMIT, Amount))) > 1:
        raise file.stated.refusal(_LIMIT)
    return limits.pop()


def _compressed_layers(file: Settings) -> list[str]:
    layers = zip(file.each(_RATIOS, Count), file.layers_with("indexer.proj.weight"), strict=True)
    return [_SPARSE if indexes else _HEAVY if ratio else SLIDING for ratio, indexes in layers]


def _compress_rates(file: Settings) -> dict[str, int]:
    """A layer with another rate is refused for its tensors."""
    stated = dict(zip(_compressed_layers(file), file.each(_RATIOS, Count), strict=True))
    return {_SPARSE: stated.get(_SPARSE, 4), _HEAVY: stated.get(_HEAVY, 128)}


def _two_ropes(file: Settings) -> dict[str, object]:
    """Only layers that compress are scaled, and with no gain."""
    file.stated.expect("rope.scaling.attn_factor", 1)
    rope = settings.partial_rope(file)
    plain = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    own = {"rope_theta": file.stated.need("attention.compress_rope_freq_base", Amount)}
    gain = {"attention_factor": 1.0} if rope["rope_type"] == "yarn" else {}
    return {"main": plain | {"rope_type": "default"}, "compress": rope | own | gain}


def _ngrams(file: Settings) -> dict[str, object]:
    """The table's size follows from its first head's, and is then padded."""
    if not (layers := file.stated.get("ple.layers", list[Count], [])):
        return {}
    if layers[1:]:
        raise file.stated.refusal("ple.layers")
    length, heads = file.size("ple.ngram_size"), file.size("ple.heads_per_ngram")
    sizes = file.stated.need("ple.head_vocab_sizes", list[int])
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ple_embed_dim": file.size("embedding_length_per_layer_input") * heads * (length - 1),
        "ple_conv_kernel_size": file.size("ple.conv_kernel"),
        "eos_token_id": file.stated.need("ple.eos_token_id", Count),
        "ngram_vocab_size_base": min(*sizes, file.rows(_TABLE)),
        "make_ngram_vocab_size_divisible_by": file.rows(_TABLE),
        "ngram_heads_vocab_sizes": sizes,
        "ngram_heads_offsets": file.stated.need("ple.head_offsets", list[int]),
        "layer_multipliers": file.stated.need("ple.layer_multipliers", list[int]),
    }


_STREAMS: Rules = {
    "hc_mult": size("hyper_connection.count"),
    "hc_eps": amount("hyper_connection.epsilon"),
    "swiglu_limit": _limit,
}
_STREAM_NAMES = {r"(attn|ffn)_hc\.": r"hc_\1_", r"hc_head\.": "output_"}
_DEEPSEEK: Rules = {
    **LLAMA,
    **SCALED_EXPERTS,
    **latent.INDEXER,
    **_STREAMS,
    "intermediate_size": size("expert_feed_forward_length"),
    "q_lora_rank": size("attention.q_lora_rank"),
    "o_groups": size("attention.output_group_count"),
    "o_lora_rank": size("attention.output_lora_rank"),
    "sliding_window": number(WINDOW),
    "layer_types": _compressed_layers,
    "compress_rates": _compress_rates,
    "rope_parameters": _two_ropes,
    "partial_rotary_factor": lambda file: settings.partial_rope(file)["partial_rotary_factor"],
    "num_hash_layers": lambda file: file.stated.need("hash_layer_count", Count),
    "hc_sinkhorn_iters": number("hyper_connection.sinkhorn_iterations"),
}
_DEEPSEEK_NAMES = _STREAM_NAMES | {
    r"self_attn\.compressor\.indexer\.q_b_proj": "indexer.attn_q_b",
    r"self_attn\.compressor\.indexer\.scorer\.weights_proj": "indexer.proj",
    r"self_attn\.compressor\.indexer\.": "indexer_compressor_",
    r"self_attn\.compressor\.": "attn_compressor_",
    r"compressor_(kv|gate)_proj": r"compressor_\1",
    "compressor_kv_norm": "compressor_norm",
    "compressor_position_bias": "compressor_ape",
    r"self_attn\.o_(a|b)_proj": r"attn_output_\1",
    r"self_attn\.q_a_norm": "attn_q_a_norm",
    r"self_attn\.kv_norm": "attn_kv_a_norm",
    r"self_attn\.kv_proj": "attn_kv",
    r"mlp\.gate\.tid2eid": "ffn_gate_tid2eid",
}
_HY: Rules = {
    **latent.ROTATED,
    **SCALED_EXPERTS,
    **latent.INDEXER,
    **_STREAMS,
    "mlp_layer_types": settings.mlp_layer_types,
    "indexer_types": latent.indexer_types,
    "hc_magnitude": amount("hyper_connection.magnitude"),
}
_QWEN = {**hybrid.QWEN35.config, **SHARED_EXPERT} | {
    "hc_count": size("hyper_connection.count"),
    "hc_lowrank": size("hyper_connection.low_rank"),
    "indexer_n_heads": size("attention.indexer.head_count"),
    "indexer_kv_heads": 1,
    "indexer_head_dim": size("attention.indexer.key_length"),
    "indexer_budget": number("attention.indexer.top_k"),
    "indexer_compress_ratio": number(_RATIOS),
    "output_gate_type": "sigmoid",
    "**": _ngrams,
}
_QWEN_NAMES = {
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"hyper_connection_mixer\.": "output_hc_",
    "_hc_norm$|(?<=attn|_ffn|t_hc)_hc_norm": "_norm",
    "input_mix_weight_|block_(?=inject)|(?<=inject)_weight": "",
    r".*\.ngram_embedding": _TABLE,
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.(?=norm|conv)": "ple_",
    r"self_attn\.indexer\.(q|k)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer\.index_": "indexer.",
}
_HASHING = "layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"

STREAMED = [
    Architecture(
        "deepseek4", "deepseek_v4", _DEEPSEEK,
        expects={
            "expert_gating_func": 4,  # The root of softplus.
            "swiglu_clamp_shexp": lambda file: file.stated.need(_LIMIT, list[Amount]),
        },
        idle=["embedding_length_out"], renames=_DEEPSEEK_NAMES,
        unused="exp_probs_b_vl",  # For images.
    ),
    Architecture("hy_v4", "hy_v4", _HY, SIGMOID, renames=_STREAM_NAMES),
    Architecture(
        "qwen4exp", "qwen4_exp_text", _QWEN, SOFTMAX, ["ple.image_token_id"],
        renames=_QWEN_NAMES,
        undo={
            **hybrid.QWEN35.undo,
            **dict.fromkeys(("ffn_norm", "hc_norm", "ple_norm"), lambda weight, _: weight - 1),
        },
        undo_columns=hybrid.QWEN35.undo_columns,
        joins={"indexer.qk_proj": Join(("indexer.q_proj", "indexer.k_proj"))},
        stacked={
            **hybrid.QWEN35.stacked,
            "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
            "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
        },
        from_config=dict.fromkeys(
            _HASHING, lambda config, name: torch.tensor(getattr(config, name.rpartition(".")[2]))
        ),
    ),
]  # fmt: skip
