"""ggml's quantized types: each block's bytes, as the codes and factors that the kernels take."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gguf import quants

from cluster.codecs.base import Codec, fields_of
from cluster.codecs.floats import E2M1
from cluster.codecs.grids import Grid
from cluster.codecs.integers import CENTRED_INT4, INT4, INT8
from cluster.codecs.planes import Planes
from cluster.quantization import BLOCK, BlockType, Coding, Scheme

Bytes = np.ndarray  # uint8, with a row for each block.
_Decoded = tuple[np.ndarray, ...]


def _bits(data: Bytes) -> Bytes:
    return np.unpackbits(data, 1, bitorder="little")


def _numbers(data: Bytes, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _parts(numbers: np.ndarray, bits: int, count: int = 4) -> np.ndarray:
    """The lowest fields of each number, in turn."""
    shifts = np.arange(count, dtype=numbers.dtype) * bits
    return (numbers[..., None] >> shifts & (1 << bits) - 1).reshape(len(numbers), -1)


def _nested(scale: Bytes, nibbles: np.ndarray) -> Bytes:
    return np.hstack([scale, (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)])


def _negated(half: Bytes) -> Bytes:
    return half ^ np.array([0, 0x80], np.uint8)


def _nibbles(scale: Bytes, codes: Bytes) -> _Decoded:
    return fields_of(codes, 4, 16), scale


def _five_bits(scale: Bytes, top: Bytes, low: Bytes) -> _Decoded:
    return fields_of(low, 4, 16) | _bits(top) << 4, scale


def _q2_k(both: Bytes, codes: Bytes, scale: Bytes, least: Bytes) -> _Decoded:
    return fields_of(codes, 2, 32), _nested(scale, both & 15), _nested(least, both >> 4)


def _q3_k(top: Bytes, low: Bytes, six_bits: Bytes, scale: Bytes) -> _Decoded:
    inner = (fields_of(six_bits[:, :8], 4, 8) | fields_of(six_bits[:, 8:], 2, 4) << 4) - 32
    return fields_of(low, 2, 32) | fields_of(top, 1, 32) << 2, np.hstack([scale, inner])


def _q4_k(scale: Bytes, least: Bytes, six_bits: Bytes, codes: Bytes) -> _Decoded:
    """The first four groups' numbers are whole. Their spare bits are the tops of the other four."""
    scales, mins, lows = np.split(six_bits, 3, 1)
    return (
        fields_of(codes, 4, 32),
        np.hstack([scale, scales & 63, scales >> 6 << 4 | lows & 15]),
        np.hstack([least, mins & 63, mins >> 6 << 4 | lows >> 4]),
    )


def _q5_k(scale: Bytes, least: Bytes, six_bits: Bytes, top: Bytes, low: Bytes) -> _Decoded:
    codes, *factors = _q4_k(scale, least, six_bits, low)
    return codes | fields_of(top, 1, 32) << 4, *factors


def _q6_k(low: Bytes, top: Bytes, inner: Bytes, scale: Bytes) -> _Decoded:
    return fields_of(low, 4, 64) | fields_of(top, 2, 32) << 4, np.hstack([scale, inner])


def _iq4_xs(scale: Bytes, top: Bytes, low: Bytes, codes: Bytes) -> _Decoded:
    inner = (fields_of(low, 4, 1) | fields_of(top, 2, 1) << 4) - 32
    return fields_of(codes, 4, 16), np.hstack([scale, inner])


def _grid(name: str, levels: Sequence[int], unit: float, flagged: int) -> Grid:
    """`levels` stand for the grid's values in rising order, and then for those with a flag."""
    (kind := getattr(quants, name)).init_grid()
    rows = np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8)
    return Grid(tuple(levels), unit, rows.tobytes(), kind.grid_shape[1], flagged)


