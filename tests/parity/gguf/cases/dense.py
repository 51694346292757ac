"""Transformers with RMS norms, and one MLP in each layer."""

from tests.parity.gguf.cases import AS_WRITTEN, WINDOWS, YARN, Case

_THETA = {"rope_parameters": {"rope_theta": 1e4}}  # For types whose converter drops it.
_STRETCHED = {"rope_type": "dynamic", "alpha": 7.0, "factor": 1.0, "rope_theta": 1e4}
_OLMO_ROPE = {"full_attention": YARN | {"rope_theta": 300.0}}
_OLMO_ROPE["sliding_attention"] = {"rope_type": "default", "rope_theta": 300.0}
_EXAONE = AS_WRITTEN | {"architectures": ["ExaoneForCausalLM"], "activation_function": "silu"}
_FOUR = {"num_hidden_layers": 4, "layer_types": None}

CASES = {
    "apertus": Case("apertus"),
    "arcee": Case("arcee"),
    "chatglm": Case("glm", _THETA, published={"seq_length": 512, "layernorm_epsilon": 1 / 64}),
    "ernie4_5": Case("ernie4_5", {"head_dim": 32}),
    "exaone": Case("exaone", published=_EXAONE),
    "exaone4": Case("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    "exaone4-windows": Case("exaone4", WINDOWS),
    "gemma": Case("gemma", _THETA | {"head_dim": 32}),
    "gemma2": Case("gemma2", WINDOWS | _THETA | {"query_pre_attn_scalar": 16}),
    "gemma3": Case(
        "gemma3_text",
        {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
        | {"query_pre_attn_scalar": 16, "vocab_size": 300},  # The converter cuts off any more.
    ),
    "glm4": Case("glm4"),
    "hunyuan-dense": Case(
        "hunyuan_v1_dense",
        {"rope_parameters": _STRETCHED, "max_position_embeddings": 32768},
    ),
    "internlm3": Case("internlm3"),
    "llama": Case("llama"),
    "llama-fused": Case("llama", {"attention_bias": True, "mlp_bias": True}, ("--fuse-qkv",)),
    "olmo2": Case("olmo2"),
    "olmo3": Case("olmo3", WINDOWS | {"rope_parameters": _OLMO_ROPE}),
    "phi3": Case("phi3"),
    "qwen2": Case("qwen2", {"rope_parameters": YARN, "layer_types": None}),
    "qwen3": Case("qwen3", {"head_dim": 32, "layer_types": None}),
    "seed_oss": Case("seed_oss", {"head_dim": 32}),
    "smollm3": Case("smollm3", _FOUR | {"no_rope_layers": [1, 0, 1, 1]}),
    "smollm3-older": Case("smollm3", _FOUR, keys={".attention.rope_pattern": None}),
}
