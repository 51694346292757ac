"""A checkpoint's tensors under the names that they would have unquantized."""

import re

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts.awq import Awq
from cluster.checkpoint.layouts.compressed import CompressedTensors
from cluster.checkpoint.layouts.fp8 import Fp8
from cluster.checkpoint.layouts.gguf import Gguf
from cluster.checkpoint.layouts.gptq import Gptq
from cluster.checkpoint.layouts.layout import Layout
from cluster.checkpoint.layouts.matrix import Matrix
from cluster.checkpoint.layouts.modelopt import ModelOpt
from cluster.checkpoint.layouts.mxfp4 import Mxfp4
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError, one_line

_LAYOUTS: dict[str, type[Layout]] = {
    "awq": Awq, "compressed-tensors": CompressedTensors, "fp8": Fp8, "gguf": Gguf,
    "gptq": Gptq, "modelopt": ModelOpt, "mxfp4": Mxfp4,
}  # fmt: skip


def read_layout(settings: object, config: PreTrainedConfig) -> Layout:
    """`settings` is the `quantization_config` of the model that has `config`."""
    settings = settings if isinstance(settings, dict) else {}
    if str(method := settings.get("quant_method", "unnamed")) not in _LAYOUTS:
        raise ModelError(
            f"quantized weights ({method}) are not supported: only {', '.join(_LAYOUTS)} are"
        )
    try:
        return _LAYOUTS[method](settings, config)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ModelError(
            f"the quantization_config ({method}) is malformed: {one_line(error)}"
        ) from error


class ModelWeights:
    def __init__(self, weights: Weights, layout: Layout | None) -> None:
        self.plain, self._layout = weights, layout
        self._quantized = layout.find(weights) if layout else {}

    def names(self) -> list[str]:
        parts = {name for tensors in self._quantized.values() for name in tensors}
        return [name for name in self.plain.names() if name not in parts] + list(self._quantized)

    def matrix(self, name: str, transposed: bool = False) -> Matrix | None:
        """None unless the tensor is quantized."""
        if not self._layout or name not in self._quantized:
            return None
        return self._layout.open(self.plain, self._quantized[name], transposed)

    def shape(self, name: str) -> tuple[int, ...]:
        """Of the tensor or, if it is quantized, of its codes."""
        return self.plain.form(self._quantized.get(name, [name])[0]).shape

    def stored(self, name: str) -> dict[str, Slice | None]:
        """The stored tensors needed to read all of `name`."""
        return dict.fromkeys(self._quantized.get(name, [name]))

    def read(self, name: str) -> torch.Tensor:
        """A quantized tensor is dequantized to float32."""
        matrix = self.matrix(name)
        return matrix.widened() if matrix else self.plain.read(name)
