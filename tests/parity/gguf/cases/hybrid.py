"""Models with gated delta layers or short convolutions."""

import numpy as np

from tests.parity.gguf.cases import AS_WRITTEN, FEW, Case, renaming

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
    heads = [part.reshape(2, -1, 64) for part in (q, k, v, tensors.pop("blk.0.attn_gate.weight"))]
    tensors["blk.0.ssm_in.weight"] = np.concatenate(heads, 1).reshape(-1, 64)


CASES = {
    "kimi-linear": Case(
        "kimi_linear",
        _KIMI,
        published=_OF_KIMI,
        tensors=renaming({r"0\.block_sparse_moe": "0.mlp"}),
    ),
    "qwen3next": Case("qwen3_next", _DELTA | FEW, ("--no-mtp",), is_kept=True),
    "qwen3next-first": Case("qwen3_next", _DELTA, ("--no-mtp",), older=_with_ssm_in),
    "qwen35moe-fused-all": Case(
        "qwen3_5_moe_text", _QWEN35, ("--no-mtp", "--fuse-qkv", "--fuse-gate-up-exps")
    ),
    "lfm2": Case("lfm2", _CONVOLVED),
    "qwen35": Case("qwen3_5_text", _QWEN35, ("--no-mtp",)),
    "qwen35moe": Case("qwen3_5_moe_text", _QWEN35, ("--no-mtp",)),
}
