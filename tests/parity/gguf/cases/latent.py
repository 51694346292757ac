"""Models with latent attention."""

from functools import partial

import numpy as np

from tests.parity.gguf.cases import AS_WRITTEN, FEW, ROUTED, YARN, Case, with_mtp

_LATENT = {"q_lora_rank": 96, "qk_nope_head_dim": 32, "v_head_dim": 16}
_SCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 4.0, "beta_slow": 2.0}
_V3 = _LATENT | ROUTED | {"rope_parameters": _SCALED}
_V2 = _V3 | {"rope_parameters": _SCALED | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_SMALL = FEW | {"q_lora_rank": 32, "n_shared_experts": 1}
_SIGMOID = {"scoring_func": "sigmoid"}
_INDEXED = _V3 | {"num_hidden_layers": 3, "index_head_dim": 32, "index_n_heads": 16}
_INDEXED |= {"mlp_layer_types": ["dense", "sparse", "sparse"]}
_SHARED = _INDEXED | {
    "indexer_types": ["full", "shared", "full"],
    "rope_parameters": {"rope_type": "default"},
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512}
_LONGROPE |= {"long_factor": [2.0, 3.0, 4.0, 5.0], "short_factor": [1.0, 1.5, 2.0, 2.5]}
_BEFORE_MLA = {
    ".attention.key_length": 40, ".attention.value_length": 16, ".attention.head_count_kv": 4,
    ".attention.key_length_mla": None, ".attention.value_length_mla": None,
}  # fmt: skip


def _mistral(temperature):
    rope = _SCALED | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": temperature}
    text = _V3 | {"model_type": "mistral4", "rope_parameters": rope}
    return {"text_config": text, "tie_word_embeddings": False}


def _unsplit(tensors, take=dict.pop):
    for block in "blk.0", "blk.1":
        keys, values = (take(tensors, f"{block}.attn_{part}_b.weight") for part in "kv")
        whole = np.concatenate([keys.swapaxes(1, 2), values], 1)
        tensors[f"{block}.attn_kv_b.weight"] = whole.reshape(-1, whole.shape[-1])


_DOTS = _LATENT | {
    "layer_types": ["indexed_attention", "sliding_attention"], "n_group": 1, "sliding_window": 9,
    "shared_experts_intermediate_size": 32, "swa_num_attention_heads": 2, "swa_q_lora_rank": 96,
    "swa_num_key_value_heads": 2, "swa_kv_lora_rank": 64, "swa_head_dim": 72,
    "swa_qk_nope_head_dim": 64, "swa_v_head_dim": 32, "swa_rope_theta": 50.0, "rope_theta": 300.0,
}  # fmt: skip
_OF_DOTS = AS_WRITTEN | _DOTS | _SIGMOID | {
    "architectures": ["Dots3NoteTextForCausalLM"], "apply_mla_qkv_lora_rescale": True,
    "swa_qk_rope_head_dim": 8, "sliding_window_size": 9, "first_k_dense_replace": 1,
    "rope_parameters": None,
}  # fmt: skip

CASES = {
    "dots3note": Case("dots3_note_text", _DOTS, published=_OF_DOTS),
    "deepseek2-glm": Case(
        "glm4_moe_lite",
        _LATENT | _SMALL | {"mlp_layer_types": ["dense", "sparse"]},
        published={"num_nextn_predict_layers": 1, "first_k_dense_replace": 1},
        tensors=with_mtp,
        is_kept=True,
    ),
    "deepseek2-v2": Case("deepseek_v2", _V2 | {"topk_method": "group_limited_greedy"}),
    "deepseek2-v2-lite": Case("deepseek_v2", _V2 | {"q_lora_rank": None, "n_group": 1}),
    "deepseek2-v3": Case(
        "deepseek_v3",
        _V3 | _SMALL | {"n_routed_experts": 6, "n_group": 2},
        published=_SIGMOID,
        is_kept=True,
    ),
    "deepseek2-v3-unnormed": Case(
        "deepseek_v3", _V3 | {"norm_topk_prob": False}, published=_SIGMOID
    ),
    "deepseek2-v3-unsplit": Case(
        "deepseek_v3", _V3, published=_SIGMOID, keys=_BEFORE_MLA, older=_unsplit
    ),
    "deepseek2-v3-twice": Case(
        "deepseek_v3", _V3, keys=_BEFORE_MLA, older=partial(_unsplit, take=dict.get)
    ),
    "deepseek2-youtu": Case("youtu", _LATENT | {"rope_parameters": _SCALED}),
    "deepseek2-mistral": Case(  # As Mistral Large 3's converter writes it.
        "mistral3",
        _mistral(0.5),
        keys={"general.architecture": "deepseek2", ".attention.temperature_scale": 0.5},
    ),
    "deepseek32": Case("deepseek_v32", _INDEXED, ("--no-mtp",), _SIGMOID),
    "glm-dsa": Case("glm_moe_dsa", _SHARED | _SMALL, ("--no-mtp",), is_kept=True),
    "minicpm3": Case("minicpm3", _LATENT | {"rope_parameters": _LONGROPE}),
    "mistral4": Case("mistral3", _mistral(0.0)),  # Its converter drops the temperature.
}
