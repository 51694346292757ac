"""AutoGPTQ's and GPTQModel's layout: `qweight` is `[depth / 8, columns]` at 4 bits."""

import re
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.layouts import layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.integers import INT4, INT8
from cluster.errors import ModelError
from cluster.quantization import Scheme


class _QuantArgs(NamedTuple):
    bits: int
    group: int | None

    def scheme(self, depth: int, dtype: torch.dtype) -> Scheme:
        codec = INT4 if self.bits == 4 else INT8
        return Scheme(codec, self.group or depth, dtype, has_zeros=self.bits == 4)


class Gptq(Layout):
    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        keys = "checkpoint_format", "format"
        formats = [self.setting(settings, key, ["gptq", "gptq_v2"]) for key in keys]
        self._is_v1_format = "gptq_v2" not in formats
        self.setting(settings, "pack_dtype", ["int32"])
        for key in ("is_marlin_format", "adapter", "rotation"):
            if settings.get(key):
                raise self.refusal(key)
        self.reorders = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self._has_head = bool(settings.get("lm_head"))
        listed = settings.get("modules_in_block_to_quantize") or ()
        self._only = tuple(name for names in listed for name in names)
        self._quant_args = self._read_quant_args(settings)
        # GPTQModel's exceptions: the first pattern that matches decides, and "-:" skips a module.
        self._exceptions = [
            (
                re.compile(pattern.removeprefix("+:").removeprefix("-:")),
                None if pattern.startswith("-:") else self._read_quant_args(settings | changes),
            )
            for pattern, changes in (settings.get("dynamic") or {}).items()
        ]

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        if role == "embedding" or (role == "head" and not self._has_head):
            return None
        if role == "linear" and self._only and not module.endswith(self._only):
            return None
        quant_args = self._quant_args_of(module)
        return quant_args.scheme(depth, torch.float16) if quant_args else None

    def find(self, weights: Weights) -> dict[str, list[str]]:
        stems = (n.removesuffix(".qweight") for n in weights.names() if n.endswith(".qweight"))
        needed = [".qweight", ".qzeros", ".scales"]
        return {f"{s}.weight": layout.beside(weights, s, needed, [".g_idx"]) for s in stems}

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        codes, zeros, scales, *order = tensors
        quant_args = self._quant_args_of(codes.removesuffix(".qweight")) or self._quant_args
        per_word, (words, columns) = 32 // quant_args.bits, layout.matrix_shape(weights, codes)
        depth = words * per_word
        groups = -(-depth // (quant_args.group or depth))
        layout.check_form(weights, codes, "I32", (words, columns))
        layout.check_form(weights, zeros, "I32", (groups, -(-columns // per_word)))
        for name in order:
            layout.check_form(weights, name, "I32", (depth,))
        if self.reorders and not order:
            raise ModelError(f"the config says desc_act, but tensor {codes} has no g_idx beside it")

        def factors(_: int) -> Factors:
            stored = weights.read(zeros)
            # The v1 format stores zero - 1, and a 0 borrows from its neighbour.
            if self._is_v1_format:
                stored = stored + 0xFFFFFFFF // (2**quant_args.bits - 1)
            zero_points = layout.fields(stored, quant_args.bits)[:, :columns].T
            if quant_args.bits == 8 and (zero_points != 128).any():
                raise ModelError(f"the config says sym, but tensor {zeros} is not symmetric")
            kept = zero_points if quant_args.bits == 4 else None
            return Factors(weights.read(scales).T, kept)

        return StoredMatrix(
            weights,
            tensors,
            (columns, depth),
            quant_args.scheme(depth, layout.scale_dtype(weights, scales, (groups, columns))),
            transposed,
            depth_first=True,
            per_word=(1, per_word),
            unpack=partial(layout.signed_fields, bits=quant_args.bits),
            factors=factors,
            groups=lambda: next(map(weights.read, order), None),
        )

    def _read_quant_args(self, settings: dict[str, Any]) -> _QuantArgs:
        bits = self.setting(settings, "bits", [4, 8])
        if bits == 8 and not settings.get("sym", True):
            raise self.refusal("8 bits that are not symmetric")
        return _QuantArgs(bits, self.group_size(settings.get("group_size", 128)))

    def _quant_args_of(self, module: str) -> _QuantArgs | None:
        matching = (quant_args for pattern, quant_args in self._exceptions if pattern.match(module))
        return next(matching, self._quant_args)
