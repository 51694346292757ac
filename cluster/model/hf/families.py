"""Read a model's config, and reject models that the config alone shows to be unsupported."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from cluster.checkpoint import causal_lm
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.checkpoint.identity import read_object
from cluster.checkpoint.layouts.layout import Layout
from cluster.checkpoint.quantized import read_layout
from cluster.errors import ModelError, one_line

PROVEN_FILE = Path(__file__).with_name("proven_types.txt")  # Written by the parity sweep.
_MODELOPT_FILE = "hf_quant_config.json"
# Published types that Transformers serves under another name.
_ALIASES = {"kimi_k2": "deepseek_v3"}
_SIZES = {"hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings"}
_OVERFLOWS_FLOAT16 = "gemma", "vaultgemma", "glm4"  # Prefixes of types with such activations.
_UNSTATED_POSITIONS = 1 << 17  # A recurrent model may name no limit.


class Family(NamedTuple):
    """`config` is the language model's. `model_type` is the whole checkpoint's."""

    model_type: str
    config: PreTrainedConfig
    quantization: Layout | None
    whole: PreTrainedConfig | None = None  # The whole checkpoint's config.

    @property
    def is_multimodal(self) -> bool:
        return self.model_type != self.config.model_type

    @property
    def has_plain_head(self) -> bool:
        """A multimodal model has its own LM head, which seldom soft-caps or scales logits."""
        return self.is_multimodal and self.model_type not in ("gemma3n", "gemma4", "gemma4_unified")

    @property
    def overflows_float16(self) -> bool:
        return self.config.model_type.startswith(_OVERFLOWS_FLOAT16)


@cache
def proven_types() -> frozenset[str]:
    return frozenset(PROVEN_FILE.read_text().split())


def read_family(folder: Path) -> Family:
    stored = read_object(path := folder / "config.json")
    model_type = _ALIASES.get(str(stored.get("model_type")), stored.get("model_type"))
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        remote = ", and remote code (auto_map) is never run" if "auto_map" in stored else ""
        raise ModelError(
            f"model type {model_type!r} is not supported: "
            f"Transformers {transformers.__version__} does not know it{remote}"
        )
    try:
        whole = _read_config(folder, stored, model_type)
    except Exception as error:
        raise ModelError(f"Transformers cannot read {path}: {one_line(error)}") from error
    config = getattr(whole, "text_config", None) or whole
    found = causal_lm.model_class(config)
    # A GGUF file has a multimodal model's text and head, without the rest.
    is_part = type(whole) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (folder / GGUF_INDEX).is_file()
    if not (causal_lm.has_head(found) or (found and is_part)):
        raise refusal(model_type, "Transformers has no causal language model for it")
    if getattr(config, "add_cross_attention", False) or whole.is_encoder_decoder:
        raise refusal(model_type, "it needs an encoder and cross-attention")
    if config is not whole:
        config.dtype = config.dtype or whole.dtype
        if getattr(whole, "tie_word_embeddings", False):  # The head belongs to the outer model.
            config.tie_word_embeddings = True
    settings = stored.get("quantization_config") or getattr(config, "quantization_config", None)
    if (path := folder / _MODELOPT_FILE).is_file():
        # This file may be the only sign of it. ModelOpt also writes other methods' layouts.
        own = {"quant_method": "modelopt", **dict(read_object(path).get("quantization") or ())}
        if not settings or (
            isinstance(settings, dict) and settings.get("quant_method", "modelopt") == "modelopt"
        ):
            settings = (settings or {}) | own
    layout = read_layout(settings, config) if settings else None
    return Family(whole.model_type, config, layout, whole)


def _read_config(folder: Path, stored: dict[str, Any], model_type: str) -> PreTrainedConfig:
    own = {key: value for key, value in stored.items() if key != "model_type"}
    if model_type != stored["model_type"]:
        return AutoConfig.for_model(model_type, **own)
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if "text_config" not in stored and (text := getattr(whole, "text_config", None)):
        # The language model's settings are at the top, where some types do not look.
        sizes = stored.keys() & _SIZES
        if any(getattr(text, name, stored[name]) != stored[name] for name in sizes):
            return AutoConfig.for_model(model_type, **own, text_config=dict(own))
    return whole


def refusal(model_type: str, reason: str) -> ModelError:
    return ModelError(f"model type {model_type!r} is not supported: {reason}")


def check_proven(family: Family) -> None:
    """The trace catches known problems. Only a comparison with Transformers catches the rest."""
    for model_type in (family.model_type, family.config.model_type):
        if model_type not in proven_types():
            raise refusal(model_type, "it has not been shown to match Transformers")


def max_positions(config: PreTrainedConfig) -> int:
    """The longest sequence whose position encoding does not depend on the rest of the batch."""
    stated = getattr(config, "max_position_embeddings", None) or _UNSTATED_POSITIONS
    limits = []
    for rope in _ropes(config):
        original = rope.get("original_max_position_embeddings") or stated
        if rope["rope_type"] == "yarn":  # Users add this to a config, and leave the old limit.
            stated = max(stated, int(original * (rope.get("factor") or 1)))
        elif rope["rope_type"] == "longrope":  # Past this, it switches frequencies for the batch.
            limits.append(original)
    if dual := getattr(config, "dual_chunk_attention_config", None):
        # Transformers lacks dual chunk attention, which changes nothing within the first chunk.
        limits.append(dual["chunk_size"] - dual.get("local_size", 0))
    return min([stated, *limits])


def check_rope(config: PreTrainedConfig, model: PreTrainedModel) -> None:
    """Some types' code reads no RoPE scaling, whatever their config says."""
    kinds = [getattr(module, "rope_type", None) for module in model.modules()]
    used = {
        kind for each in kinds for kind in (each.values() if isinstance(each, dict) else [each])
    }
    if used == {None} and (asked := {rope["rope_type"] for rope in _ropes(config)} - {"default"}):
        raise ModelError(f"its config asks for {min(asked)} RoPE scaling, which its code ignores")


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The RoPE parameters of the whole model, or of each kind of layer."""
    whole = getattr(config, "rope_parameters", None) or {}
    found = [rope for rope in (whole, *whole.values()) if isinstance(rope, dict)]
    return [{"rope_type": rope.get("type", "default")} | rope for rope in found]
