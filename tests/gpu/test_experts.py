"""The grouped product of a layer's experts, against one product for each expert."""

import pytest
import torch

from cluster.codecs.floats import E2M1, E4M3, E5M2
from cluster.codecs.integers import INT4, INT8
from cluster.errors import ModelError
from cluster.model.backends.base import Reordered
from cluster.quantization import Scheme
from tests.gpu import TORCH_DEVICE, needs_gpu
from tests.gpu.matrices import BF16, FP16, FP32, assert_close, backend_for, matrix_of, random_piece

USUAL = Scheme(INT4, 64, BF16, has_zeros=True)


def stacked(scheme, dtype, count, columns, depth, biases=None, inputs=None):
    """The backend's experts, and their weights as [experts, columns, depth]."""
    backend, matrices, weights = backend_for(dtype), [], []
    for expert in range(count):
        if scheme:
            piece = random_piece(columns, depth, scheme, seed=expert)
            matrix, weight = matrix_of(piece, scheme, dtype), piece.widened(scheme)
        else:
            matrix = backend.matrix(columns, depth, dtype)
            matrix.write(weight := torch.randn(columns, depth).to(dtype))
        if inputs is not None:
            matrix = Reordered(matrix, inputs[expert].to(TORCH_DEVICE))
            weight = weight[:, inputs[expert].argsort()]
        matrices.append(matrix)
        weights.append(weight.double())
    on_device = None if biases is None else biases.to(TORCH_DEVICE)
    return backend.experts(iter(matrices), count, on_device), torch.stack(weights)


def assert_multiplies(scheme, dtype, tokens, count=3, columns=35, depth=150, inputs=None):
    torch.manual_seed(0)
    biases = torch.randn(count, columns).to(dtype)
    experts, weights = stacked(scheme, dtype, count, columns, depth, biases, inputs)
    choices, shares = torch.rand(tokens, count).topk(2).indices, torch.rand(tokens, 2).to(dtype)
    routes = experts.route(choices.to(TORCH_DEVICE))
    for rows in 1, 2:  # A row for each token, then one for each pair.
        x = torch.randn(tokens, rows, depth).to(dtype)
        out = experts.multiply(x.flatten(0, 1).to(TORCH_DEVICE), routes)
        every = torch.einsum("tpd,ecd->tpec", x.expand(-1, 2, -1).double(), weights) + biases
        right = every.take_along_dim(choices[:, :, None, None], 2)[:, :, 0]
        assert_close(out, right.flatten(0, 1), dtype)
    combined = experts.combine(out, shares.to(TORCH_DEVICE))
    assert_close(combined, (out.cpu().view_as(right).double() * shares[..., None]).sum(1), dtype)


@pytest.mark.parametrize("tokens", [1, 40], ids=["few rows", "many rows"])
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        pytest.param(None, BF16, marks=pytest.mark.smoke),
        pytest.param(USUAL, BF16, marks=pytest.mark.smoke),
        (None, FP32),
        (Scheme(INT4, 24, FP32), FP16),
        (Scheme(INT8, 1000, FP32), FP16),
        (Scheme(E4M3, 128, FP32), BF16),
        (Scheme(E5M2, 64, FP16), FP16),
        (Scheme(E2M1, 32, BF16), BF16),
        (Scheme(E2M1, 16, BF16, has_gains=True), BF16),
    ],
    ids=str,
)
def test_every_form_of_weights(scheme, dtype, tokens):
    assert_multiplies(scheme, dtype, tokens)


def test_each_expert_may_permute_its_input():
    inputs = torch.rand(3, 70, generator=torch.Generator().manual_seed(0)).argsort().int()
    assert_multiplies(USUAL, FP32, 3, depth=70, inputs=inputs)


@pytest.mark.parametrize("seed", range(12))
def test_any_routing_puts_each_pair_in_one_tile_of_its_expert(seed):
    torch.manual_seed(seed)
    count, pairs = [1, 5, 12][seed % 3], [1, 7, 80, 1100][seed % 4]
    choices = torch.multinomial(torch.rand(count) ** 8 + 1e-9, pairs, replacement=True)
    routes = stacked(None, FP32, count, 1, 1)[0].route(choices[:, None].to(TORCH_DEVICE))
    order, seen = routes.order.tolist(), []
    for expert, first, length in routes.tiles.tolist():
        own = order[first : first + length] if length > 0 else []
        assert length <= routes.rows and (choices[own] == expert).all()
        seen += own
    assert seen == choices.argsort(stable=True).tolist()


def test_experts_of_unlike_forms_are_refused():
    schemes = USUAL, USUAL._replace(group=32)
    matrices = [matrix_of(random_piece(4, 128, scheme), scheme, FP16) for scheme in schemes]
    with pytest.raises(ModelError, match="expert 1 is not quantized as expert 0 is"):
        backend_for(FP16).experts(matrices, 2, None)


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 64, 700])
@pytest.mark.parametrize("scheme", [None, USUAL], ids=str)
def test_published_sizes(scheme, tokens):
    assert_multiplies(scheme, BF16, tokens, count=16, columns=1536, depth=2048)
