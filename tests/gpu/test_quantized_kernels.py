"""The Triton kernels for quantized weights against `QuantizedWeight.widened`."""

import re
from functools import partial

import numpy as np
import pytest
import torch
import triton.language as tl

from benchmarks.gpu.launches import intercepted
from cluster.checkpoint.gguf.blocks import TYPES
from cluster.codecs import gpu
from cluster.codecs.floats import E2M1, E4M3, E5M2
from cluster.codecs.integers import INT4, INT8
from cluster.kernels.gpu import cuda, quantized
from cluster.quantization import Blocks, QuantizedWeight, Scheme
from tests.gpu import ON_GPU, TORCH_DEVICE, needs_gpu
from tests.gpu.matrices import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    assert_close,
    backend_for,
    matrix_of,
    random_piece,
)
from tests.parity.gguf.samples import random_blocks

CODECS = INT8, INT4, E4M3, E5M2, E2M1
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NaN, in NumPy.


def assert_multiplies(scheme, dtype, rows, columns, depth, biased=True):
    piece = random_piece(columns, depth, scheme)
    x, bias = torch.randn(rows, depth).to(dtype), torch.randn(columns).to(dtype)
    matrix = matrix_of(piece, scheme, dtype)
    product = backend_for(dtype).product(matrix, bias.to(TORCH_DEVICE) if biased else None)
    right = x.double() @ piece.widened(scheme).double().T + biased * bias
    assert_close(product(x.to(TORCH_DEVICE)), right, dtype)


