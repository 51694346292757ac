"""Which configs can be served. The rest are refused, rather than served wrongly."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from cluster.errors import ModelError, one_line

# The tests compare each of these with Transformers at every cut.
MODEL_TYPES = (
    "cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama",
    "mistral", "olmo", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm",
    "starcoder2",
)  # fmt: skip


def read_config(folder: Path) -> Any:
    path = folder / "config.json"
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from error
    if (model_type := stored.get("model_type")) not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise ModelError(f"model type {model_type!r} is not supported. These are: {known}")
    if quantization := stored.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise ModelError(f"quantized weights ({method}) are not supported")
    if stored.get("add_cross_attention"):
        raise ModelError("models with cross-attention are not supported")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Transformers cannot read {path}: {one_line(error)}") from error


def max_positions(config: Any) -> int:
    """The longest sequence whose positions mean the same in any batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [config.max_position_embeddings]
    for parameters in (rope, *rope.values()):
        # Past this length, LongRoPE turns every token of a batch by other frequencies.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min(limits)
