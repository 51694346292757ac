"""Transformers with one MLP in each layer."""

from tests.parity.gguf.cases import WINDOWS, YARN, Case

CASES = {
    "gemma2": Case(  # The converter drops its theta.
        "gemma2", WINDOWS | {"query_pre_attn_scalar": 16, "rope_parameters": {"rope_theta": 1e4}}
    ),
    "gemma3": Case(
        "gemma3_text",
        {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
        | {"query_pre_attn_scalar": 16, "vocab_size": 300},  # The converter cuts off any more.
    ),
    "gpt2": Case("gpt2", {"n_positions": 128, "n_ctx": 128, "n_inner": 256}),
    "llama": Case("llama"),
    "phi3": Case("phi3"),
    "qwen2": Case("qwen2", {"rope_parameters": YARN, "layer_types": None}),
    "qwen3": Case("qwen3", {"head_dim": 32, "layer_types": None}),
}
