"""Each of ggml's types against the `gguf` package, and then in the CPU's kernels."""

import gguf
import numpy as np
import pytest
import torch

from cluster.checkpoint.gguf.blocks import TYPES
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.quantized import rounded
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from tests.parity.gguf.samples import random_blocks
from tests.parity.quantized.test_activations import as_rounded


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_give_the_weights_that_the_gguf_package_gives(name):
    rows = random_blocks(name, 40, 768)
    right = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert np.array_equal(TYPES[name].unpacked(rows).widened(TYPES[name].scheme).numpy(), right)


# One of each form of the kernels.
@pytest.mark.parametrize("name", ["Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("rounds", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_products_and_lookups(name, rounds):
    torch.manual_seed(0)
    scheme, columns, depth = TYPES[name].scheme, 161, 512
    piece = TYPES[name].unpacked(random_blocks(name, columns, depth))
    matrix = QuantizedMatrix(
        columns, depth, scheme, Arena(), np.ones(1, np.int64) if rounds else None
    )
    matrix.write(piece)
    weight, ids = piece.widened(scheme).double(), np.array([0, 17, 160])
    assert np.allclose(matrix.rows(ids), weight[ids], rtol=1e-6, atol=1e-7)
    planned = matmul.padded(columns) * scheme.column_bytes(depth)
    assert matrix.nbytes == pytest.approx(planned, rel=0.02)
    for count in 1, 2, 3, 7, 8, 13, 97:
        x = torch.randn(count, depth)
        inputs = as_rounded(x) if rounds and rounded.supports(scheme, depth) else x.double()
        ours = matmul.linear(x, matrix.record(None), columns, 1)
        assert (ours - inputs @ weight.T).abs().max() <= 4e-6 * depth**0.5 * weight.abs().max()
