"""The base class for readers of quantized checkpoints, and their shared helpers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from transformers import PreTrainedConfig

from cluster.checkpoint.layouts.matrix import Matrix
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.quantization import Scheme

T = TypeVar("T")
Role = Literal["linear", "expert", "head", "embedding", "table"]  # A table is within a layer.


class Layout(ABC):
    """Built from a `quantization_config`, which it rejects unless it supports every setting."""

    reorders = False  # Whether a group's inputs may be scattered along the depth (act-order).

    def __init__(self, settings: dict[str, Any], config: PreTrainedConfig) -> None:
        self.method: str = settings["quant_method"]

    @abstractmethod
    def scheme(self, module: str, role: Role, depth: int) -> Scheme | None:
        """How the config says that a module is stored. Only planning relies on this."""

    def scheme_of(self, module: str, parameter: str, role: Role, depth: int) -> Scheme | None:
        if role == "table":
            return None
        # Checkpoints store experts separately, under varying names, so one stands for all.
        return self.scheme(f"{module}.0.down_proj" if role == "expert" else module, role, depth)

    def renamed(self, own_name: Callable[[str], str | None]) -> "Layout":
        """For a model that has other names for the stored tensors."""
        return self

    @abstractmethod
    def find(self, weights: Weights) -> dict[str, list[str]]:
        """Each matrix's tensors, codes first, by the name that it would have unquantized."""

    @abstractmethod
    def open(self, weights: Weights, tensors: list[str], transposed: bool) -> Matrix:
        """`transposed` says that the model has this weight as `[depth, columns]`."""

    def refusal(self, what: str) -> ModelError:
        return ModelError(f"quantized weights ({self.method}) with {what} are not supported")

    def setting(self, settings: dict[str, Any], key: str, allowed: Sequence[T]) -> T:
        """Return the setting, which must be in `allowed`. The first of those is the default."""
        value = settings.get(key)
        value = value.lower() if isinstance(value, str) else value
        if value is not None and value not in allowed:
            raise self.refusal(f"{key} {value!r}")
        return allowed[0 if value is None else allowed.index(value)]

    def group_size(self, value: object) -> int | None:
        """None means one group per column (per-channel)."""
        if type(value) is not int or (value < 1 and value != -1):
            raise self.refusal(f"group_size {value!r}")
        return None if value == -1 else value


def beside(weights: Weights, stem: str, needed: list[str], optional: list[str]) -> list[str]:
    """The tensors that begin with `stem` and have these endings."""
    for ending in needed:
        if stem + ending not in weights:
            raise ModelError(f"tensor {stem}{needed[0]} has no {stem}{ending} beside it")
    return [stem + ending for ending in needed + optional if stem + ending in weights]


def check_form(weights: Weights, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    if (form := weights.form(name)) != (dtype, shape):
        raise ModelError(f"tensor {name} is {form}, but the config calls for {dtype} {list(shape)}")


def scale_dtype(weights: Weights, name: str, shape: tuple[int, int]) -> torch.dtype:
    dtype = weights.info(name).dtype
    check_form(weights, name, weights.form(name).dtype, shape)
    return dtype


def matrix_shape(weights: Weights, name: str) -> tuple[int, int]:
    if len((form := weights.form(name)).shape) != 2 or not all(form.shape):
        raise ModelError(f"tensor {name} is {form}, which is not a matrix")
    return form.shape[0], form.shape[1]


def fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack each row's 4- or 8-bit fields into a byte each, lowest first."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def signed_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack as the kernels expect: int4 stays 0 to 15, and int8 loses its offset of 128."""
    return fields(words, bits) ^ 128 if bits == 8 else fields(words, bits)


def power_of_two(biased: torch.Tensor) -> torch.Tensor:
    return (biased.view(torch.uint8).float() - 127).exp2()


def unnested(name: str) -> str:
    """Remove a multimodal model's `language_model.` prefix from a module name or pattern."""
    return name.replace("language_model.", "")
