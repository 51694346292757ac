"""AutoGPTQ's and GPTQModel's layout: `qweight` is `[depth / 8, columns]` at 4 bits."""

import re
from functools import partial
from typing import Any, NamedTuple

import torch

from cluster.checkpoint.layouts import layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.quantization import Scheme


class _Terms(NamedTuple):
    bits: int
    group: int | None

    def scheme(self, depth: int, dtype: torch.dtype) -> Scheme:
        kind: Any = f"int{self.bits}"
        return Scheme(kind, self.group or depth, dtype, has_zeros=self.bits == 4)


class Gptq(Layout):
    def __init__(self, settings: dict[str, Any], config: Any) -> None:
        super().__init__(settings, config)
        keys = "checkpoint_format", "format"
        formats = [self.setting(settings, key, ["gptq", "gptq_v2"]) for key in keys]
        self._is_first_format = "gptq_v2" not in formats
        self.setting(settings, "pack_dtype", ["int32"])
        for key in ("is_marlin_format", "adapter", "rotation"):
            if settings.get(key):
                raise self.refusal(key)
        self.reorders = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self._has_head = bool(settings.get("lm_head"))
        listed = settings.get("modules_in_block_to_quantize") or ()
        self._only = tuple(name for names in listed for name in names)
        self._terms = self._read_terms(settings)
        # GPTQModel's exceptions: the first pattern that matches decides, and "-:" skips a module.
        self._exceptions = [
            (
                re.compile(pattern.removeprefix("+:").removeprefix("-:")),
                None if pattern.startswith("-:") else self._read_terms(settings | changes),
            )
            for pattern, changes in (settings.get("dynamic") or {}).items()
        ]

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        if role == "embedding" or (role == "head" and not self._has_head):
            return None
        if role == "linear" and self._only and not module.endswith(self._only):
            return None
        terms = self._terms_of(module)
        return terms.scheme(depth, torch.float16) if terms else None

    def find(self, weights: Weights) -> dict[str, list[str]]:
        stems = (n.removesuffix(".qweight") for n in weights.names() if n.endswith(".qweight"))
        needed = [".qweight", ".qzeros", ".scales"]
        return {f"{s}.weight": layout.beside(weights, s, needed, [".g_idx"]) for s in stems}

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        codes, zeros, scales, *order = tensors
        terms = self._terms_of(codes.removesuffix(".qweight")) or self._terms
        per_word, (words, columns) = 32 // terms.bits, layout.matrix_shape(weights, codes)
        depth = words * per_word
        groups = -(-depth // (terms.group or depth))
        layout.check_form(weights, codes, "I32", (words, columns))
        layout.check_form(weights, zeros, "I32", (groups, -(-columns // per_word)))
        for name in order:
            layout.check_form(weights, name, "I32", (depth,))
        if self.reorders and not order:
            raise ModelError(f"the config says desc_act, but tensor {codes} has no g_idx beside it")

        def factors(_: int) -> Factors:
            stored = weights.read(zeros)
            if self._is_first_format:  # It has zero - 1, and a 0 has borrowed from its neighbour.
                stored = stored + 0xFFFFFFFF // (2**terms.bits - 1)
            points = layout.fields(stored, terms.bits)[:, :columns].T
            if terms.bits == 8 and (points != 128).any():
                raise ModelError(f"the config says sym, but tensor {zeros} is not symmetric")
            kept = points if terms.bits == 4 else None
            return Factors(weights.read(scales).T, kept, *map(weights.read, order))

        return StoredMatrix(
            weights,
            tensors,
            (columns, depth),
            terms.scheme(depth, layout.scale_dtype(weights, scales, (groups, columns))),
            transposed,
            depth_first=True,
            per_word=(1, per_word),
            unpack=partial(layout.signed_fields, bits=terms.bits),
            factors=factors,
        )

    def _read_terms(self, settings: dict[str, Any]) -> _Terms:
        bits = self.setting(settings, "bits", [4, 8])
        if bits == 8 and not settings.get("sym", True):
            raise self.refusal("8 bits that are not symmetric")
        return _Terms(bits, self.group_size(settings.get("group_size", 128)))

    def _terms_of(self, module: str) -> _Terms | None:
        matching = (terms for pattern, terms in self._exceptions if pattern.match(module))
        return next(matching, self._terms)
