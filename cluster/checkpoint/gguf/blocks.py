"""ggml's quantized types: each block's bytes, as the codes and factors that the kernels take."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cluster.codecs.floats import E2M1
from cluster.codecs.integers import INT4, INT8
from cluster.quantization import BLOCK, QuantizedWeight, Scheme

Bytes = np.ndarray  # uint8, with a row for each block.
# Codes, scales and any mins, with a row for each block. A float is given as its bytes.
_Decoded = tuple[Bytes, ...]


class BlockType(NamedTuple):
    scheme: Scheme
    weights: int
    sizes: tuple[int, ...]  # Of a block's fields, in bytes.
    decode: Callable[..., _Decoded]  # Takes those fields.

    def unpacked(self, rows: Bytes) -> QuantizedWeight:
        blocks = rows.reshape(-1, sum(self.sizes))
        decoded = self.decode(*np.split(blocks, np.cumsum(self.sizes[:-1]), 1))
        codes, *factors = (torch.from_numpy(np.array(f).reshape(len(rows), -1)) for f in decoded)
        scales, *mins = (f.view(self.scheme.scale_dtype) for f in factors)
        zeros = torch.full_like(scales, 8) if self.scheme.has_zeros else None
        return QuantizedWeight(codes, scales, zeros, None, *mins)


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes give the lowest field of every byte, then the next field, and so on."""
    runs = data.reshape(len(data), -1, run)
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, 2).reshape(len(data), -1)


def _five_bits(top: Bytes, low: Bytes) -> Bytes:
    return _fields(low, 4, 16) | np.unpackbits(top, 1, bitorder="little") << 4


def _times(half: Bytes, factor: int) -> Bytes:
    return (np.ascontiguousarray(half).view(np.float16) * np.float16(factor)).view(np.uint8)


def _q2_k(both: Bytes, codes: Bytes, scale: Bytes, least: Bytes) -> _Decoded:
    return _fields(codes, 2, 32), np.hstack([scale, both & 15]), np.hstack([least, both >> 4])


def _q3_k(top: Bytes, low: Bytes, six_bits: Bytes, scale: Bytes) -> _Decoded:
    """Its zero point of 4 is held as a min, which takes less room."""
    inner = (_fields(six_bits[:, :8], 4, 8) | _fields(six_bits[:, 8:], 2, 4) << 4) - 32
    codes = _fields(low, 2, 32) | _fields(top, 1, 32) << 2
    return codes, np.hstack([scale, inner]), np.hstack([_times(scale, 4), inner])


def _q4_k(scale: Bytes, least: Bytes, six_bits: Bytes, codes: Bytes) -> _Decoded:
    """The first four groups' numbers are whole. Their spare bits are the tops of the other four."""
    scales, mins, lows = np.split(six_bits, 3, 1)
    return (
        _fields(codes, 4, 32),
        np.hstack([scale, scales & 63, scales >> 6 << 4 | lows & 15]),
        np.hstack([least, mins & 63, mins >> 6 << 4 | lows >> 4]),
    )


def _q5_k(scale: Bytes, least: Bytes, six_bits: Bytes, top: Bytes, low: Bytes) -> _Decoded:
    codes, *factors = _q4_k(scale, least, six_bits, low)
    return codes | _fields(top, 1, 32) << 4, *factors


def _q6_k(low: Bytes, top: Bytes, inner: Bytes, scale: Bytes) -> _Decoded:
    return (_fields(low, 4, 64) | _fields(top, 2, 32) << 4) - 32, np.hstack([scale, inner])


def _mxfp4(exponent: Bytes, codes: Bytes) -> _Decoded:
    as_bfloat16 = np.maximum(exponent.astype(np.uint16) << 7, 64)  # 64 is 2 ** -127.
    return _fields(codes, 4, 16), as_bfloat16.view(np.uint8)


_FOUR, _EIGHT = Scheme(INT4, 32, torch.float16), Scheme(INT8, 32, torch.float16)
_NESTED = Scheme(INT4, 32, torch.int8, has_mins=True)

TYPES = {
    "Q8_0": BlockType(_EIGHT, 32, (2, 32), lambda scale, codes: (codes, scale)),
    "Q4_0": BlockType(
        _FOUR._replace(has_zeros=True), 32, (2, 16), lambda scale, low: (_fields(low, 4, 16), scale)
    ),
    "Q4_1": BlockType(
        _FOUR._replace(has_mins=True),
        32,
        (2, 2, 16),
        lambda scale, added, low: (_fields(low, 4, 16), scale, _times(added, -1)),
    ),
    "Q5_0": BlockType(_EIGHT, 32, (2, 4, 16), lambda scale, *bits: (_five_bits(*bits) - 16, scale)),
    "Q5_1": BlockType(
        _EIGHT._replace(has_mins=True),
        32,
        (2, 2, 4, 16),
        lambda scale, added, *bits: (_five_bits(*bits), scale, _times(added, -1)),
    ),
    "Q2_K": BlockType(_NESTED._replace(group=16), BLOCK, (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(_NESTED._replace(group=16), BLOCK, (32, 64, 12, 2), _q3_k),
    "Q4_K": BlockType(_NESTED, BLOCK, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(_NESTED._replace(codec=INT8), BLOCK, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(Scheme(INT8, 16, torch.int8), BLOCK, (128, 64, 16, 2), _q6_k),
    "MXFP4": BlockType(Scheme(E2M1, 32, torch.bfloat16), 32, (1, 16), _mxfp4),
}
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
