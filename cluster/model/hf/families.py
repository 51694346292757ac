"""Read a model's config, and reject models that the config alone shows to be unsupported."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from cluster.checkpoint.layouts.layout import Layout
from cluster.checkpoint.quantized import read_layout
from cluster.errors import ModelError, one_line

PROVEN_FILE = Path(__file__).with_name("proven_types.txt")  # Written by the parity sweep.
_UNSTATED_POSITIONS = 1 << 17  # A recurrent model may name no limit.


class Family(NamedTuple):
    """`config` is the language model's. `model_type` is the whole checkpoint's."""

    model_type: str
    config: Any
    quantization: Layout | None

    @property
    def is_multimodal(self) -> bool:
        return self.model_type != self.config.model_type

    @property
    def has_plain_head(self) -> bool:
        """A multimodal model has its own LM head, which seldom soft-caps or scales logits."""
        return self.is_multimodal and self.model_type not in ("gemma4", "gemma4_unified")


@cache
def proven_types() -> frozenset[str]:
    return frozenset(PROVEN_FILE.read_text().split())


def read_family(folder: Path) -> Family:
    path = folder / "config.json"
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from error
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remote = ", and remote code (auto_map) is never run" if "auto_map" in stored else ""
        raise ModelError(
            f"model type {model_type!r} is not supported: "
            f"Transformers {transformers.__version__} does not know it{remote}"
        )
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"Transformers cannot read {path}: {one_line(error)}") from error
    config = getattr(whole, "text_config", None) or whole
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(model_type, "Transformers has no causal language model for it")
    if getattr(config, "add_cross_attention", False) or whole.is_encoder_decoder:
        raise refusal(model_type, "it needs an encoder and cross-attention")
    if config is not whole:
        config.dtype = config.dtype or whole.dtype
        if getattr(whole, "tie_word_embeddings", False):  # The head belongs to the outer model.
            config.tie_word_embeddings = True
    settings = stored.get("quantization_config") or getattr(config, "quantization_config", None)
    return Family(whole.model_type, config, read_layout(settings, config) if settings else None)


def refusal(model_type: str, reason: str) -> ModelError:
    return ModelError(f"model type {model_type!r} is not supported: {reason}")


def check_proven(family: Family) -> None:
    """The trace catches known problems. Only a comparison with Transformers catches the rest."""
    for model_type in (family.model_type, family.config.model_type):
        if model_type not in proven_types():
            raise refusal(model_type, "it has not been shown to match Transformers")


def max_positions(config: Any) -> int:
    """The longest sequence whose position encoding does not depend on the rest of the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, "max_position_embeddings", None) or _UNSTATED_POSITIONS]
    for parameters in (rope, *rope.values()):
        # Past this length, LongRoPE switches frequencies for every token in the batch.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min(limits)
