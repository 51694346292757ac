"""The compressed-tensors library's weights: integers packed into words, or a byte a value."""

import re
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.layouts import fp4, fp8, layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.base import Codec
from cluster.codecs.floats import E2M1, E4M3
from cluster.codecs.integers import INT4, INT8
from cluster.errors import ModelError
from cluster.quantization import Scheme

_CLASSES = "Linear", "Embedding"
_PACKED, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_FORMATS = [_PACKED, _NVFP4, "float-quantized", "int-quantized", "naive-quantized"]
_CODECS = {("int", 4): INT4, ("int", 8): INT8, ("float", 8): E4M3}


class _QuantArgs(NamedTuple):
    codec: Codec
    is_packed: bool
    is_symmetric: bool
    block: fp8.Block | None  # None for one scale per row or per tensor.

    def scheme(self, depth: int, dtype: torch.dtype) -> Scheme:
        if self.codec == E2M1:
            return fp4.NVFP4
        group = self.block[1] if self.block else depth
        return Scheme(self.codec, group, dtype, has_zeros=self.codec == INT4)


class CompressedTensors(Layout):
    """Activations and KV stay in floating point, so their quantization settings are ignored."""

    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        if settings.get("transform_config"):
            raise self.refusal("transforms")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise self.refusal(f"sparse format {sparsity!r}")
        self._dtype = config.dtype or torch.bfloat16
        self._ignored = list(map(_pattern, settings.get("ignore") or ()))
        groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
        targets = {
            target: self._read_quant_args(
                group["weights"], group.get("format") or settings["format"]
            )
            for group in groups
            for target in group["targets"]
        }
        # As in the library, an exact name takes precedence over a regex, and a regex over a class.
        order = sorted(targets, key=lambda name: (name in _CLASSES, name.startswith("re:"), name))
        self._targets = [(_pattern(name), targets[name]) for name in order]

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        names = module, _CLASSES[role == "embedding"]
        quant_args = self._quant_args_of(*names)
        if not quant_args or any(
            pattern.match(name) for pattern in self._ignored for name in names
        ):
            return None
        return quant_args.scheme(depth, self._dtype if quant_args.is_packed else torch.float32)

    def find(self, weights: Weights) -> dict[str, list[str]]:
        found = {}
        for name in weights.names():
            if name.endswith(".weight_global_scale"):
                stem = name.removesuffix("_global_scale")
                found[stem] = layout.beside(
                    weights, stem, ["_packed", "_scale", "_global_scale"], []
                )
            elif (
                name.endswith(".weight_packed")
                and name.replace("_packed", "_global_scale") not in weights
            ):
                stem, needed = name.removesuffix("_packed"), ["_packed", "_scale", "_shape"]
                found[stem] = layout.beside(weights, stem, needed, ["_zero_point", "_g_idx"])
            elif name.endswith(".weight") and f"{name}_scale" in weights:
                found[name] = layout.beside(weights, name, ["", "_scale"], ["_g_idx"])
        return found

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        module, _, ending = tensors[0].rpartition(".")
        quant_args = self._quant_args_of(
            layout.unnested(module), _CLASSES["embed_tokens" in module]
        )
        if not quant_args or quant_args.is_packed != (ending == "weight_packed"):
            raise ModelError(f"no group in the quantization_config describes tensor {tensors[0]}")
        if (quant_args.codec == E2M1) != tensors[-1].endswith("_global_scale"):
            raise ModelError(f"the quantization_config and tensor {tensors[-1]} disagree on NVFP4")
        if quant_args.codec == E2M1:  # Its scales are divided by the matrix's.
            return fp4.paired_codes(weights, tensors, transposed, fp4.NVFP4, torch.reciprocal)
        if quant_args.is_packed:
            return _packed(weights, tensors, transposed, quant_args)
        if tensors[2:]:
            raise self.refusal(f"reordered groups that are not packed ({tensors[2]})")
        return fp8.scaled_bytes(weights, tensors, transposed, quant_args.block)

    def _read_quant_args(self, stated: dict[str, Any], form: str) -> _QuantArgs:
        is_packed = self.setting({"format": form}, "format", _FORMATS) == _PACKED
        number, bits = stated.get("type", "int"), stated.get("num_bits", 8)
        if form == _NVFP4 and (number, bits, stated.get("group_size")) == ("float", 4, 16):
            return _QuantArgs(E2M1, True, True, None)
        codec, is_symmetric = _CODECS.get((number, bits)), stated.get("symmetric", True)
        if codec is None or form == _NVFP4 or codec == (E4M3 if is_packed else INT4):
            raise self.refusal(f"{bits}-bit {number} weights in format {form!r}")
        if bits == 8 and not is_symmetric:
            raise self.refusal("8 bits that are not symmetric")
        strategies = ["group", "channel"] + ([] if is_packed else ["tensor", "block"])
        block = None
        if self.setting(stated, "strategy", strategies) == "block":
            block = fp8.read_block(self, stated["block_structure"])
        elif group := self.group_size(stated.get("group_size") or -1):
            block = 1, group
        self.reorders |= stated.get("actorder") in (True, "group", "dynamic")
        return _QuantArgs(codec, is_packed, is_symmetric, block)

    def _quant_args_of(self, *names: str) -> _QuantArgs | None:
        return next(
            (quant_args for p, quant_args in self._targets if any(map(p.match, names))), None
        )


def _pattern(target: str) -> re.Pattern[str]:
    name = layout.unnested(target)
    return re.compile(name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$")


def _packed(
    weights: Weights, tensors: list[str], transposed: bool, quant_args: _QuantArgs
) -> StoredMatrix:
    """Codes and zeros are signed, and stored with half their range added."""
    codes, scales, shape = tensors[:3]
    zeros, order = (codes.removesuffix("packed") + ending for ending in ("zero_point", "g_idx"))
    if weights.form(shape).shape != (2,):
        raise ModelError(f"tensor {shape} is not the shape of a matrix")
    columns, depth = map(int, weights.read(shape))
    scheme = quant_args.scheme(depth, torch.float32)
    per_word = 32 // (bits := int(scheme.codec.bits))
    layout.check_form(weights, codes, "I32", (columns, -(-depth // per_word)))
    groups = scheme.groups(depth)
    if not quant_args.is_symmetric:
        if zeros not in tensors:
            raise ModelError(f"tensor {codes} is not symmetric, but has no {zeros} beside it")
        layout.check_form(weights, zeros, "I32", (-(-columns // per_word), groups))
    if order in tensors:
        layout.check_form(weights, order, "I32", (depth,))

    def factors(_: int) -> Factors:
        zero_points = (
            torch.full((columns, groups), 8, dtype=torch.uint8) if scheme.has_zeros else None
        )
        if not quant_args.is_symmetric:
            zero_points = layout.fields(weights.read(zeros).T, bits).T[:columns]
        return Factors(weights.read(scales), zero_points)

    def stated_groups() -> torch.Tensor | None:
        inputs = weights.read(order) if order in tensors else None
        return inputs if inputs is not None and (inputs != -1).any() else None

    return StoredMatrix(
        weights,
        tensors,
        (columns, depth),
        scheme._replace(scale_dtype=layout.scale_dtype(weights, scales, (columns, groups))),
        transposed,
        depth_first=False,
        per_word=(1, per_word),
        unpack=partial(layout.signed_fields, bits=bits),
        factors=factors,
        groups=stated_groups,
    )
