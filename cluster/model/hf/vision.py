"""How a multimodal model takes images, for the types that are shown to match Transformers."""

import copy
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf.names import MMPROJ_FOLDER, MMPROJ_NOTE
from cluster.checkpoint.identity import read_object
from cluster.checkpoint.layouts.layout import Layout
from cluster.errors import ModelError, one_line
from cluster.model.hf import weightless
from cluster.model.hf.families import Family, read_family
from cluster.model.layers.linear import PackedLinear
from cluster.plan.description import EncoderDescription

PROVEN_TYPES = (
    "gemma3", "gemma4", "idefics3", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl",
    "qwen3_vl_moe",
)  # fmt: skip
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_GEMMA_4_TOKENS = 280  # For an image, unless its processor is set otherwise.
_NOT_VISION = "language_model", "text_model", "audio_tower", "embed_audio", "lm_head"


class VisionSpec(NamedTuple):
    config: PreTrainedConfig  # The whole model's.
    bidirectional: Literal["none", "windowed", "all"]  # The layers in which an image sees itself.
    deepstack: int  # So many first layers each add further features to their output.
    is_tiled: bool  # An image's tiles can be encoded one at a time.
    quantization: Layout | None

    @classmethod
    def of(cls, folder: Path, family: Family) -> "VisionSpec":
        """A `ModelError` says why the model takes no images."""
        if (note := folder / MMPROJ_NOTE).is_file():
            if why_none := read_object(note).get("why_none"):
                raise ModelError(why_none)
            family = read_family(folder / MMPROJ_FOLDER)
        if not (vision := getattr(family.whole, "vision_config", None)):
            raise ModelError("it has no vision encoder")
        if (kind := family.model_type) not in PROVEN_TYPES:
            raise ModelError(f"images of type {kind!r} have not been shown to match Transformers")
        if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
            raise ModelError(f"it has no {' or '.join(_PROCESSOR_FILES)}")
        bidirectional: Any = "all" if kind == "gemma3" else "none"
        if kind == "gemma4" and family.config.use_bidirectional_attention == "vision":
            bidirectional = "windowed"
        deepstack = len(vision.deepstack_visual_indexes) if kind.startswith("qwen3_vl") else 0
        return cls(family.whole, bidirectional, deepstack, kind == "idefics3", family.quantization)


class VisionModel:
    """The whole model with no weights, and with nothing but its vision encoder and projector."""

    def __init__(self, spec: VisionSpec, stored_dtype: torch.dtype) -> None:
        self.family = Family(spec.config.model_type, spec.config, spec.quantization)
        self.stored_dtype = stored_dtype
        self.ties, self.read_directly = dict[str, str](), set[tuple[nn.Module, str]]()
        try:
            with weightless.on_meta():
                self.model = transformers.AutoModelForImageTextToText.from_config(
                    copy.deepcopy(spec.config), dtype=torch.float32, attn_implementation="sdpa"
                ).eval()
        except Exception as error:
            raise ModelError(f"cannot build its vision encoder: {one_line(error)}") from error
        for parent in self.model, self.model.model:
            for name in _NOT_VISION:
                parent._modules.pop(name, None)
        for parent in list(self.model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, PackedLinear(child))
        self._spec = spec

    def own_name(self, stored: str) -> str | None:
        return None if set(stored.split(".")) & set(_NOT_VISION) else stored

    def describe(self) -> EncoderDescription:
        config, vision = self._spec.config, self._spec.config.vision_config
        span = getattr(config, "mm_tokens_per_image", None) or _GEMMA_4_TOKENS
        return EncoderDescription(
            sum(parameter.numel() for parameter in self.model.parameters()),
            getattr(vision, "depth", None) or vision.num_hidden_layers,
            0 if self._spec.bidirectional == "none" else span,
            (config.dtype or self.stored_dtype).itemsize,
        )
