"""Each of ggml's types against the `gguf` package, and then in the CPU's kernels."""

import ctypes
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from llvmlite import binding, ir
from numba.core import cgutils

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.joined import Slice
from cluster.checkpoint.layouts.gguf import Gguf
from cluster.codecs.grids import Grid
from cluster.kernels.cpu.base import simd, tile
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.tile import INT64, PANEL
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.quantized import factors, integer_tile, lookups
from cluster.kernels.cpu.quantized.forms import words_of
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.kernels.cpu.quantized.repack import moves_of
from cluster.quantization import Blocks, Scheme
from tests.parity.gguf.samples import random_blocks
from tests.parity.quantized.test_activations import as_rounded

SLOW = pytest.mark.slow


def any_blocks(name, rows, depth):
    """Random bytes, and their weights. Some scales are infinite or NaN."""
    weights, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    data = np.random.default_rng(0).integers(256, size=(rows, depth // weights * size), dtype="u1")
    if name == "MXFP4":
        data[:, ::size] = data[:, ::size].clip(max=254)  # No float32 holds the last scale.
    with np.errstate(all="ignore"):
        return data, gguf.dequantize(data, kind)


def assert_same_where_finite(ours, right):
    is_finite = np.isfinite(right)
    assert is_finite.mean() > 0.9 and np.array_equal(ours[is_finite], right[is_finite])


def test_every_type_that_the_gguf_package_decodes_is_held_in_about_its_own_size():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} == {*TYPES, *FLOATS}
    for name, kind in TYPES.items():
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        held = QuantizedMatrix(64, 768, kind.scheme, Arena()).nbytes
        assert held == 64 * kind.scheme.column_bytes(768) <= 1.1 * 64 * 768 / weights * size, name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_give_the_weights_that_the_gguf_package_gives(name):
    kind, (data, right) = TYPES[name], any_blocks(name, 107, 768)
    assert_same_where_finite(kind.unpacked(data).widened(kind.scheme).numpy(), right)
    assert name == "TQ1_0" or moves_of(kind, 4)
    for passes, piece_of in (None, Blocks), (np.ones(1), Blocks), (None, type(kind).unpacked):
        matrix = QuantizedMatrix(107, 768, kind.scheme, Arena(), passes)
        matrix.write(piece_of(kind, data[64:]), 64)
        matrix.write(piece_of(kind, data[:64]))
        assert_same_where_finite(matrix.rows(np.arange(107)), right)


@pytest.mark.parametrize("name", TYPES)
def test_a_cut_anywhere_keeps_the_weights(name):
    data = random_blocks(name, 3, 768)
    tensor = SimpleNamespace(box=lambda _: list(map(range, (*data.shape, 1))), read=lambda _: data)
    weights = SimpleNamespace(form=lambda _: data, tensor=lambda _: tensor, gguf=None)
    layout = Gguf({"quant_method": "gguf", "types": {"w": name}, "embedding": None}, None)
    whole = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    for width in 384, 256, 192, 96, 48, 12:
        packed = layout.open(weights, ["w"], False).packed(Slice(1, width, 2 * width))
        (matrix := QuantizedMatrix(3, width, packed.scheme, Arena())).write(*next(packed.pieces))
        assert np.array_equal(matrix.rows(np.arange(3)), whole[:, width : 2 * width])
        assert matrix.nbytes == PANEL * packed.scheme.column_bytes(width)


def decoded_by_the_processor(matrix, scheme):
    """A panel's integers and scales, as tiles read them. It compiles sooner than a product."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [INT64] * 2), "decode")
    builder, depth, kind = (
        ir.IRBuilder(function.append_basic_block()),
        matrix.depth,
        factors.kind_of(scheme),
    )
    lines, scales = INT64(matrix._lines.data_ptr()), INT64(matrix._scales.address)

    def store(vectors, base, count, step):
        address = builder.add(base, builder.mul(count, INT64(step)))
        for index, vector in enumerate(vectors):
            place = tile.pointer(builder, address, vector.type, 4 * simd.LANES * index)
            builder.store(vector, place, align=1)

    with cgutils.for_range_slice(builder, INT64(0), INT64(depth), INT64(32)) as (k, _):
        words = [half for halves in words_of(builder, scheme.codec, lines, k) for half in halves]
        store(words, function.args[0], k, PANEL)
    with cgutils.for_range(builder, INT64(scheme.groups(depth))) as loop:
        own = factors.load_factors(builder, kind, scales, loop.index)
        store(own, function.args[1], loop.index, 4 * PANEL)
    builder.ret_void()
    target = binding.Target.from_default_triple().create_target_machine(features=simd.FEATURES)
    with binding.create_mcjit_compiler(binding.parse_assembly(str(function.module)), target) as jit:
        jit.finalize_object()
        integers = np.zeros((depth // 4, PANEL, 4), "u1" if scheme.codec.integers.largest else "i1")
        floats = np.zeros((scheme.groups(depth), PANEL), np.float32)
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(jit.get_function_address("decode"))
        call(integers.ctypes.data, floats.ctypes.data)
    return integers.transpose(1, 0, 2).reshape(PANEL, depth), floats.T


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPES)
def test_the_processor_decodes_every_code_and_scale(name, monkeypatch):
    monkeypatch.setattr(integer_tile, "supports", lambda *_: True)  # So lanes are in words.
    scheme, depth = TYPES[name].scheme, 8192
    piece = TYPES[name].unpacked(any_blocks(name, PANEL, depth)[0])
    (matrix := QuantizedMatrix(PANEL, depth, scheme, Arena())).write(piece)
    (integers, scales), own = decoded_by_the_processor(matrix, scheme), scheme.codec.integers
    assert integers.max() <= (own.largest or 127)
    values = (integers.astype(np.float32) - own.zero) * own.unit
    assert np.array_equal(values, scheme.codec.decode(piece.codes.numpy()))
    assert np.array_equal(scales, scheme.by_group(piece.scales).numpy(), equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [n for n in TYPES if isinstance(TYPES[n].scheme.codec, Grid)])
def test_so_it_does_with_a_load_for_each_row_of_a_grid(name, monkeypatch):
    monkeypatch.setattr(lookups, "_PERMUTES_BYTES", False)
    test_the_processor_decodes_every_code_and_scale(name, monkeypatch)


QUICK = "Q4_K", "Q6_K", "IQ2_XXS"  # Each type compiles a kernel.


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else SLOW) for n in TYPES])
@pytest.mark.parametrize(
    "way", ["exact", *(pytest.param(w, marks=SLOW) for w in ("floats", "rounded"))]
)
def test_products(name, way, monkeypatch):
    torch.manual_seed(0)
    if way == "floats":
        monkeypatch.setattr(integer_tile, "supports", lambda *_: False)
    scheme, columns, depth, rounds = TYPES[name].scheme, 161, 512, way == "rounded"
    piece = Blocks(TYPES[name], random_blocks(name, columns, depth))
    matrix = QuantizedMatrix(
        columns, depth, scheme, Arena(), np.ones(1, np.int64) if rounds else None
    )
    matrix.write(piece)
    weight, record = piece.widened(scheme).double(), matrix.record(None)
    for count in 1, 2, 3, 7, 8, 13, 97:
        x = torch.randn(count, depth)
        inputs = as_rounded(x, scheme) if rounds else x.double()
        ours = matmul.linear(x, record, columns, 1)
        assert (ours - inputs @ weight.T).abs().max() <= 4e-6 * depth**0.5 * weight.abs().max()
        assert ours[-1:].equal(matmul.linear(x[-1:], record, columns, 1))


@SLOW
@pytest.mark.parametrize("passes", [None, np.full(1, 3)], ids=["exact", "three passes"])
def test_products_of_a_cut_that_ends_within_a_block(passes):
    whole, depth = TYPES["IQ2_S"], 384
    scheme = Scheme(whole.scheme.codec, whole.scheme.group, torch.float32)
    piece = whole.unpacked(random_blocks("IQ2_S", 70, 512))
    piece = piece.narrowed(whole.scheme, slice(0, depth), scheme)
    (matrix := QuantizedMatrix(70, depth, scheme, Arena(), passes)).write(piece)
    x, weight = (
        torch.randn(5, depth, generator=torch.manual_seed(0)),
        piece.widened(scheme).double(),
    )
    error = matmul.linear(x, matrix.record(None), 70, 1) - x.double() @ weight.T
    assert error.abs().max() <= 4e-6 * depth**0.5 * weight.abs().max()


@SLOW
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's features")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma,+f16c", "+avx512f,+avx512bw"])
def test_the_same_on_older_processors(features):
    if not set(features.split(",")) <= set(simd.FEATURES.split(",")):
        pytest.skip("this processor is older")
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    tests = "any_bytes or processor_decodes or exact-Q6_K or within_a_block"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", tests]
    subprocess.run(command, env=os.environ | older, check=True)
