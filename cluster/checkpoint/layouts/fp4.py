"""E2M1 weights, two to a byte along the depth, with a scale of one byte for each group."""

import math
from collections.abc import Callable
from functools import partial

import torch

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts import layout
from cluster.checkpoint.layouts.matrix import Factors, StoredMatrix
from cluster.checkpoint.weights import Weights
from cluster.codecs.floats import E2M1
from cluster.errors import ModelError
from cluster.quantization import Scheme

# bfloat16 holds each of their scales exactly.
MXFP4 = Scheme(E2M1, 32, torch.bfloat16)  # A scale is a power of two.
NVFP4 = Scheme(E2M1, 16, torch.bfloat16, has_gains=True)  # It is FP8, times the matrix's own.


def paired_codes(
    weights: Weights,
    tensors: list[str],
    transposed: bool,
    scheme: Scheme,
    gain_of: Callable[[torch.Tensor], torch.Tensor] = lambda stored: stored,
) -> StoredMatrix:
    """`tensors` are the codes, the scales and, for NVFP4, the matrix's scale.

    Only a stack of experts is stored depth first, and only if the model has it so.
    """
    codes, scales = weights.form(tensors[0]), weights.form(tensors[1])
    if is_in_blocks := codes.shape[3:] == (scheme.group // 2,):  # Each group has an axis.
        codes = codes._replace(shape=(*codes.shape[:2], math.prod(codes.shape[2:])))
    if codes.dtype not in ("U8", "I8") or len(codes.shape) not in (2, 3):
        raise ModelError(f"tensor {tensors[0]} should be 4-bit floats in pairs, but is {codes}")
    experts = codes.shape[:-2]
    depth_first = transposed and len(codes.shape) == 3 and not is_in_blocks
    order = -1 if depth_first else 1
    columns, pairs = codes.shape[-2:][::order]
    kinds = ("F8_E4M3",) if scheme.has_gains else ("F8_E8M0", "U8")
    dtype = scales.dtype if scales.dtype in kinds else kinds[0]
    layout.check_form(
        weights, tensors[1], dtype, experts + (columns, scheme.groups(2 * pairs))[::order]
    )
    count = experts[0] if experts else 1
    if scheme.has_gains and math.prod((form := weights.form(tensors[2])).shape) not in (1, count):
        raise ModelError(f"tensor {tensors[2]} should have one scale for a matrix, but is {form}")

    def factors(expert: int) -> Factors:
        stored = weights.read(tensors[1], Slice(0, expert, expert + 1) if experts else None)
        stored = stored[0] if experts else stored
        stored, gain = stored.T if depth_first else stored, None
        if scheme.has_gains:
            gains = gain_of(weights.read(tensors[2]).float().flatten())
            gain = gains[expert % len(gains)]
        else:
            stored = layout.power_of_two(stored)
        return Factors(stored.to(scheme.scale_dtype), gain=gain)

    return StoredMatrix(
        weights,
        tensors,
        (*experts, columns, 2 * pairs),
        scheme,
        transposed,
        depth_first,
        per_word=(1, 2),
        unpack=partial(layout.fields, bits=4),
        factors=factors,
    )
