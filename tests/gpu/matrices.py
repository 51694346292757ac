"""Random quantized matrices on the GPU backend."""

import torch

from cluster.codecs.floats import E4M3, E5M2
from cluster.model.backends.cuda import CudaBackend
from cluster.quantization import QuantizedWeight
from tests.gpu import DEVICE

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
# Relative to the largest result. The interpreter truncates to bfloat16, where a GPU rounds.
TOLERANCES = {FP32: 1e-5, FP16: 2e-3, BF16: 1.2e-2}


def backend_for(dtype):
    return CudaBackend(DEVICE, str(dtype).removeprefix("torch."), dtype)


def random_piece(columns, depth, scheme, seed=0):
    torch.manual_seed(seed)
    codes = torch.randint(1 << scheme.codec.bits, (columns, depth), dtype=torch.uint8)
    if scheme.codec in (E4M3, E5M2):
        codes &= 0xBF  # Finite, and not so far apart that a few weights hide the rest.
    size = columns, scheme.groups(depth)
    zeros = (15 * torch.rand(size)).half() if scheme.has_zeros else None
    scales = (torch.randn(size) / 16).to(scheme.scale_dtype)
    return QuantizedWeight(codes, scales, zeros, torch.randn(columns) if scheme.has_gains else None)


def matrix_of(piece, scheme, dtype):
    matrix = backend_for(dtype).quantized_matrix(*piece.codes.shape, scheme)
    matrix.write(piece)
    return matrix


def assert_close(out, right, dtype):
    assert out.dtype == dtype and out.shape == right.shape
    assert (out.cpu() - right).abs().max() <= TOLERANCES[dtype] * right.abs().max()