def _signed_grid(name: str, unit: float) -> Grid:
    sizes = np.array(getattr(quants, name).grid_map, int)
    common = np.gcd.reduce(sizes)  # Smaller integers let more products share a 16-bit sum.
    levels = np.resize(sizes // common, 4 if len(sizes) <= 4 else 8)
    return _grid(name, np.append(levels, -levels).tolist(), unit * int(common), 1)


# A group's scale is an odd multiple of the block's. The rest of ggml's factor is in the unit.
_IQ2_XXS, _IQ2_XS, _IQ2_S = (_signed_grid(f"IQ2_{size}", 1 / 8) for size in ("XXS", "XS", "S"))
_IQ3_XXS, _IQ3_S = _signed_grid("IQ3_XXS", 1 / 4), _signed_grid("IQ3_S", 1)
# -1, 0 and 1, plus an eighth or, with a flag, minus one.
_IQ1 = _grid("IQ1_S", (-7, 1, 9, 9, -9, -1, 7, 7), 1 / 8, 8)
_IQ4 = Planes(quants.IQ4_NL.kvalues)
# Five ternary digits in a byte do not fill words, so four take seven bits.
_FOURS = np.arange(128)[:, None] // 3 ** np.arange(4) % 3
_TQ1 = Grid(range(-1, 3), grid=_FOURS.astype(np.uint8).tobytes(), width=4)


def _signs(sevens: np.ndarray) -> Bytes:
    """The eighth makes their count even."""
    return _bits(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)[sevens])


def _xxs(codec: Grid, scale: Bytes, rows: Bytes, rest: Bytes) -> _Decoded:
    words = _numbers(rest, "<u4")
    return codec.codes(rows, _signs(_parts(words, 7))), _nested(scale, words >> 28)


def _iq2_xxs(scale: Bytes, both: Bytes) -> _Decoded:
    halves = np.split(both.reshape(len(both), -1, 8), 2, 2)
    return _xxs(_IQ2_XXS, scale, *(half.reshape(len(both), -1) for half in halves))


def _iq2_xs(scale: Bytes, both: Bytes, inner: Bytes) -> _Decoded:
    numbers = _numbers(both, "<u2")
    return _IQ2_XS.codes(numbers & 511, _signs(numbers >> 9)), np.hstack([scale, inner])


