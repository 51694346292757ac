"""Whole quantized models on the GPU backend, against Transformers on the dequantized weights."""

import pytest
import torch

from cluster.checkpoint.rounding import SCHEMES, rounded
from tests.gpu import DEVICE, TORCH_DEVICE, needs_gpu
from tests.gpu.models import WHOLE, random_prompts, save_two_layers
from tests.parity.gguf import samples
from tests.parity.quantized.models import from_sample, rounded_twin
from tests.support.in_process import Chain, assert_as_transformers, steps_of


def assert_serves_as(folder, twin, **options):
    chain, prompts = (
        Chain(folder, WHOLE, device=DEVICE, dtype="float32", max_graph_seqs=1, **options),
        random_prompts(3),
    )
    assert_as_transformers(twin, prompts, chain.greedy(prompts, 2))
    return chain.stages[0]


@pytest.mark.parametrize(
    "family",
    [
        *(pytest.param(family, marks=pytest.mark.smoke) for family in ("llama", "qwen3_moe")),
        pytest.param("gpt2", marks=pytest.mark.slow),
    ],
)
def test_rounded_while_loading(tmp_path, family):
    model = save_two_layers(tmp_path / "model", family, tie_word_embeddings=True)
    stage = assert_serves_as(model, rounded_twin(model, "int4"), quantize="int4")
    assert steps_of(stage) == {"GraphStep"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "family"),
    [("awq", "mixtral"), ("gptq-reordered", "llama"), ("compressed-fp8-block", "llama")],
)
def test_a_published_layout(tmp_path, sample, family):
    assert_serves_as(*from_sample(sample, tmp_path, family))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "experts"])
def test_a_gguf_file(name):
    path, prompts = samples.sample(name), random_prompts(3)
    chain = Chain(str(path), WHOLE, device=DEVICE, dtype="float32", max_graph_seqs=1)
    samples.assert_as_transformers(path, prompts, chain.greedy(prompts, 2), name != "dense")


@needs_gpu
@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=list(SCHEMES))
def test_a_gpu_rounds_as_a_cpu_does(scheme):
    weights = torch.randn(2048, 4000, generator=torch.Generator().manual_seed(0))
    theirs = rounded(weights.to(TORCH_DEVICE), scheme).widened(scheme)
    assert torch.equal(theirs.cpu(), rounded(weights, scheme).widened(scheme))
