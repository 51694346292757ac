"""A checkpoint's tensors as floats, whether they are stored that way or as FP8 or MXFP4."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.weights import TensorInfo, Weights
from cluster.errors import ModelError

_FP8_SCALES = ("_scale_inv", "_scale")  # Whatever the name, the weight is multiplied by it.
_BLOCKS, _EXPONENTS = "_blocks", "_scales"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantization(NamedTuple):
    method: str
    block: tuple[int, ...] | None = None  # The rows and columns that share an FP8 scale.


def read_quantization(settings: Any) -> Quantization:
    """From a config's `quantization_config`."""
    method = settings.get("quant_method", "unnamed") if isinstance(settings, dict) else "unnamed"
    if method not in ("fp8", "mxfp4"):
        raise ModelError(f"quantized weights ({method}) are not supported: only fp8 and mxfp4 are")
    block = settings.get("weight_block_size")
    return Quantization(method, tuple(block) if block else None)


class FloatWeights:
    """Reads as `Weights` does. A quantized tensor comes as float32, to be held as `dtype`."""

    def __init__(
        self, weights: Weights, quantization: Quantization | None, dtype: torch.dtype
    ) -> None:
        self._weights, self._dtype = weights, dtype
        method, self._block = quantization or Quantization("none")
        self._fp8: dict[str, str] = {}  # Each weight's scales.
        self._mxfp4: set[str] = set()
        for name in weights.names():
            if method == "fp8":
                self._fp8.update((name, name + end) for end in _FP8_SCALES if name + end in weights)
            elif method == "mxfp4" and name.endswith(_BLOCKS):
                stem = name.removesuffix(_BLOCKS)
                if stem + _EXPONENTS not in weights:
                    raise ModelError(f"tensor {name} has no {stem}{_EXPONENTS} beside it")
                self._mxfp4.add(stem)

    def names(self) -> list[str]:
        parts = {stem + end for stem in self._mxfp4 for end in (_BLOCKS, _EXPONENTS)}
        parts.update(self._fp8.values())
        return [name for name in self._weights.names() if name not in parts] + sorted(self._mxfp4)

    def stored(self, name: str, part: Slice | None = None) -> dict[str, Slice | None]:
        """What must be at hand to read `part`."""
        if name in self._mxfp4:
            return {name + _BLOCKS: None, name + _EXPONENTS: None}
        return {name: part} | ({self._fp8[name]: None} if name in self._fp8 else {})

    def info(self, name: str) -> TensorInfo:
        if name in self._mxfp4:
            blocks, exponents = (self._weights.form(name + end) for end in (_BLOCKS, _EXPONENTS))
            if len(exponents.shape) != 3 or blocks != ("U8", (*exponents.shape, 16)):
                raise ModelError(f"tensor {name} is not MXFP4: it has {blocks} and {exponents}")
            experts, rows, groups = exponents.shape
            return TensorInfo((experts, 32 * groups, rows), self._dtype)
        if name not in self._fp8:
            return self._weights.info(name)
        form = self._weights.form(name)
        if form.dtype not in ("F8_E4M3", "F8_E5M2") or len(form.shape) < 2:
            raise ModelError(f"tensor {name} has FP8 scales, but is stored as {form}")
        return TensorInfo(form.shape, self._dtype)

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        if name in self._mxfp4 or name in self._fp8:
            return torch.cat([piece for _, piece in self.pieces(name, part)])
        return self._weights.read(name, part)

    def pieces(self, name: str, part: Slice | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        if name in self._mxfp4:
            yield 0, self._widen_mxfp4(name, part)
        elif name in self._fp8:
            yield from self._widen_fp8(name, part)
        else:
            yield from self._weights.pieces(name, part)

    def _widen_mxfp4(self, name: str, experts: Slice | None) -> torch.Tensor:
        """Two values a byte, the low half first, and a power of two for every 32."""
        blocks, exponents = (self._weights.read(name + e, experts) for e in (_BLOCKS, _EXPONENTS))
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
        widened = pairs[blocks.int()].flatten(-2).mul_(_power_of_two(exponents)[..., None])
        return widened.flatten(-2).transpose(1, 2)

    def _widen_fp8(self, name: str, part: Slice | None) -> Iterator[tuple[int, torch.Tensor]]:
        shape, scales = self.info(name).shape, self._weights.read(self._fp8[name])
        scales = _power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        if scales.dim() < len(shape) and scales.numel() in (1, shape[0]):
            scales = scales.reshape(-1, *[1] * (len(shape) - 1))
        steps = self._steps(name, shape, scales.shape)
        # For each axis, the scale that each index of the part uses.
        indices = [torch.arange(size) // step for size, step in zip(shape, steps, strict=True)]
        if part:
            indices[part.axis] = indices[part.axis][part.start : part.end]
        for first, piece in self._weights.pieces(name, part):
            factors = scales[indices[0][first : first + len(piece)]]
            for axis in range(1, len(shape)):
                factors = factors.index_select(axis, indices[axis])
            yield first, piece.float().mul_(factors)

    def _steps(self, name: str, shape: tuple[int, ...], grid: torch.Size) -> list[int]:
        """How many indices of each axis share a scale. The last block may be a short one."""
        if len(grid) == len(shape):
            stated = [1] * (len(shape) - 2) + list(self._block or (1, 1))
            if [-(-size // step) for size, step in zip(shape, stated, strict=True)] == list(grid):
                return stated
            if all(count in (1, size) for size, count in zip(shape, grid, strict=True)):
                return [size // count for size, count in zip(shape, grid, strict=True)]
        raise ModelError(f"scales of shape {list(grid)} do not fit tensor {name} {list(shape)}")


def _power_of_two(biased: torch.Tensor) -> torch.Tensor:
    return (biased.view(torch.uint8).float() - 127).exp2()