def _with_signs(
    codec: Grid, scale: Bytes, low: Bytes, top: Bytes, signs: Bytes, inner: Bytes
) -> _Decoded:
    rows = low | fields_of(top, 8 * top.shape[1] // low.shape[1], 1).astype(np.int16) << 8
    return codec.codes(rows, _bits(signs)), np.hstack([scale, inner])


def _iq2_s(scale: Bytes, low: Bytes, signs: Bytes, top: Bytes, inner: Bytes) -> _Decoded:
    return _with_signs(_IQ2_S, scale, low, top, signs, inner)


def _iq1_s(scale: Bytes, low: Bytes, rest: Bytes) -> _Decoded:
    numbers = _numbers(rest, "<u2")
    codes = _IQ1.codes(low | _parts(numbers, 3) << 8, (numbers >> 15).repeat(4, 1))
    return codes, _nested(scale, numbers >> 12 & 7)


def _iq1_m(low: Bytes, top: Bytes, scales: Bytes) -> _Decoded:
    """The top nibbles of the numbers that hold the groups' scales make up the block's."""
    top, numbers = fields_of(top, 4, 1).astype(np.int16), _numbers(scales, "<u2")
    scale = _nested(scales[:, :0], numbers >> 12)
    return _IQ1.codes(low | (top & 7) << 8, top >> 3), _nested(scale, _parts(numbers, 3))


def _tq1_0(*fields: Bytes) -> _Decoded:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = zip(map(np.ascontiguousarray, fields), (5, 5, 4), strict=False)
    fractions = np.hstack([run * 3**power for run, count in runs for power in range(count)])
    digits = (fractions > 85).view(np.uint8) + (fractions > 170)
    # The top byte of this product is the number that four digits make, lowest first.
    fours = digits.view("<u4") * int.from_bytes([1, 3, 9, 27], "big") >> 24
    return _TQ1.codes(fours), fields[-1]


def _halves(codec: Codec, group: int = 32, has_mins: bool = False) -> Scheme:
    return Scheme(codec, group, torch.float16, has_mins=has_mins)


def _k(codec: Codec, group: int, coding: Coding = Coding.PLAIN, has_mins: bool = False) -> Scheme:
    return Scheme(codec, group, torch.int8, has_mins=has_mins, coding=coding)


_ODD, _FIVE = Coding.ODD_NIBBLES, Planes(range(32))

TYPES = {
    "Q8_0": BlockType(_halves(INT8), 32, (2, 32), lambda scale, codes: (codes, scale)),
    "Q4_0": BlockType(_halves(CENTRED_INT4), 32, (2, 16), _nibbles),
    "Q4_1": BlockType(
        _halves(INT4, has_mins=True),
        32,
        (2, 2, 16),
        lambda scale, added, codes: (*_nibbles(scale, codes), _negated(added)),
    ),
    "Q5_0": BlockType(_halves(Planes(range(-16, 16))), 32, (2, 4, 16), _five_bits),
    "Q5_1": BlockType(
        _halves(_FIVE, has_mins=True),
        32,
        (2, 2, 4, 16),
        lambda scale, added, *bits: (*_five_bits(scale, *bits), _negated(added)),
    ),
    "Q2_K": BlockType(_k(Planes(range(4)), 16, Coding.NIBBLES, True), BLOCK, (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(_k(Planes(range(-4, 4)), 16, Coding.SIX_BITS), BLOCK, (32, 64, 12, 2), _q3_k),
    "Q4_K": BlockType(_k(INT4, 32, has_mins=True), BLOCK, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(_k(_FIVE, 32, has_mins=True), BLOCK, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(_k(Planes(range(-32, 32)), 16), BLOCK, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(_halves(_IQ4), 32, (2, 16), _nibbles),
    "IQ4_XS": BlockType(_k(_IQ4, 32), BLOCK, (2, 2, 4, 128), _iq4_xs),
    "IQ3_S": BlockType(
        _k(_IQ3_S, 32, _ODD), BLOCK, (2, 64, 8, 32, 4), partial(_with_signs, _IQ3_S)
    ),
    "IQ3_XXS": BlockType(_k(_IQ3_XXS, 32, _ODD), BLOCK, (2, 64, 32), partial(_xxs, _IQ3_XXS)),
    "IQ2_S": BlockType(_k(_IQ2_S, 16, _ODD), BLOCK, (2, 32, 32, 8, 8), _iq2_s),
    "IQ2_XS": BlockType(_k(_IQ2_XS, 16, _ODD), BLOCK, (2, 64, 8), _iq2_xs),
    "IQ2_XXS": BlockType(_k(_IQ2_XXS, 32, _ODD), BLOCK, (2, 64), _iq2_xxs),
    "IQ1_M": BlockType(_k(_IQ1, 16, _ODD), BLOCK, (32, 16, 8), _iq1_m),
    "IQ1_S": BlockType(_k(_IQ1, 32, _ODD), BLOCK, (2, 32, 16), _iq1_s),
    "TQ2_0": BlockType(
        _halves(Planes(range(-1, 3)), BLOCK),
        BLOCK,
        (64, 2),
        lambda codes, scale: (fields_of(codes, 2, 32), scale),
    ),
    "TQ1_0": BlockType(_halves(_TQ1, BLOCK), BLOCK, (32, 16, 4, 2), _tq1_0),
    "MXFP4": BlockType(Scheme(E2M1, 32, torch.uint8, coding=Coding.E8M0), 32, (1, 16), _nibbles),
    "NVFP4": BlockType(
        Scheme(E2M1, 16, torch.uint8, coding=Coding.UE4M3),
        64,
        (4, 32),
        lambda scales, codes: (fields_of(codes, 4, 8), scales),
    ),
}
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
