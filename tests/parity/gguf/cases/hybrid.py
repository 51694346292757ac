"""Models with gated delta layers or short convolutions."""

from functools import partial

import numpy as np

from tests.parity.gguf.cases import AS_WRITTEN, FEW, Case, renaming, with_mtp

_DELTA = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_DELTA |= {"head_dim": 32, "linear_value_head_dim": 32}
_QWEN35 = _DELTA | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_CONVOLVED = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}
_CONVOLVED |= {"block_ff_dim": 96, "block_auto_adjust_ff_dim": False}

_KIMI = {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 32}
_KIMI |= {"qk_nope_head_dim": 32, "v_head_dim": 16, "q_lora_rank": None, "n_group": 1}
_OF_KIMI = {
    "linear_attn_config": {"full_attn_layers": [2], "short_conv_kernel_size": 4, "head_dim": 32},
    "num_shared_experts": 1, "first_k_dense_replace": 1, "num_experts": 8,
    "moe_router_activation_func": "sigmoid", **AS_WRITTEN,
}  # fmt: skip


def _with_ssm_in(tensors):
    """The first converter kept q, k, v and z in one matrix, key head by key head."""
    q, k, v = np.split(tensors.pop("blk.0.attn_qkv.weight"), [32, 64])
    width = q.shape[1]
    heads = [
        part.reshape(2, -1, width) for part in (q, k, v, tensors.pop("blk.0.attn_gate.weight"))
    ]
    tensors["blk.0.ssm_in.weight"] = np.concatenate(heads, 1).reshape(-1, width)


_BAILING = _KIMI | {"head_dim": 32, "layer_group_size": 2, "kda_lower_bound": -3.0, "n_group": 2}
_BAILING |= {"expert_swiglu_limit_list": [0.0, 0.5], "share_expert_swiglu_limit_list": [0.0, 0.75]}
_OF_BAILING = AS_WRITTEN | {
    "architectures": ["BailingMoeV3ForCausalLM"], "no_kda_lora": True, "head_dim": 32,
    "gated_attention_proj_granularity_type": "head_wise", "moe_shared_expert_intermediate_size": 32,
    "norm_topk_prob": True, "n_group": 2, "num_experts": 8, "score_function": "sigmoid",
}  # fmt: skip
_QWEN_MTP = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"
_LFM3 = {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"]}

CASES = {
    "bailingmoe3": Case("bailing_hybrid", _BAILING, ("--no-mtp",), _OF_BAILING),
    "lfm2moe": Case("lfm2_moe", {"layer_types": ["conv", "full_attention"]}),
    "lfm3": Case("lfm3", _LFM3 | {"head_dim": 32}),
    "kimi-linear": Case(
        "kimi_linear",
        _KIMI,
        published=_OF_KIMI,
        tensors=renaming({r"0\.block_sparse_moe": "0.mlp"}),
    ),
    "qwen3next": Case("qwen3_next", _DELTA | FEW, ("--no-mtp",), is_kept=True),
    "qwen3next-first": Case("qwen3_next", _DELTA, ("--no-mtp",), older=_with_ssm_in),
    "qwen35moe-mtp": Case(
        "qwen3_5_moe_text",
        _QWEN35 | {"mtp_num_hidden_layers": 1},
        tensors=partial(with_mtp, layer="mtp.layers.0.", parts=_QWEN_MTP),
    ),
    "qwen35moe-fused-all": Case(
        "qwen3_5_moe_text", _QWEN35, ("--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps")
    ),
    "lfm2": Case("lfm2", _CONVOLVED),
    "qwen35": Case("qwen3_5_text", _QWEN35, ("--no-mtp",)),
    "qwen35moe": Case("qwen3_5_moe_text", _QWEN35, ("--no-mtp",)),
}
