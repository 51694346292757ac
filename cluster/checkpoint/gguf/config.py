"""A GGUF file's settings as a Transformers config.

Transformers' mapping comes first. It leaves out some settings that the file states, such as RoPE
scaling, and would then give another model than the file's. Those are added here.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from cluster.checkpoint.gguf.header import Header
from cluster.errors import ModelError

# Each is tested against Transformers.
ARCHITECTURES = (
    "gemma2", "gemma3", "gpt-oss", "gpt2", "lfm2", "llama", "minimax-m2", "phi3", "qwen2",
    "qwen2moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe",
)  # fmt: skip
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"

_HEAD = {"attention.key_length": "head_dim"}
_EXPERTS = {"expert_feed_forward_length": "moe_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_ALSO = {
    "gemma2": {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")},
    "gpt-oss": _HEAD | _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "llama": {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    "minimax-m2": {"expert_feed_forward_length": "intermediate_size"},
    "phi3": _WINDOW,
    "qwen2moe": _EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    "qwen3": _HEAD,
    "qwen3moe": _EXPERTS,
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # No key says that these scale queries otherwise.
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def read_config(header: Header, first_part: Path) -> Any:
    if (architecture := header.architecture) not in ARCHITECTURES:
        raise ModelError(
            f"{header.name} has the architecture {architecture!r:.100}, and GGUF files are read "
            f"only for {', '.join(ARCHITECTURES)}: use the model's safetensors"
        )
    settings = _by_transformers(header, first_part)
    for key, name in _ALSO.get(architecture, {}).items():
        settings |= {name: value} if (value := header.setting(key)) else {}
    # Transformers looks only at the first part's tensors.
    settings["tie_word_embeddings"] = "output.weight" not in header.tensors
    settings["vocab_size"] = header.tensors["token_embd.weight"].shape[0]
    width, heads = header.setting("embedding_length"), header.setting("attention.head_count")
    if architecture == "llama" and settings.get("num_local_experts"):
        settings["model_type"] = "mixtral"
    if architecture == "llama" and "blk.0.attn_q.bias" in header.tensors:
        settings["attention_bias"] = True
    if architecture == "phi3":
        settings["partial_rotary_factor"] = header.setting("rope.dimension_count") * heads / width
    if architecture in _GEMMA_27B_LAYERS:
        is_27b = header.setting("block_count") == _GEMMA_27B_LAYERS[architecture]
        settings["query_pre_attn_scalar"] = width // heads if is_27b else settings["head_dim"]
    scaling = _rope_scaling(header, settings)
    if "rope_parameters" in settings:
        settings["rope_parameters"] |= scaling
    elif scaling:
        settings["rope_scaling"] = scaling
    if scaling.get("rope_type") == "longrope":
        settings["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    own = {key: value for key, value in settings.items() if not key.startswith("_")}
    return transformers.AutoConfig.for_model(**own)


def _by_transformers(header: Header, path: Path) -> dict[str, Any]:
    if header.architecture != "gpt-oss":
        return transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)[0]
    # Its reader fails on the RoPE scaling that every such file has, so only its table is used.
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

    names = GGUF_CONFIG_MAPPING["gpt_oss"]
    found = {name: header.setting(key) for key, name in names.items() if name}
    return {name: value for name, value in found.items() if value} | {"model_type": "gpt_oss"}


def _rope_scaling(header: Header, settings: dict[str, Any]) -> dict[str, Any]:
    def stated(key: str) -> Any:
        return header.setting(f"rope.scaling.{key}")

    original = {"original_max_position_embeddings": stated("original_context_length")}
    if ROPE_TENSORS[0] in header.tensors:
        return _llama3_scaling(header, settings["rope_theta"])
    if ROPE_TENSORS[1] in header.tensors:
        long, short = (header.floats(name).tolist() for name in ROPE_TENSORS[1:])
        return {"rope_type": "longrope", "long_factor": long, "short_factor": short} | original
    if (kind := stated("type") or "linear") == "none" or not stated("factor"):
        return {}
    if kind not in ("linear", "yarn"):
        raise ModelError(f"{header.name} has {kind!r:.100} RoPE scaling, which is not read")
    scaling = {"rope_type": kind, "factor": stated("factor")}
    if kind == "yarn":
        scaling |= original | {name: stated(key) for key, name in _YARN.items() if stated(key)}
        scaling |= {"truncate": False} if header.architecture == "gpt-oss" else {}
    return scaling


def _llama3_scaling(header: Header, theta: float) -> dict[str, Any]:
    """The file has only the divisor of each frequency. All of Llama 3 differs only in the last."""
    divisors = header.floats(ROPE_TENSORS[0])
    low, high, original = _LLAMA3.values()
    turns = original / (2 * math.pi * theta ** (np.arange(len(divisors)) / len(divisors)))
    kept, factor = np.clip((turns - low) / (high - low), 0, 1), float(divisors[-1])
    if not np.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-3):
        raise ModelError(f"{header.name} scales RoPE otherwise than Llama 3, which is not read")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3}
