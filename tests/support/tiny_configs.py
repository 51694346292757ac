"""A tiny config for any model type, made by shrinking the sizes in its default one."""

import dataclasses
from itertools import cycle, islice

from transformers import CONFIG_MAPPING, AutoConfig

LAYERS, VOCAB = 4, 300

# Each value, for every setting of these names that a type has.
_SMALL = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    512: "max_position_embeddings n_positions n_ctx original_max_position_embeddings"
    " model_max_length max_seq_len",
    48: "hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width"
    " embed_dim out_hidden_size",
    72: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff"
    " dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size"
    " mlp_only_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size shared_experts_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads",
    32: "index_n_heads indexer_n_heads index_num_heads",  # With few, many keys would tie at zero.
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok"
    " num_experts_per_token moe_k moe_topk n_group num_expert_group n_groups",
    1: "topk_group first_k_dense_replace n_shared_experts num_dense_layers",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim"
    " hidden_size_per_layer_input mamba_d_state state_size ssm_state_size mamba_n_heads"
    " mamba_num_heads time_step_rank mamba_dt_rank hc_lowrank",
    12: "head_dim swa_head_dim kv_channels mamba_d_head mamba_head_dim",
    16: "qk_nope_head_dim kv_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim"
    " mamba_chunk_size chunk_size index_head_dim indexer_head_dim global_head_dim",
    20: "v_head_dim q_lora_rank",
    9: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size"
    " index_topk keep_window_size floor_scale",
    96: "mamba_d_ssm",
    1000: "ngram_vocab_size_base",
}  # fmt: skip
_BY_NAME = {name: value for value, names in _SMALL.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
_BY_NAME |= dict.fromkeys(_DEPTHS.split(), LAYERS)
_PATTERNS = ("layer_types", "mlp_layer_types", "layers_block_type")
_HYBRID = ["linear_attention", "full_attention"] * 2
_POOLED_INDEX = {
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_n_heads": 32,
}

# Where shrinking alone gives no valid config, or leaves the type's own mechanism unused.
_PARTICULAR = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma4_text": {
        "num_hidden_layers": 5,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention"] * 2
        + ["full_attention", "sliding_attention", "full_attention"],
    },
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0],
        "laurel_rank": 8,
    },
    "deepseek_v4": {
        "head_dim": 24,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 1 / 3,
        "o_groups": 2,
        "o_lora_rank": 20,
        "index_topk": 5,
        "layer_types": [
            "sliding_attention",
            *["compressed_sparse_attention"] * 2,
            "heavily_compressed_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 64},
    },
    "glm_moe_dsa": {"indexer_types": ["full", "full", "shared", "full"]},
    "qwen4_text": _POOLED_INDEX,
    "qwen4_exp_text": _POOLED_INDEX | {"ple_layer_ids": [1], "eos_token_id": 257},
    "qwen4_moe_text": _POOLED_INDEX | {"ple_layer_ids": [1, 3], "eos_token_id": 257},
    "step3p5": {"sliding_window": 9},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "mamba2": {"num_heads": 8},
    "stablelm": {"partial_rotary_factor": 0.5},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 16.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.1,
        }
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def settings_for(model_type):
    kind = CONFIG_MAPPING[model_type]
    default = kind()
    names = {field.name for field in dataclasses.fields(kind)}
    settings = {name: _BY_NAME[name] for name in names & _BY_NAME.keys()}
    if "head_dim" in settings and "qk_rope_head_dim" in settings:
        del settings["head_dim"]
    if "kv_lora_rank" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = 4
    if "sliding_window" in settings and getattr(default, "sliding_window", None) is None:
        del settings["sliding_window"]
    for name in names.intersection(_PATTERNS):
        if kinds := getattr(default, name, None):
            settings[name] = list(islice(cycle(dict.fromkeys(kinds)), LAYERS))
    for name, token in {"pad_token_id": 0, "bos_token_id": 256, "eos_token_id": 257}.items():
        if name in names and getattr(default, name, None) is not None:
            settings[name] = token
    if "is_decoder" in names:
        settings["is_decoder"] = True
    if "is_encoder_decoder" in names:
        settings["is_encoder_decoder"] = False
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None and part.model_type in CONFIG_MAPPING:
            settings[name] = settings_for(part.model_type) | {"model_type": part.model_type}
    return settings | _PARTICULAR.get(model_type, {})


def tiny_config(model_type, **overrides):
    return AutoConfig.for_model(model_type, **settings_for(model_type) | overrides)
