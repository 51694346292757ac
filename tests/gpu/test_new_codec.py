"""A codec from outside the package, in the Triton kernels."""

import pytest
import torch

from tests.gpu import TORCH_DEVICE
from tests.gpu.matrices import FP16, assert_close, backend_for, matrix_of
from tests.support.toy_codec import BLOCK, SCHEME, random_blocks


@pytest.mark.parametrize("rows", [2, 40, 257])
def test_products(rows):
    blocks, x = random_blocks(19, 512), torch.randn(rows, 512).half()
    piece = BLOCK.unpacked(blocks)
    matrix = matrix_of(piece, SCHEME, FP16)
    assert matrix.nbytes == blocks.nbytes
    right = x.double() @ piece.widened(SCHEME).double().T
    assert_close(matrix.multiply(x.to(TORCH_DEVICE)), right, FP16)


def test_experts():
    pieces = [BLOCK.unpacked(random_blocks(19, 256, seed)) for seed in range(3)]
    experts = backend_for(FP16).experts((matrix_of(p, SCHEME, FP16) for p in pieces), 3, None)
    x, choices = torch.randn(1, 256).half(), torch.tensor([[2, 1]], device=TORCH_DEVICE)
    right = torch.cat([x.double() @ pieces[i].widened(SCHEME).double().T for i in (2, 1)])
    assert_close(experts.multiply(x.to(TORCH_DEVICE), experts.route(choices)), right, FP16)
