"""The settings of an mmproj file's vision encoder, with llama.cpp's default for each."""

import re
from typing import Annotated

import msgspec

from cluster.checkpoint.gguf.container import TensorRecord
from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.gguf.metadata import Amount, Size

_Side = Annotated[int, msgspec.Meta(ge=1, le=1 << 13)]  # Images are enlarged to it.
_Pooling = Annotated[int, msgspec.Meta(ge=1, le=16)]
_Colours = Annotated[list[Amount], msgspec.Meta(min_length=3, max_length=3)]


class Encoder:
    """Those that every type of projector has are read at once."""

    def __init__(self, header: Header) -> None:
        self.stated = stated = header.under("clip")
        self.width, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        if self.width % self.heads:
            raise stated.refusal("vision.attention.head_count", f"and a width of {self.width}")
        self.inner, self.layers = self.size("feed_forward_length"), self.size("block_count")
        if self.layers > len(header.tensors):
            raise stated.refusal("vision.block_count", "which is more than it has tensors")
        self.side, self.patch = self.pixels("image_size"), self.pixels("patch_size")
        self.output_width = self.size("projection_dim")
        self.epsilon = stated.need("vision.attention.layer_norm_epsilon", Amount)
        self.mean = stated.need("vision.image_mean", _Colours)
        self.deviation = stated.need("vision.image_std", _Colours)
        if not all(self.deviation):
            raise stated.refusal("vision.image_std")
        flags = stated.get("vision.is_deepstack_layers", list[bool], [])
        self.deepstack = [layer for layer, flag in enumerate(flags[: self.layers]) if flag]
        up = header.tensors.get("v.blk.0.ffn_up.weight")
        self._is_swapped = bool(up and up.shape[0] != self.inner)
        self.tensors = {one.name: one for one in map(self._renamed, header.tensors.values())}

    def size(self, key: str, default: int | None = None) -> int:
        key = f"vision.{key}"
        return self.stated.get(key, Size, default) if default else self.stated.need(key, Size)

    def pixels(self, key: str, default: int | None = None) -> int:
        key = f"vision.{key}"
        return self.stated.get(key, _Side, default) if default else self.stated.need(key, _Side)

    def pooling(self, default: int) -> int:
        """So many patches, across and down, become one token."""
        return self.stated.get("vision.projector.scale_factor", _Pooling, default)

    def activation(self, gelu: str) -> str:
        """llama.cpp has one name for GELU and its approximation."""
        is_gelu, is_silu = (self.stated.get(f"use_{name}", bool) for name in ("gelu", "silu"))
        return gelu if is_gelu else "silu" if is_silu else "quick_gelu"

    def _renamed(self, tensor: TensorRecord) -> TensorRecord:
        """Early converters swapped two matrices. Transformers numbers the mergers from 0."""
        name = tensor.name
        if self._is_swapped:
            name = re.sub("ffn_(up|down)", lambda m: "ffn_up" if m[1] != "up" else "ffn_down", name)
        for index, layer in enumerate(self.deepstack):
            name = name.replace(f"v.deepstack.{layer}.", f"v.merger.{index}.")
        return tensor._replace(name=name)
