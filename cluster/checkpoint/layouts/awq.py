"""AutoAWQ's GEMM layout: `qweight` is `[depth, columns / 8]`, with eight columns in a word."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.layouts import layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.integers import INT4
from cluster.quantization import Scheme

_FIELD_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
# In these, AutoAWQ divides the activation function's output by scales of its own.
_SCALED_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")


class Awq(Layout):
    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        for key in ("version", "format"):
            self.setting(settings, key, ["gemm"])
        self.setting(settings, "bits", [4])
        self.setting(settings, "zero_point", [True])
        if settings.get("backend") == "llm-awq":
            raise self.refusal("backend 'llm-awq'")
        if config.model_type in _SCALED_ACTIVATIONS:
            raise self.refusal(f"scaled activations, as model type {config.model_type!r} has,")
        self._group = self.group_size(settings.get("group_size", 128))
        self._skipped = list(map(layout.unnested, settings.get("modules_to_not_convert") or ()))

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        if role in ("head", "embedding") or any(name in module for name in self._skipped):
            return None
        return Scheme(INT4, self._group or depth, torch.float16, has_zeros=True)

    def find(self, weights: Weights) -> dict[str, list[str]]:
        found = {}
        for stem, _, ending in (name.rpartition(".") for name in weights.names()):
            if ending == "qweight":
                endings = [".qweight", ".qzeros", ".scales"]
                found[f"{stem}.weight"] = layout.beside(weights, stem, endings, [])
            elif ending == "scales" and f"{stem}.qweight" not in weights:
                raise self.refusal(f"scaled activations ({stem}.scales)")
        return found

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        codes, zeros, scales = tensors
        depth, words = layout.matrix_shape(weights, codes)
        group = self._group or depth
        groups = -(-depth // group)
        layout.check_form(weights, codes, "I32", (depth, words))
        layout.check_form(weights, zeros, "I32", (groups, words))
        dtype = layout.scale_dtype(weights, scales, (groups, 8 * words))
        return StoredMatrix(
            weights,
            tensors,
            (8 * words, depth),
            Scheme(INT4, group, dtype, has_zeros=True),
            transposed,
            depth_first=True,
            per_word=(8, 1),
            unpack=_unpack,
            factors=lambda _: Factors(weights.read(scales).T, _unpack(weights.read(zeros).T)),
        )


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """`[columns / 8, n]` to `[columns, n]`."""
    fields = layout.fields(words, 4).unflatten(1, (-1, 8))
    return fields.transpose(1, 2)[:, _FIELD_OF_COLUMN].flatten(0, 1)
