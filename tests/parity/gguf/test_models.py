"""Whole models, from files that `llama-quantize` made."""

import itertools
import math

import gguf
import numpy as np
import pytest
from transformers import AutoTokenizer

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.source import ModelSource
from serving.core.text.loading import load_tokenizer
from tests.parity.gguf.edited import keys_of, write
from tests.parity.gguf.samples import (
    LOSSLESS,
    NAMES,
    assert_as_transformers,
    random_blocks,
    sample,
    two_stages,
)
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.support.in_process import PROMPTS, Chain, stage_of, steps_of

# Transformers reads every setting of these by itself.
READ_WHOLE = "dense", "lfm2", "qwen35moe"
QUICK = "dense", "experts", "gpt-oss"


def test_the_samples_have_every_type_of_the_usual_mixes():
    readers = [gguf.GGUFReader(sample(name)) for name in NAMES]
    usual = {name for name in TYPES if name.startswith(("Q", "MX"))}
    assert {t.tensor_type.name for r in readers for t in r.tensors} >= {*usual, *FLOATS}


@pytest.mark.slow
def test_a_mix_of_all_types_gives_what_the_same_weights_give_as_floats(tmp_path):
    names, used = itertools.cycle(reversed(TYPES)), set()
    for model in "dense", "experts":
        packed, wide, name = [], [], ""
        for seed, tensor in enumerate(gguf.GGUFReader(sample(model)).tensors):
            own = same = tensor
            if tensor.tensor_type.name in TYPES and not tensor.shape[0] % 256:
                name = name if "up_exps" in tensor.name else next(names)  # As the gate's.
                (depth, *rest), kind = map(int, tensor.shape), gguf.GGMLQuantizationType[name]
                blocks = random_blocks(name, math.prod(rest), depth, seed).reshape(*rest[::-1], -1)
                own = tensor._replace(data=blocks, tensor_type=kind)
                same = own._replace(data=gguf.dequantize(blocks, kind), tensor_type=kind.F32)
                used.add(name)
            packed.append(own)
            wide.append(same)
        path = write(tmp_path / f"{model}.gguf", keys_of(model), packed)
        plain = two_stages(write(tmp_path / f"{model}-floats.gguf", keys_of(model), wide))
        chain = two_stages(path)
        for ours, right in zip(chain.greedy(PROMPTS, 3), plain.greedy(PROMPTS, 3), strict=True):
            assert np.abs(ours[1] - right[1]).max() < 1e-3 * np.ptp(right[1])
        assert_planned_bytes(str(path), chain)
    assert used == set(TYPES)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in NAMES]
)
def test_two_stages_give_what_transformers_gives(name):
    chain = two_stages(sample(name))
    results = chain.greedy(PROMPTS, 5)
    if name in LOSSLESS:
        first = np.stack([logits[0] for _, logits in results])
        assert np.abs(first - np.load(sample(name).with_suffix(".npy"))).max() < 1e-3
    else:
        assert_as_transformers(sample(name), PROMPTS, results, name not in READ_WHOLE)
    if name in ("dense", "experts"):
        assert steps_of(*chain.stages) == {"FusedStep"}
        assert_planned_bytes(str(sample(name)), chain)
        held = sum(stage.weight_bytes for stage in chain.stages)
        assert held < 1.2 * sample(name).stat().st_size  # Both stages hold a tied embedding.


@pytest.mark.slow
def test_rounded_activations_stay_near():
    exact, near = (
        Chain(str(sample("dense")), (0, 2), **given).greedy(PROMPTS, 1)
        for given in ({}, {"activations": "int8"})
    )
    errors = [np.abs(a[1] - b[1]).max() / np.ptp(b[1]) for a, b in zip(near, exact, strict=True)]
    assert 1e-5 < np.median(errors) < 0.05


def test_a_stage_reads_only_its_own_tensors(tmp_path):
    """The other layer's are made NaN."""
    data, path = bytearray(sample("experts").read_bytes()), tmp_path / "spoiled.gguf"
    for tensor in gguf.GGUFReader(sample("experts")).tensors:
        if tensor.name.startswith(("blk.1.", "output")):
            data[tensor.data_offset : tensor.data_offset + tensor.n_bytes] = (
                b"\xff" * tensor.n_bytes
            )
    path.write_bytes(data)
    chain = Chain(str(sample("experts")), (0, 1, 2))
    right = chain.greedy(PROMPTS, 2)
    chain.stages[0] = stage_of(path, [(0, 1)])
    for (_, ours), (_, theirs) in zip(chain.greedy(PROMPTS, 2), right, strict=True):
        assert np.array_equal(ours, theirs)


def test_the_tokenizer_and_the_template_are_the_files():
    path, text = sample("dense"), "hello wörld 1234 <s>\n\n  ta"
    ours = load_tokenizer(ModelSource.find(str(path)).folder(), None)
    theirs = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    assert ours.encode(text) == theirs.encode(text) and ours.decode(ours.encode(text)) == text
    chat = ours.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "<s>[user]hi"
