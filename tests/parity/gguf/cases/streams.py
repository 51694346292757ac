"""Models whose layers mix several residual streams."""

import torch

from tests.parity.gguf.cases import AS_WRITTEN, FEW, YARN, Case, renaming

_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}
_V4 = FEW | {
    "num_hidden_layers": 3, "head_dim": 32, "partial_rotary_factor": 0.25, "q_lora_rank": 32,
    "o_lora_rank": 32, "hc_mult": 2, "hc_sinkhorn_iters": 2, "hc_eps": 1 / 64, "swiglu_limit": 0.5,
    "layer_types": ["sliding_attention", *_RATES], "compress_rates": _RATES,
    "mlp_layer_types": ["hash_moe", "moe", "moe"], "routed_scaling_factor": 1.75,
    "rope_theta": 50.0, "compress_rope_theta": 300.0, "rope_parameters": YARN, "index_n_heads": 16,
}  # fmt: skip
_OF_V4 = {"compress_ratios": [0, 4, 16], "num_hash_layers": 1, "qk_rope_head_dim": 8}
_OF_V4 |= {"rope_parameters": None, "rope_scaling": YARN}
_V4_NAMES = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head"}
_V4_NAMES |= {r"attn\.norm": "attn.kv_norm"}
_HY_NAMES = {r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre", r"hc_pre\.hc_head": "hc_head"}
_HY_NAMES |= {r"(mlp|experts)\.linear_gate": r"\1.gate_proj"}
_HY = {
    "num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"], "q_lora_rank": 96,
    "indexer_types": ["full", "shared", "full"], "qk_nope_head_dim": 32, "v_head_dim": 16,
    "hc_mult": 2, "hc_eps": 1 / 64, "hc_magnitude": 1.5, "swiglu_limit": 0.5,
}  # fmt: skip
_QWEN = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "hc_count": 2,
    "linear_value_head_dim": 32, "hc_lowrank": 32, "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
    "heads_per_ngram": 2, "ple_embed_dim": 128, "ngram_vocab_size_base": 50,
    "split_ngram_parts": 2, "seed": 7, "partial_rotary_factor": 0.25,
}  # fmt: skip


def _as_deepseek_stores_them(tensors):
    """Experts in MXFP4. The converter would leave any other float32 matrix as it is."""
    renaming(_V4_NAMES)(tensors)
    for name, tensor in list(tensors.items()):
        if ".experts." in name:
            codes = (2 * (tensor != 0) + 8 * (tensor < 0)).to(torch.uint8)
            scales = torch.full_like(codes[:, ::32], 124).contiguous()
            tensors[name.replace(".weight", ".scale")] = scales
            tensor = codes[:, ::2] | codes[:, 1::2] << 4
        elif tensor.dim() > 1 and tensor.is_floating_point():
            tensor = tensor.half()
        tensors[name] = tensor


CASES = {
    "deepseek4": Case(
        "deepseek_v4", _V4, published=_OF_V4, tensors=_as_deepseek_stores_them, is_kept=True
    ),
    "hy_v4": Case("hy_v4", _HY, tensors=renaming(_HY_NAMES)),
    "qwen4exp": Case(
        "qwen4_exp_text", _QWEN, ("--no-mtp",), AS_WRITTEN | {"layer_types": _QWEN["layer_types"]}
    ),
}