def assert_every_code_is_exact(codec, dtype):
    """Each code has its own column, so that NaN and infinity affect no other result."""
    scheme = Scheme(codec, 1, FP32)
    codes = torch.arange(1 << scheme.codec.bits).byte()
    if scheme.codec.bits == 4:  # In both halves of a byte.
        codes = torch.cat([codes, codes[:1], codes])
    piece = QuantizedWeight(codes[:, None], torch.ones(len(codes), 1))
    out = matrix_of(piece, scheme, dtype).multiply(torch.ones(1, 1, device=TORCH_DEVICE))
    torch.testing.assert_close(
        out.cpu().float(), piece.widened(scheme).T, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.smoke
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_every_code_is_exact(codec):
    assert_every_code_is_exact(codec, BF16)


def run_ptx(text, constraints, operands, dtype, is_pure, pack):
    """Emulate the PTX of `move`, in which two neighbouring codes share a 32-bit register."""
    shape = operands[0].handle.data.shape
    # Pair codes across lanes, since a lane in this test holds only one code.
    pairs = (np.ascontiguousarray(one.handle.data.T).view(np.uint32) for one in operands)
    registers = dict(zip(("$1", "$2"), pairs, strict=True))
    instructions = {
        "shr.b32": np.right_shift,
        "and.b32": np.bitwise_and,
        "xor.b32": np.bitwise_xor,
        "mad.lo.u32": lambda a, b, c: a * b + c,
    }
    for line in text.split(";")[1:-1]:
        name, target, *sources = re.findall(r"[^\s,]+", line)
        values = (int(source) if source.isdigit() else registers[source] for source in sources)
        registers[target] = instructions[name](*values)
    result = tl.full(shape, 0, dtype)
    result.handle.data = registers["$0"].view(np.uint16).T
    return result


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_every_code_is_exact_in_ptx(codec, dtype, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(gpu, "_IN_PTX", True)
        monkeypatch.setattr(tl, "inline_asm_elementwise", run_ptx)
    assert_every_code_is_exact(codec, dtype)


CASES = [
    pytest.param(Scheme(INT4, 128, FP16, True), BF16, 1, 131, 200, id="zeros, odd columns"),
    pytest.param(Scheme(INT8, 1000, FP32), FP32, 3, 70, 45, id="one group"),
    pytest.param(Scheme(E4M3, 256, FP32), FP16, 16, 5, 850, id="split depth"),
    pytest.param(Scheme(E2M1, 32, BF16), BF16, 17, 6, 75, id="groups shorter than a step"),
    pytest.param(Scheme(E5M2, 1, FP16), FP16, 2, 3, 33, id="groups of one"),
    pytest.param(Scheme(INT4, 7, BF16, True), FP32, 5, 9, 40, id="groups across spans"),
    pytest.param(Scheme(INT4, 48, FP32), FP16, 130, 259, 50, id="many rows"),
    pytest.param(Scheme(INT4, 32, FP16, True), BF16, 257, 19, 150, id="widened"),
]


@pytest.mark.smoke
@pytest.mark.parametrize(("scheme", "dtype", "rows", "columns", "depth"), CASES)
def test_each_way_through_the_product(scheme, dtype, rows, columns, depth):
    assert_multiplies(scheme, dtype, rows, columns, depth)


@pytest.mark.parametrize("rows", [2, 40, 257])
@pytest.mark.parametrize("name", ["Q4_1", "Q3_K", "Q4_K", "Q6_K", "IQ2_XS", "TQ2_0"])
def test_mins_and_nested_scales(name, rows):
    scheme, piece = TYPES[name].scheme, TYPES[name].unpacked(random_blocks(name, 19, 512))
    x = torch.randn(rows, 512).half()
    out = matrix_of(piece, scheme, FP16).multiply(x.to(TORCH_DEVICE))
    assert_close(out, x.double() @ piece.widened(scheme).double().T, FP16)


@pytest.mark.parametrize("rows", [2, 40, 257])
def test_a_files_outer_scales_are_applied_exactly_and_take_little_room(rows):
    kind, scheme = TYPES["NVFP4"], TYPES["NVFP4"].scheme._replace(has_gains=True)
    piece = Blocks(kind, random_blocks("NVFP4", 6, 512), torch.linspace(1e-4, 3, 6))
    matrix, right = backend_for(FP32).quantized_matrix(6, 512, scheme), piece.widened(scheme)
    for own in slice(0, 4), slice(4, 6):
        matrix.write(Blocks(kind, piece.rows[own], piece.gains[own]), own.start)
    assert matrix.nbytes == 6 * scheme.column_bytes(512) < 1.02 * piece.rows.nbytes
    found = matrix.lookup(torch.arange(6, device=TORCH_DEVICE)).cpu()
    torch.testing.assert_close(found, right, rtol=1e-6, atol=0)
    x, bias = torch.randn(rows, 512), torch.randn(6)
    out = matrix.multiply(x.to(TORCH_DEVICE), bias.to(TORCH_DEVICE))
    assert_close(out, x.double() @ right.double().T + bias, FP32)


@pytest.mark.parametrize("name", TYPES)
def test_every_type_of_a_file_is_decoded_exactly(name):
    torch.manual_seed(0)
    kind, ids = TYPES[name], torch.arange(5, device=TORCH_DEVICE)
    piece, x = Blocks(kind, random_blocks(name, 5, 512)), torch.randn(2, 512)
    (matrix := backend_for(FP32).quantized_matrix(5, 512, kind.scheme)).write(piece)
    weight = piece.widened(kind.scheme)
    assert backend_for(FP32).quantized_matrix(6, 512, kind.scheme).nbytes <= 1.1 * 6 * len(
        piece.rows[0]
    )
    torch.testing.assert_close(matrix.lookup(ids).cpu(), weight, rtol=0, atol=1e-6)
    out = matrix_of(piece.unpacked(), kind.scheme, FP16).multiply(x.to(TORCH_DEVICE))
    assert_close(out, x.half().double() @ weight.double().T, FP16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("codec", "zeros"), [*((codec, False) for codec in CODECS), (INT4, True)])
def test_every_kind_in_every_tile(codec, zeros, dtype):
    within_groups = (1, 128, BF16), (40, 32, FP16), (70, 600, FP32)
    for rows, group, scale_dtype in *within_groups, (9, 24, FP16), (65, 24, FP32):
        assert_multiplies(Scheme(codec, group, scale_dtype, zeros), dtype, rows, 35, 531, rows > 9)


@pytest.mark.parametrize("scheme", [Scheme(INT4, 5, BF16, True), Scheme(E4M3, 5, FP32)])
def test_pieces_are_packed_as_they_come_and_can_be_looked_up(scheme):
    whole, matrix = random_piece(37, 23, scheme), backend_for(FP32).quantized_matrix(37, 23, scheme)
    for columns in slice(32, 37), slice(0, 32):
        for groups in slice(3, 5), slice(0, 3):
            codes = whole.codes[columns, 5 * groups.start : 5 * groups.stop]
            rest = (None if t is None else t[columns, groups] for t in whole[1:])
            matrix.write(QuantizedWeight(codes, *rest), columns.start, 5 * groups.start)
    ids = torch.tensor([[36, 0], [31, 33]])
    assert matrix.lookup(ids.to(TORCH_DEVICE)).cpu().equal(whole.widened(scheme)[ids])
    assert matrix.lookup(torch.tensor([37, -1], device=TORCH_DEVICE)).isnan().all()


def test_weights_stay_packed():
    sizes = partial(backend_for(BF16).quantized_matrix, 64, 200)
    assert sizes(Scheme(INT4, 128, FP16, True)).nbytes == 64 * (100 + 2 * (2 + 2))
    assert sizes(Scheme(E4M3, 200, FP32)).nbytes == 64 * (200 + 4)


def test_activations_and_biases_of_any_shape_and_stride():
    scheme = Scheme(INT8, 64, FP16)
    piece = random_piece(4, 9, scheme)
    multiply, x = matrix_of(piece, scheme, FP32).multiply, torch.randn(9, 3, 2).permute(2, 1, 0)
    bias = torch.randn(8, device=TORCH_DEVICE)[::2]
    assert_close(multiply(x.to(TORCH_DEVICE), bias), x @ piece.widened(scheme).T + bias.cpu(), FP32)
    assert multiply(x[0, :0].to(TORCH_DEVICE)).shape == (0, 4)
    with pytest.raises(ValueError, match="depth 9"):
        multiply(x[..., :8])


def test_a_large_batch_widens_a_bounded_part_at_a_time(monkeypatch):
    monkeypatch.setattr(quantized, "_WIDENED_WEIGHTS", 7 * 40)
    assert_multiplies(Scheme(INT4, 8, FP16, True), FP32, 300, 20, 40)


def test_a_split_product_can_be_repeated_and_its_parts_used_after_a_join():
    scheme, x = Scheme(INT4, 64, BF16, True), torch.randn(2, 512)
    pieces = [random_piece(columns, 512, scheme, seed=columns) for columns in (6, 4)]
    parts = [matrix_of(piece, scheme, FP32) for piece in pieces]
    right = [x @ piece.widened(scheme).T for piece in pieces]
    whole = type(parts[0]).join(parts)
    for matrix, expected in [(whole, torch.cat(right, 1)), *zip(parts, right, strict=True)]:
        assert_close(matrix.multiply(x.to(TORCH_DEVICE)), expected, FP32)


def forms(launch):
    return [repr(one) for one in launch.args if isinstance(one, quantized.Form)]


def test_nothing_is_read_back_and_row_counts_share_three_kernels():
    backend, launches = backend_for(BF16), []
    backend.device = torch.device("meta")  # Its tensors have no values to read.
    matrix = backend.quantized_matrix(4096, 4096, Scheme(INT4, 128, FP16, True))
    with intercepted(launches.append):
        for rows in *range(1, 300, 7), 2048:
            matrix.multiply(torch.empty(rows, 4096, dtype=BF16, device="meta"))
        assert all(np.prod(launch.grid) >= 128 for launch in launches)  # About one for each SM.
        assert (
            len({(launch.name, *forms(launch), *launch.options.items()) for launch in launches})
            == 3
        )
        assert matrix.lookup(torch.empty(3, dtype=torch.long, device="meta")).shape == (3, 4096)


@pytest.mark.slow
def test_columns_beyond_two_gibibytes():
    """On a CPU, only the pages that are written take memory."""
    scheme, depth, first = Scheme(INT8, 2048, FP16), 2048, 1 << 20
    piece = random_piece(3, depth, scheme)
    matrix = backend_for(FP16).quantized_matrix(first + 3, depth, scheme)
    matrix.write(piece, first)
    ids = torch.arange(first, first + 3, device=TORCH_DEVICE)
    assert_close(matrix.lookup(ids), piece.widened(scheme), FP16)
    if ON_GPU:
        x = torch.randn(2, depth).half()
        out = matrix.multiply(x.to(TORCH_DEVICE))[:, first:]
        assert_close(out, x.float() @ piece.widened(scheme).T, FP16)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 16, 64, 2048])
@pytest.mark.parametrize("scheme", [case.values[0] for case in CASES], ids=str)
def test_published_sizes(scheme, rows):
    assert_multiplies(scheme, BF16, rows, 1024, 4096)


@needs_gpu
@pytest.mark.smoke
def test_a_graph_repeats_a_lookup_and_a_split_product_bit_for_bit():
    scheme = Scheme(E2M1, 32, BF16)
    matrix = matrix_of(random_piece(512, 4096, scheme), scheme, FP16)
    ids = torch.zeros(4, dtype=torch.long, device=TORCH_DEVICE)
    out = torch.empty(4, 512, dtype=FP16, device=TORCH_DEVICE)
    recorder = cuda.Recorder(TORCH_DEVICE)
    replay = recorder.capture(lambda: out.copy_(matrix.multiply(matrix.lookup(ids))))
    for _ in range(10):
        ids.random_(512)
        replay()
        assert out.equal(matrix.multiply(matrix.lookup(ids)))
