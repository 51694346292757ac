"""One record for each type of mmproj file. Each has passed the converter's sweep, with images."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from cluster.checkpoint.gguf.architectures.record import Architecture, Join, Undo
from cluster.checkpoint.gguf.architectures.rules import rotary_halves
from cluster.checkpoint.gguf.encoder import Encoder
from cluster.checkpoint.gguf.metadata import Amount

Entries = Callable[[Encoder], Mapping[str, object]]
# An audio encoder, and a copy of a row of the language model's embedding.
_UNUSED = r"^(mm\.)?a\.|^v\.token_embd\."


class Projector(NamedTuple):
    name: str  # The file's.
    model_types: Mapping[str, str]  # The whole model's, by its language model's.
    tokens: Mapping[str, str]  # By role. Of several, the first that the vocabulary has.
    vision: Entries  # Of the vision config.
    pixels: Entries  # Of the image processor's config.
    renames: Mapping[str, str]  # These three are as in `Architecture`.
    undo: Mapping[str, Undo] = {}
    joins: Mapping[str, Join] = {}
    whole: Entries = lambda _: {}  # Of the whole model's config.
    prompt: Entries = lambda _: {}  # Of the processor's config.

    def record(self, model_type: str) -> Architecture:
        return Architecture(
            self.name, model_type, {},
            renames=self.renames, undo=self.undo, joins=self.joins, unused=_UNUSED,
        )  # fmt: skip


def _transformer(file: Encoder) -> dict[str, object]:
    return {
        "hidden_size": file.width, "intermediate_size": file.inner, "patch_size": file.patch,
        "num_hidden_layers": file.layers, "num_attention_heads": file.heads,
    }  # fmt: skip


def _siglip(file: Encoder) -> dict[str, object]:
    own = {"image_size": file.side, "layer_norm_eps": file.epsilon, "vision_use_head": False}
    return _transformer(file) | own | {"hidden_act": file.activation("gelu_pytorch_tanh")}


def _pooled_tokens(file: Encoder, default: int) -> int:
    return (file.side // file.patch // file.pooling(default)) ** 2


def _qwen_pixels(file: Encoder) -> dict[str, object]:
    token = (file.patch * (merged := file.size("spatial_merge_size", 2))) ** 2
    least = file.size("image_min_pixels", 8 * token)
    most = file.size("image_max_pixels", 4096 * token)
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": file.patch,
        "merge_size": merged,
        "size": {"shortest_edge": least, "longest_edge": most},
    }


_LAYER = {
    r".*\.(?:layers|blocks)\.(\d+)\.(?:(?:self_attn|attention|attn|mlp|feed_forward)\.)?": (
        r"v.blk.\1."
    ),
    r"\.([qkv]|qkv)(_proj)?\.": r".attn_\1.",
    r"\.(o|out)_proj\.": ".attn_out.",
    r"\.(gate|up|down)_proj\.": r".ffn_\1.",
}
_SIGLIP = _LAYER | {
    r".*\.(patch|position)_embedding\.": r"v.\1_embd.",
    r".*\.post_layernorm\.": "v.post_ln.",
    r"\.layer_norm(\d)\.": r".ln\1.",
    r"\.fc1\.": ".ffn_up.",
    r"\.fc2\.": ".ffn_down.",
}

PROJECTORS = [
    Projector(
        "gemma3", {"gemma3_text": "gemma3"},
        # Early files' vocabularies end before the image's token, which only marks places.
        {"image": "<image_soft_token> <pad>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        _siglip,
        lambda file: {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": file.side, "width": file.side},
        },
        _SIGLIP | {
            r".*\.mm_input_projection_": "mm.input_projection.",
            r".*\.mm_soft_emb_norm\.": "mm.soft_emb_norm.",
        },
        undo={".soft_emb_norm.": lambda weight, _: weight - 1},
        whole=lambda file: {"mm_tokens_per_image": _pooled_tokens(file, 4)},
        prompt=lambda file: {"image_seq_length": _pooled_tokens(file, 4)},
    ),
    Projector(
        "gemma4v", {"gemma4_text": "gemma4"},
        # Its processor insists on tokens for audio too, and uses none.
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        | dict.fromkeys(("boa", "eoa"), "<image|>"),
        lambda file: _transformer(file) | {
            "num_key_value_heads": file.size("attention.head_count_kv", file.heads),
            "head_dim": file.width // file.heads,
            "rms_norm_eps": file.epsilon,
            "pooling_kernel_size": file.pooling(3),
            "position_embedding_size": file.tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
            "standardize": "v.std_scale" in file.tensors,
        },
        lambda file: {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": file.patch,
            "pooling_kernel_size": file.pooling(3),
        },
        _LAYER | {
            r"\.linear\.": ".",
            r"\.([qk])_norm\.": r".attn_\1_norm.",
            r"\.input_layernorm\.": ".ln1.",
            r"\.post_attention_layernorm\.": ".attn_post_norm.",
            r"\.pre_feedforward_layernorm\.": ".ln2.",
            r"\.post_feedforward_layernorm\.": ".ffn_post_norm.",
            r".*\.std_": "v.std_",
            r".*\.input_proj\.": "v.patch_embd.",
            r".*\.position_embedding_table": "v.position_embd.weight",
            r".*\.embedding_projection\.": "mm.input_projection.",
        },
        undo={".patch_embd.": lambda weight, _: weight.permute(0, 2, 3, 1)},
        whole=lambda _: {"audio_config": None},
    ),
    Projector(
        "idefics3", {"llama": "idefics3"},
        {"image": "<image>", "fake": "<fake_token_around_image>"},
        _siglip,
        lambda file: {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": file.pixels("preproc_image_size", file.side)},
            "max_image_size": {"longest_edge": file.side},
        },
        _SIGLIP | {r".*\.modality_projection\.proj\.": "mm.model.fc."},
        whole=lambda file: {"scale_factor": file.pooling(2)},
        prompt=lambda file: {"image_seq_len": _pooled_tokens(file, 2)},
    ),
    Projector(
        "pixtral", dict.fromkeys(("llama", "ministral3", "mistral4"), "mistral3"),
        {"image": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
        lambda file: _transformer(file) | {
            "model_type": "pixtral",
            "image_size": file.side,
            "hidden_act": file.activation("gelu"),
            "rope_theta": file.stated.get("rope.freq_base", Amount, 10_000.0),
        },
        lambda file: {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": file.pixels("preproc_image_size", file.side)},
        },
        _LAYER | {
            r"\.attention_norm\.": ".ln1.",
            r"\.ffn_norm\.": ".ln2.",
            r".*\.patch_conv\.": "v.patch_embd.",
            r".*\.ln_pre\.": "v.pre_ln.",
            r".*projector\.norm\.": "mm.input_norm.",
            r".*\.merging_layer\.": "mm.patch_merger.",
            r".*\.linear_(\d)\.": r"mm.\1.",
        },
        undo=dict.fromkeys(
            (".attn_q.", ".attn_k."), rotary_halves("vision_config.num_attention_heads")
        ),
        whole=lambda file: {
            "spatial_merge_size": file.size("spatial_merge_size"),
            "multimodal_projector_bias": "mm.1.bias" in file.tensors,
        },
    ),
    Projector(
        "qwen3vl_merger",
        {f"{kind}_text": kind for kind in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
        {"image": "<|image_pad|>"},
        lambda file: {
            "hidden_size": file.width, "intermediate_size": file.inner, "patch_size": file.patch,
            "depth": file.layers, "num_heads": file.heads, "out_hidden_size": file.output_width,
            "hidden_act": file.activation("gelu_pytorch_tanh"),
            "spatial_merge_size": file.size("spatial_merge_size", 2),
            "num_position_embeddings": (file.side // file.patch) ** 2,
            "deepstack_visual_indexes": file.deepstack,
        },
        _qwen_pixels,
        {
            r".*\.merger\.norm\.": "v.post_ln.",
            r".*\.merger\.linear_fc1\.": "mm.0.",
            r".*\.merger\.linear_fc2\.": "mm.2.",
            r".*\.deepstack_merger_list\.(\d+)\.(?:linear_)?": r"v.merger.\1.",
            r".*\.patch_embed\.proj\.weight": "frames",
            r".*\.patch_embed\.proj\.": "v.patch_embd.",
            r".*\.pos_embed\.": "v.position_embd.",
            r"\.norm(\d)\.": r".ln\1.",
            r"\.proj\.": ".attn_out.",
            r"\.linear_fc1\.": ".ffn_up.",
            r"\.linear_fc2\.": ".ffn_down.",
        } | _LAYER,
        joins={
            "frames": Join(
                ("v.patch_embd.weight", "v.patch_embd.weight.1"), lambda two, _: torch.stack(two, 2)
            )
        },
    ),
]  # fmt: skip
ENCODERS = [one.record(kind) for one in PROJECTORS for kind in one.model_types.values()]
