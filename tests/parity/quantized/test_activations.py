"""`--activations int8`: the kernel on each codec of processor, and whole models."""

import os
import random
import subprocess
import sys
from itertools import product

import numba
import numpy as np
import pytest
import torch

from cluster import ConfigError
from cluster.checkpoint.gguf.blocks import TYPES
from cluster.checkpoint.source import ModelSource
from cluster.codecs.floats import E2M1
from cluster.codecs.integers import INT4, INT8
from cluster.config import load_settings
from cluster.kernels.cpu.base import simd
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.layers.part import fill_share
from cluster.kernels.cpu.quantized import rounded
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.quantization import Scheme
from cluster.runtime.model_info import inspect_model
from tests.parity.gguf.samples import random_blocks
from tests.parity.test_kernels import random_codes
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, stage_of, steps_of


def as_rounded(x, scheme):
    blocks = x.unflatten(1, (-1, 256 if scheme.is_nested else 32))
    peaks = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30)
    return ((blocks * torch.tensor(127.0).div(peaks)).round().double() * (peaks / 127)).flatten(1)


def assert_right(scheme, piece, rows, draw):
    (columns, depth), passes = piece.codes.shape, np.ones(1, np.int64)
    # With the first row, the largest sums of either sign.
    table = scheme.codec.table.reshape(len(scheme.codec.table), -1).sum(1)
    piece.codes[0], piece.codes[-1] = draw.sample([int(table.argmin()), int(table.argmax())], 2)
    matrix = QuantizedMatrix(columns, depth, scheme, Arena(), passes)
    matrix.write(piece)
    weight, x, record = (
        piece.widened(scheme).double(),
        torch.randn(rows, depth),
        matrix.record(None),
    )
    x[0] = -1
    x[1:, -32:] *= draw.choice([0, 1, 8])
    bound = 2e-6 * x.norm(dim=1).max() * max(weight.abs().max(), 1)
    for passes[0], inputs in (rounded.EXACT_PASSES, x.double()), (1, as_rounded(x, scheme)):
        ours = matmul.linear(x, record, columns, 1)
        assert (ours - inputs @ weight.T).abs().max() <= bound
    for top in rows - 1, draw.randrange(rows):
        assert torch.equal(ours[top:], matmul.linear(x[top:], record, columns, 1))
    x[0, draw.randrange(depth)] = draw.choice([torch.nan, torch.inf, -torch.inf])
    spoiled = matmul.linear(x, record, columns, 1)
    assert not spoiled[0].isfinite().any() and torch.equal(spoiled[1:], ours[1:])


ROWS = [*range(1, 16), 48, 129, 300]


@pytest.mark.parametrize("codec", [INT8, INT4, E2M1])
def test_products(codec):
    draw = random.Random(repr(codec))
    torch.manual_seed(0)
    for rows in ROWS:
        columns, depth = draw.choice([1, 33, 97, 160, 259]), draw.choice([32, 96, 608, 4384])
        scheme = Scheme(codec, draw.choice([32, 64, 96, 128, 608]), torch.bfloat16, codec == INT4)
        assert_right(scheme, random_codes(columns, depth, scheme), rows, draw)


# Between them, these take every branch of a tile. Each compiles a kernel.
UNLIKE = "Q4_K", "Q6_K", "Q3_K", "Q2_K", "IQ2_XS", "IQ4_XS", "Q5_1", "NVFP4", "TQ2_0"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in UNLIKE[:3] else pytest.mark.slow) for n in TYPES]
)
def test_products_of_gguf_types(name):
    draw, kind = random.Random(name), TYPES[name]
    torch.manual_seed(0)
    for rows in ROWS:
        depth = draw.choice([256, 768, 4352] if kind.weights == 256 else [64, 256, 832])
        piece = kind.unpacked(random_blocks(name, draw.choice([1, 33, 97]), depth))
        assert rounded.supports(kind.scheme, depth)
        assert_right(kind.scheme, piece, rows, draw)


@numba.njit
def fill_one_share(x, matrices, out, part, parts):
    return fill_share(x, matrices[0], out, part, parts)


def test_any_number_of_parts_fill_each_cell_once_and_alike():
    torch.manual_seed(0)
    scheme = Scheme(INT8, 32, torch.bfloat16)
    matrix = QuantizedMatrix(160, 64, scheme, Arena(), np.ones(1, np.int64))
    matrix.write(random_codes(160, 64, scheme))
    for rows, parts in product((1, 255, 257, 400, 700), (1, 2, 3, 4, 6, 7, 16)):
        x, record = torch.randn(rows, 64).numpy(), matrix.record(None)
        shares = np.full((parts, rows, 160), np.nan, np.float32)
        assert all(fill_one_share(x, record, shares[part], part, parts) for part in range(parts))
        assert (np.isfinite(shares).sum(0) == 1).all()
        assert np.array_equal(np.nansum(shares, 0), matmul.product(x, record, 160, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "features"),
    [
        ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw"),
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni"),
        ("haswell", "+avx2,+fma,+f16c"),
        ("x86-64", "+sse2"),
    ],
)
def test_products_with_other_instructions(cpu, features):
    if not set(features.split(",")) <= set(simd.FEATURES.split(",")):
        pytest.skip("this processor lacks them")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    tests = ["test_products", *(f"test_products_of_gguf_types[{name}]" for name in UNLIKE)]
    command = [sys.executable, "-m", "pytest", "-q", *(f"{__file__}::{test}" for test in tests)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"{3 + len(UNLIKE)} passed" in run.stdout, run.stdout


@pytest.mark.parametrize(("family", "quantize"), [("llama", "int4"), ("qwen3_moe", "int8")])
def test_output_is_near_the_exact_and_the_same_on_any_split_and_batch(tmp_path, family, quantize):
    model = tiny.save_model(tmp_path, family, intermediate_size=96, moe_intermediate_size=64)
    exact = Chain(model, (0, 4), quantize=quantize).greedy(PROMPTS, 1)
    chains = [
        Chain(model, cuts, quantize=quantize, activations="int8", threads=threads)
        for cuts, threads in (((0, 4), 1), ((0, 1, 3, 4), 2))
    ]
    assert all(steps_of(*chain.stages) == {"FusedStep"} for chain in chains)
    together, alone = chains[0].greedy(PROMPTS, 6), [chains[1].greedy([p], 6)[0] for p in PROMPTS]
    assert all(np.array_equal(a[1], b[1]) for a, b in zip(together, alone, strict=True))
    errors = [
        np.abs(a[1][0] - b[1][0]).max() / np.ptp(b[1]) for a, b in zip(alone, exact, strict=True)
    ]
    assert 1e-5 < np.median(errors) < 0.03


def test_a_stage_that_keeps_anothers_weights_is_fused_too(tmp_path):
    source = ModelSource.find(tiny.save_model(tmp_path, intermediate_size=96))
    given = {"quantize": "int8", "activations": "int8"}
    kept = stage_of(source, [(0, 2)], **given).loaded_weights([(0, 3)])
    assert kept and steps_of(stage_of(source, [(0, 3)], kept=kept, **given)) == {"FusedStep"}


def test_it_is_refused_for_weights_that_are_not_quantized(tiny_model):
    with pytest.raises(ConfigError, match="--activations int8 needs --quantize"):
        inspect_model(load_settings(tiny_model, activations="int8"))
