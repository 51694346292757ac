"""NVIDIA ModelOpt's FP8 and NVFP4 weights, alone or mixed."""

import re
from fnmatch import translate
from typing import Any

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.layouts import fp4, fp8, layout
from cluster.checkpoint.layouts.layout import Layout, Role
from cluster.checkpoint.layouts.matrix import StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.floats import E4M3
from cluster.quantization import Scheme

_MIXED = "mixed_precision"
_BITS = {"fp8": 8, "fp8_per_channel_per_token": 8, "nvfp4": 4, "w4a16_nvfp4": 4}


class ModelOpt(Layout):
    """Activations and KV are not quantized as it says, so their scales are not read."""

    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        super().__init__(settings, config)
        self._bits = self._bits_of(settings, [*_BITS, _MIXED])
        self._layers = {
            layout.unnested(name): self._bits_of(own, list(_BITS))
            for name, own in (settings.get("quantized_layers") or {}).items()
        }
        if not (self._bits or self._layers):
            raise self.refusal("mixed precision and no quantized_layers")
        excluded = settings.get("exclude_modules") or settings.get("ignore") or ()
        self._excluded = re.compile(
            "|".join(translate(layout.unnested(n)) for n in excluded) or "$"
        )

    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        parents = [module.rsplit(".", count)[0] for count in range(3)]
        bits = next((self._layers[name] for name in parents if name in self._layers), 0)
        if role in ("linear", "expert") and not any(map(self._excluded.match, parents)):
            bits = bits or self._bits
        return {8: Scheme(E4M3, depth, torch.float32), 4: fp4.NVFP4}.get(bits)

    def find(self, weights: Weights) -> dict[str, list[str]]:
        found = {}
        for name in weights.names():
            if name.endswith("pre_quant_scale"):
                raise self.refusal(f"scaled inputs ({name})")
            # A stack of experts has no `.weight` in its name.
            stem = name if name.endswith(".weight") else f"{name}_weight"
            if f"{stem}_scale" in weights:
                found[name] = [name, *layout.beside(weights, stem, ["_scale"], ["_scale_2"])]
        return found

    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> StoredMatrix:
        if tensors[2:]:
            return fp4.paired_codes(weights, tensors, transposed, fp4.NVFP4)
        return fp8.scaled_bytes(weights, tensors, transposed, None)

    def _bits_of(self, settings: dict[str, Any], allowed: list[str]) -> int:
        if not settings.get("quant_algo"):
            raise self.refusal("no quant_algo")
        bits = _BITS.get(self.setting(settings, "quant_algo", allowed), 0)
        if bits == 4:
            self.setting(settings, "group_size", [fp4.NVFP4.group])
        return bits
