"""What lies between the matmuls of a Llama-style layer, in one launch each.

Tensors are [tokens, features], and their features are contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from cluster.kernels.gpu import block_kernel
from cluster.kernels.gpu.attention import DeviceCache

_VALUES = 1024  # For each program, unless one row has more.


class RmsNorm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


class Rotation(NamedTuple):
    """RoPE over the first `columns` of each head, where column i pairs with i + columns / 2."""

    cos: torch.Tensor
    sin: torch.Tensor
    columns: int


def add_and_normalise(
    x: torch.Tensor, residual: torch.Tensor | None, norm: RmsNorm
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x + residual`, and that sum normalised."""
    x = x.contiguous()
    (rows, size), out = x.shape, torch.empty_like(x)
    total = None if residual is None else torch.empty_like(x)
    each, width = _tile(size)
    with torch.cuda.device_of(x):  # Triton launches on the current device.
        block_kernel.add_and_normalise[(-(-rows // each),)](
            x, None if residual is None else residual.contiguous(), norm.weight, total, out,
            rows, size, float(norm.epsilon), each, width, num_warps=min(16, max(4, width // 512)),
        )  # fmt: skip
    return x if total is None else total, out


def rotate_and_store(
    query_key_value: list[torch.Tensor],
    norms: Sequence[RmsNorm] | None,
    rotation: Rotation,
    cache: DeviceCache,
    slots: torch.Tensor,
) -> torch.Tensor:
    """Normalise and rotate each head, store the keys and values, and return the queries."""
    (query, key, value), shape = query_key_value, cache.shape
    tokens, (each, width) = len(query), _tile(shape.head_size)
    out = query.new_empty(tokens, shape.heads, shape.head_size)
    weights = [norm.weight for norm in norms] if norms else [None, None]
    cos, sin = rotation.cos.contiguous(), rotation.sin.contiguous()
    with torch.cuda.device_of(out):
        block_kernel.rotate_and_store[(-(-tokens * shape.heads // each),)](
            query, key, value, cos, sin, *weights, slots, out, cache.keys, cache.values,
            tokens, query.stride(0), key.stride(0), value.stride(0), cos.shape[1],
            float(norms[0].epsilon) if norms else 0.0,
            shape.heads, shape.kv_heads, shape.head_size, rotation.columns, each, width,
        )  # fmt: skip
    return out


def silu_and_multiply(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = gate.new_empty(gate.shape)
    with torch.cuda.device_of(out):
        block_kernel.silu_and_multiply[(-(-out.numel() // _VALUES),)](
            gate, up, out, *out.shape, gate.stride(0), up.stride(0), _VALUES
        )
    return out


def _tile(size: int) -> tuple[int, int]:
    """The rows that a program takes, and their size padded to a power of two."""
    width = 1 << (size - 1).bit_length()
    return max(1, _VALUES // width), width
