"""Dense transformers whose norms subtract the mean."""

from tests.parity.gguf.cases import AS_WRITTEN, Case

_PARTIAL = {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}
# The converter drops these types' theta.
_USUAL = {"rope_parameters": _PARTIAL["rope_parameters"] | {"rope_theta": 1e4}}
_NEOX = AS_WRITTEN | {"rotary_pct": 0.5}
_FALCON = {"rope_parameters": {"rope_theta": 1e4}, "ffn_hidden_size": 256}
_NEW_FALCON = _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}

CASES = {
    "cohere2": Case(
        "cohere2",
        {"logit_scale": 0.5, "num_hidden_layers": 4, "layer_types": None},
        published={"rotary_pct": 1.0},
    ),
    "command-r": Case("cohere", {"logit_scale": 0.5}),
    "command-r-plus": Case("cohere", {"use_qk_norm": True}),
    "falcon-7b": Case("falcon", _FALCON, published={"num_kv_heads": 1}),
    "falcon-11b": Case("falcon", _NEW_FALCON | {"num_ln_in_parallel_attn": 1}),
    "falcon-40b": Case("falcon", _NEW_FALCON),
    "gpt2": Case("gpt2", {"n_positions": 128, "n_ctx": 128, "n_inner": 256}),
    "gptneox": Case("gpt_neox", _USUAL, published=_NEOX),
    "gptneox-serial": Case("gpt_neox", _USUAL | {"use_parallel_residual": False}, published=_NEOX),
    "jais2": Case("jais2"),
    "nemotron": Case("nemotron", _PARTIAL),
    "olmo": Case("olmo", {"clip_qkv": 1.0}),
    "phi2": Case("phi", _USUAL | {"intermediate_size": 256, "num_key_value_heads": 4}),
    "stablelm": Case("stablelm", _USUAL | {"use_qkv_bias": True}),
    "stablelm-parallel": Case("stablelm", _USUAL | {"use_parallel_residual": True}),
    "starcoder": Case("gpt_bigcode", {"n_positions": 128, "n_inner": 256}),
    "starcoder2": Case("starcoder2", {"norm_epsilon": 1 / 64}),
}
