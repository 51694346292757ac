"""FP8 weights under their own names, with a scale for each tensor, row or block beside them."""

import math
import re
from fnmatch import translate
from typing import Any

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts import fp4, layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.floats import E4M3, E5M2
from cluster.codecs.integers import INT8
from cluster.errors import ModelError
from cluster.quantization import Scheme

Block = tuple[int, ...]  # The rows and columns that share a scale.

_SCALES = ("_scale_inv", "_scale")  # Whatever the name, the weight is multiplied by it.
_CODECS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, "I8": INT8}


class Fp8(Layout):
    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        self._block = read_block(self, settings.get("weight_block_size"))
        skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ()
        patterns = (translate(f"*.{layout.unnested(name)}.*") for name in skipped)
        self._skipped = re.compile("|".join(patterns) or "$")
        self._has_fp4_experts = getattr(config, "expert_dtype", None) == "fp4"

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        if role in ("head", "embedding") or self._skipped.match(f".{module}."):
            return None
        if role == "expert" and self._has_fp4_experts:
            return fp4.MXFP4
        return Scheme(E4M3, self._block[1] if self._block else depth, torch.float32)

    def find(self, weights: Weights) -> dict[str, list[str]]:
        names = weights.names()
        pairs = [[name, name + ending] for name in names for ending in _SCALES]
        pairs += ([n, n.removesuffix("weight") + "scale"] for n in names if n.endswith(".weight"))
        return {pair[0]: pair for pair in pairs if pair[1] in weights}

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        if self._has_fp4_experts and weights.form(tensors[0]).dtype == "I8":
            return fp4.paired_codes(weights, tensors, transposed, fp4.MXFP4)
        return scaled_bytes(weights, tensors, transposed, self._block)


def read_block(reader: Layout, sizes: list[int] | None) -> Block | None:
    if sizes and not (len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)):
        raise reader.refusal(f"blocks of {sizes!r}")
    return tuple(sizes) if sizes else None


def scaled_bytes(
    weights: Weights, tensors: list[str], transposed: bool, block: Block | None
) -> StoredMatrix:
    """Open a weight that is stored as one byte per value, in the model's own shape."""
    name, scales_name = tensors
    dtype, shape = form = weights.form(name)
    if dtype not in _CODECS or len(shape) not in (2, 3):
        raise ModelError(f"tensor {name} has scales beside it, but is stored as {form}")
    grid = weights.form(scales_name).shape
    if len(grid) < len(shape) and math.prod(grid) in (1, shape[0]):
        grid = (math.prod(grid), *[1] * (len(shape) - 1))
    steps = _steps(name, shape, grid, block)
    across, along = (-1, -2) if transposed else (-2, -1)
    columns, depth, sharing, group = shape[across], shape[along], steps[across], steps[along]

    def factors(expert: int) -> Factors:
        is_own = len(shape) == 3 and grid[0] > 1  # Otherwise all experts share one set.
        scales = weights.read(scales_name, Slice(0, expert, expert + 1) if is_own else None)
        scales = scales.reshape(grid[-2:])
        scales = layout.power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        return Factors((scales.T if transposed else scales)[torch.arange(columns) // sharing])

    return StoredMatrix(
        weights,
        tensors,
        (*shape[:-2], columns, depth),
        Scheme(_CODECS[dtype], group, torch.float32),
        transposed,
        depth_first=transposed,
        per_word=(1, 1),
        unpack=lambda words: words.view(torch.uint8),
        factors=factors,
    )


def _steps(name: str, shape: Block, grid: Block, block: Block | None) -> list[int]:
    """How many indices of each axis share a scale. The last block may be a short one."""
    if len(grid) == len(shape):
        stated = [1] * (len(shape) - 2) + list(block or (1, 1))
        if [-(-size // step) for size, step in zip(shape, stated, strict=True)] == list(grid):
            return stated
        if all(count in (1, size) for size, count in zip(shape, grid, strict=True)):
            return [size // count for size, count in zip(shape, grid, strict=True)]
    raise ModelError(f"scales of shape {list(grid)} do not fit tensor {name} {list(shape)}")
