"""The CPU kernels against plain torch, on odd shapes too."""

import itertools
import os
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cluster.codecs.floats import E2M1, E4M3, E5M2
from cluster.codecs.integers import INT4, INT8
from cluster.kernels.cpu.base import jit, simd
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.quantization import QuantizedWeight, Scheme
from tests.support.in_process import Chain

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CODECS = INT8, INT4, E4M3, E5M2, E2M1


def product(x, weight, bias, threads):
    matrix = matmul.PackedMatrix(*weight.shape, weight.dtype, Arena())
    matrix.write(weight)
    assert torch.equal(matrix.lookup(torch.arange(len(weight))), weight.float())
    if bias is not None:
        bias = torch.nn.functional.pad(bias, (0, matmul.padded(len(bias)) - len(bias)))
    return matmul.linear(x, matrix.record(bias), len(weight), jit.use_threads(threads))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products(dtype):
    draw = random.Random(0)
    torch.manual_seed(0)
    for rows in [*range(1, 21), 71, 72, 73, 150]:
        columns, depth = draw.choice([1, 15, 33, 97, 160, 259]), draw.choice([1, 7, 64, 257, 600])
        x, weight = torch.randn(rows, depth), torch.randn(columns, depth).to(dtype)
        bias = torch.randn(columns) if rows % 2 else None
        ours = product(x, weight, bias, threads=1 + rows // 2 % 2)
        torch.testing.assert_close(
            ours, torch.nn.functional.linear(x, weight.float(), bias), atol=1e-4, rtol=1e-5
        )
        assert torch.equal(ours[-1:], product(x[-1:], weight, bias, threads=1))


@pytest.mark.parametrize("rows", [13, 40, 145, 300])
def test_blocks_of_a_deep_product_change_no_bit(rows):
    torch.manual_seed(rows)
    x, weight = torch.randn(rows, 2331), torch.randn(70, 2331).bfloat16()
    ours = product(x, weight, None, threads=2)
    torch.testing.assert_close(ours, x @ weight.float().T, atol=2e-4, rtol=1e-5)
    assert torch.equal(ours, torch.cat([product(few, weight, None, 1) for few in x.split(5)]))


def random_codes(columns, depth, scheme):
    codes = torch.randint(1 << scheme.codec.bits, (columns, depth), dtype=torch.uint8)
    grid = columns, scheme.groups(depth)
    unscaled = QuantizedWeight(codes, torch.ones(grid)).widened(scheme)
    codes[~unscaled.isfinite()] = 0
    scales = torch.randn(grid) / {E4M3: 448, E5M2: 1024, INT8: 128}.get(scheme.codec, 8)
    zeros = (16 * torch.rand(grid)).half() if scheme.has_zeros else None
    return QuantizedWeight(codes, scales.to(scheme.scale_dtype), zeros)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_quantized_products(codec, depths=(1, 7, 64, 257, 600), sizes=(1, 5, 32, 128, 300, 600)):
    draw = random.Random(repr(codec))
    torch.manual_seed(0)
    for rows in [*range(1, 10), *range(1, 20), 64, 65, 150]:
        columns, depth = draw.choice([1, 15, 33, 97, 160, 259]), draw.choice(depths)
        has_zeros = codec == INT4 and draw.random() < 0.7
        scheme = Scheme(codec, draw.choice(sizes), draw.choice(DTYPES), has_zeros)
        quantized, matrix = (
            random_codes(columns, depth, scheme),
            QuantizedMatrix(columns, depth, scheme, Arena()),
        )
        for column, group in itertools.product(range(0, columns, 64), (0, 1)):
            groups = slice(1, None) if group else slice(1)
            lines = slice(scheme.group, None) if group else slice(scheme.group)
            cuts = zip(quantized[:3], (lines, groups, groups), strict=True)
            piece = QuantizedWeight(
                *(None if t is None else t[column : column + 64, cut] for t, cut in cuts)
            )
            matrix.write(piece, column, group * scheme.group)
        weight, x = quantized.widened(scheme), torch.randn(rows, depth)
        assert torch.equal(matrix.lookup(torch.arange(columns)[None])[0], weight)
        record, threads = matrix.record(None), jit.use_threads(1 + rows // 2 % 2)
        ours = matmul.linear(x, record, columns, threads)
        error = (ours - x.double() @ weight.double().T).abs().max()
        assert error <= 2e-6 * x.norm(dim=1).max() * max(weight.abs().max(), 1)
        assert torch.equal(ours[-1:], matmul.linear(x[-1:], record, columns, 1))


@pytest.mark.parametrize("codec", [INT8, INT4])
def test_quantized_products_of_whole_vectors(codec):
    """These shapes use the integer (VNNI) kernel where the processor has it."""
    test_quantized_products(codec, depths=(16, 64, 272, 608), sizes=(16, 32, 128, 304, 608))


@pytest.mark.parametrize(("codec", "code"), [(INT8, 127), (INT8, 128), (INT4, 15)])
def test_quantized_products_of_extreme_rows(codec, code):
    scheme = Scheme(codec, 512, torch.float32)
    quantized = QuantizedWeight(torch.full((3, 512), code, dtype=torch.uint8), torch.ones(3, 1))
    (matrix := QuantizedMatrix(3, 512, scheme, Arena())).write(quantized)
    # In the last row, the integer kernel's low and middle digits are at their minimum.
    x = torch.tensor([0, 1e-25, -1e30, 1, 1, 1, -0x8080])[:, None].repeat(1, 512)
    x[3:6, 300], x[6, ::256] = torch.tensor([torch.nan, torch.inf, -torch.inf]), 2**22 - 1
    ours = matmul.linear(x, matrix.record(None), 3, 1).double()
    expected = x.double() @ quantized.widened(scheme).double().T
    finite = expected.isfinite()
    assert torch.equal(ours.isfinite(), finite)
    torch.testing.assert_close(ours[finite], expected[finite], atol=0, rtol=1e-5)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or simd.LANES == 8, reason="the tests above use 8 lanes here"
)
@pytest.mark.slow
def test_the_same_on_a_processor_without_avx512():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    code = (
        "from tests.parity.test_kernels import *\n"
        "assert simd.LANES == 8\n"
        "list(map(test_products, DTYPES))\n"
        "list(map(test_quantized_products, CODECS))"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | avx2, check=True)


@pytest.mark.slow
def test_a_stage_finds_its_kernels_on_disk_even_from_another_copy(tiny_model, tmp_path):
    Chain(tiny_model, (0, 2, 4)).greedy([[1, 2, 3]], 2)
    for package in ("cluster", "tests"):
        shutil.copytree(Path(__file__).parents[2] / package, tmp_path / package)
    code = (
        "from numba.core import event\n"
        "from tests.support.in_process import Chain\n"
        "with event.install_recorder('numba:compile') as compiled:\n"
        f"    Chain({tiny_model!r}, (0, 2, 4)).greedy([[1, 2, 3]], 2)\n"
        "assert not compiled.buffer, compiled.buffer[0][1].data"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_kernels_compile_for_aarch64_with_neon():
    command = [sys.executable, "-m", "tests.support.cross_compile"]
    assembly = subprocess.check_output(command, text=True)
    assert len(re.findall(r"fmla\sv\d+\.4s", assembly)) > 1000
    assert all(name in assembly for name in ("layers", "attention", "experts", "floats0"))
    forms = re.findall(r"rounded_cluster6codecs\d+(\w+?(?:_True|_False){2})", assembly)
    assert len(set(forms)) == 4
