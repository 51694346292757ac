"""A new quantized type is one codec: the kernels, the loader and the planner follow it."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from cluster.checkpoint.gguf.blocks import TYPES
from cluster.disk import digests
from cluster.kernels.cpu.base import jit
from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.quantized import integer_tile
from cluster.kernels.cpu.quantized.matrix import QuantizedMatrix
from cluster.model.loading import weight_cache
from tests.parity.gguf.edited import keys_of, write
from tests.parity.gguf.samples import sample
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.parity.quantized.test_activations import as_rounded
from tests.support.in_process import PROMPTS, Chain
from tests.support.toy_codec import BLOCK, SCHEME, random_blocks

SLOW = pytest.mark.slow  # Each way compiles a kernel.


@pytest.mark.parametrize(
    "way", ["usual", pytest.param("floats", marks=SLOW), pytest.param("rounded", marks=SLOW)]
)
def test_products_and_lookups(way, monkeypatch):
    if way == "floats":
        monkeypatch.setattr(integer_tile, "supports", lambda *_: False)
    blocks, passes = random_blocks(160, 768), np.ones(1, np.int64) if way == "rounded" else None
    piece, matrix = BLOCK.unpacked(blocks), QuantizedMatrix(160, 768, SCHEME, Arena(), passes)
    matrix.write(piece)
    weight = piece.widened(SCHEME)
    assert matrix.nbytes == 160 * SCHEME.column_bytes(768) == blocks.nbytes
    assert matrix.lookup(torch.arange(160)).equal(weight)
    for rows in 1, 2, 5, 30:
        x = torch.randn(rows, 768)
        right = (as_rounded(x, SCHEME) if way == "rounded" else x.double()) @ weight.double().T
        assert (matmul.linear(x, matrix.record(None), 160, 1) - right).abs().max() < 2e-5


@SLOW
def test_two_stages_give_what_the_same_weights_give_as_floats(tmp_path, monkeypatch):
    monkeypatch.setitem(TYPES, "IQ2_XS", BLOCK)
    packed, wide, kinds = [], [], gguf.GGMLQuantizationType
    for seed, tensor in enumerate(gguf.GGUFReader(sample("dense")).tensors):
        own = same = tensor
        if len(tensor.shape) == 2:
            blocks = random_blocks(*map(int, tensor.shape[::-1]), seed)
            floats = BLOCK.unpacked(blocks).widened(SCHEME).numpy()
            own = tensor._replace(data=blocks, tensor_type=kinds.IQ2_XS)
            same = tensor._replace(data=floats, tensor_type=kinds.F32)
        packed.append(own)
        wide.append(same)
    path = str(write(tmp_path / "toy.gguf", keys_of("dense"), packed))
    chain = Chain(path, (0, 1, 2))
    plain = Chain(str(write(tmp_path / "floats.gguf", keys_of("dense"), wide)), (0, 2))
    for ours, right in zip(chain.greedy(PROMPTS, 3), plain.greedy(PROMPTS, 3), strict=True):
        assert np.abs(ours[1] - right[1]).max() < 1e-3 < np.ptp(right[1])
    assert_planned_bytes(path, chain)


def test_codecs_and_their_readers_import_no_compiler():
    code = "import sys, cluster.checkpoint.gguf.blocks, cluster.checkpoint.rounding; "
    code += "sys.exit(sorted({'numba', 'llvmlite', 'triton'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("key", [jit.cache_folder.__wrapped__, weight_cache._packing_version])
def test_a_changed_codec_drops_the_cached_kernels_and_weights(key, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(digests, "of_code", digests.of_code.__wrapped__)
    before, read = key(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * p.match("codecs/floats.py"))
    assert key() != before
