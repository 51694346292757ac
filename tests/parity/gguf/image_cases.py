"""The models of the sweep of mmproj files. Those that have passed are listed beside this."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from tests.parity.gguf.cases import Case, latent, renaming
from tests.parity.gguf.cases.multimodal import (
    GEMMA_4_LARGE,
    GEMMA_4_SMALL,
    MINISTRAL,
    OBLONG,
    QWEN,
    transposed_experts,
)

FIRST_TOKEN = 300  # Of those that a case adds.


class ImageCase(NamedTuple):
    model: Case
    tokens: Mapping[str, str]  # The image's own comes first.
    written: str  # By the chat template, for an image.
    processor: Mapping[str, object]  # These are its two configs.
    options: Mapping[str, object] = {}
    weights: Callable[[dict], None] | None = None  # Changes the original's.
    keys: Mapping[str, object] = {}  # These two are as in `Case`, for the mmproj file.
    older: Callable[[dict], None] | None = None
    is_kept: bool = False


def _model(kind, text, vision, **whole):
    settings = {"text_config": text, "vision_config": vision, "image_token_id": FIRST_TOKEN}
    return Case(kind, settings | whole)


def _clipped(tensors):
    for number, name in enumerate(name for name in tensors if re.search("put_m(in|ax)$", name)):
        tensors[name] = torch.tensor((0.5 + number / 100) * (1 if name.endswith("max") else -1))


def _swapped(tensors):
    for up in [name for name in tensors if ".ffn_up." in name]:
        down = up.replace("ffn_up", "ffn_down")
        tensors[up], tensors[down] = tensors[down], tensors[up]


_SIZES = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
_VIT = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _VIT | {"image_size": 24, "layer_norm_eps": 1 / 64}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 25}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [1, 2]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_LINEAR |= {"head_dim": 64, "linear_value_head_dim": 32} | QWEN


def _qwen(kind, text, vision, tensors=None, **more):
    flags = ("--no-mtp",) * ("3_5" in kind)
    model = _model(kind, text, vision)._replace(flags=flags, tensors=tensors)
    size = {"shortest_edge": 8 * 64, "longest_edge": 4096 * 64}  # llama.cpp's, in tokens.
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "size": size}
    return ImageCase(model, {"image_token": "<|image_pad|>"}, "(<|image_pad|>)", processor, **more)


def _gemma_3(image_token, **more):
    text = {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "num_hidden_layers": 6}
    text |= {"query_pre_attn_scalar": 16, "vocab_size": 303, "hidden_size": 32}
    text["intermediate_size"] = 32
    vision = _SIGLIP | {"vision_use_head": False}
    return ImageCase(
        _model("gemma3", text, vision, mm_tokens_per_image=9)._replace(
            tensors=renaming({"vision_tower": "vision_tower.vision_model"})
        ),
        {
            "image_token": image_token,
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"image_seq_length": 9},
        **more,
    )


def _gemma_4(text, vision, **more):
    text = text | {"vocab_size": 303, "vocab_size_per_layer_input": 303}
    vision = (
        _VIT | vision | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 80}
    )
    return ImageCase(
        _model("gemma4", text | {"max_position_embeddings": 1024}, vision, audio_config=None),
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | dict.fromkeys(("boa_token", "eoa_token"), "</s>"),
        "<|image|>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "do_normalize": True},
        **more,
    )


def _pixtral(text, activation, has_bias, **more):
    vision = _VIT | {"model_type": "pixtral", "image_size": 48, "hidden_act": activation}
    vision["num_hidden_layers"] = 3  # The converter numbers the projector's matrices as layers.
    return ImageCase(
        _model("mistral3", text, vision, multimodal_projector_bias=has_bias),
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "[IMG]",
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 48}},
        {"patch_size": 4, "spatial_merge_size": 2},
        **more,
    )


def _idefics(edge, **more):
    sizes = {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": 24}}
    return ImageCase(
        _model("idefics3", {"architectures": ["VLlama3ForCausalLM"]}, _SIGLIP, scale_factor=3),
        {"image_token": "<image>", "fake_token": "<fake_token_around_image>"},
        "<image>",
        {"image_processor_type": "Idefics3ImageProcessor", **sizes},
        {"image_seq_len": 4},
        **more,
    )


_OLD = {"general.type": None, "general.name": None, "clip.has_text_encoder": False}
CASES = {
    "gemma3": _gemma_3("<image_soft_token>", is_kept=True),
    "gemma3-older": _gemma_3("<pad>", keys=_OLD, older=_swapped),
    "gemma4": _gemma_4(
        GEMMA_4_LARGE | {"use_bidirectional_attention": "vision"}, {"standardize": True}
    ),
    "gemma4-small": _gemma_4(
        GEMMA_4_SMALL, {"use_clipped_linears": True}, weights=_clipped, is_kept=True
    ),
    "idefics3": _idefics(48, is_kept=True),
    "idefics3-older": _idefics(24, keys={"clip.vision.preproc_image_size": None}, older=_swapped),
    "ministral3": _pixtral(MINISTRAL | {"model_type": "ministral3"}, "silu", False, is_kept=True),
    "mistral3": _pixtral({"sliding_window": None}, "gelu", True),
    "mistral4": _pixtral(latent.CASES["mistral4"].settings["text_config"], "silu", False),
    "qwen35": _qwen("qwen3_5", _LINEAR, _QWEN),
    "qwen35moe": _qwen("qwen3_5_moe", _LINEAR, _QWEN),
    "qwen3vl": _qwen("qwen3_vl", QWEN, _DEEPSTACK, is_kept=True),
    "qwen3vlmoe": _qwen("qwen3_vl_moe", QWEN | OBLONG, _DEEPSTACK, transposed_experts),
}
