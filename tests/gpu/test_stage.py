"""Whole tiny models on the GPU backend, against Transformers in float32."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cluster.errors import ConfigError
from cluster.kernels.gpu import cuda
from cluster.messages import BLOCK_TOKENS, Chunk, Sampling
from cluster.model.backends.cuda import CudaBackend
from cluster.model.layers import recurrent
from tests.gpu import DEVICE, ON_GPU, TORCH_DEVICE, needs_gpu
from tests.gpu.models import WHOLE, open_stage, random_prompts, save_two_layers
from tests.support import tiny
from tests.support.in_process import (
    Chain,
    assert_as_transformers,
    assert_scores_as_transformers,
    steps_of,
)
from tests.support.mtp import save_with_mtp

EXACT = {"device": DEVICE, "dtype": "float32"}
LOGPROB_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}  # As docs/gpu.md states them.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_two_layers(tmp_path_factory.mktemp("llama"))


def skip_without_cpu_kernels():
    for package in ("numba", "platformdirs"):
        pytest.importorskip(package, reason=f"a CPU stage needs {package}")


@pytest.mark.parametrize(
    "family",
    [
        *(pytest.param(family, marks=pytest.mark.smoke) for family in ("llama", "qwen3_moe")),
        *(family for family in tiny.FAMILIES if family != "llama"),
    ],
)
def test_every_family(tmp_path, family):
    model, prompts = save_two_layers(tmp_path, family), random_prompts(39)
    chain = Chain(model, (0, 1, 2), max_graph_seqs=1, **EXACT)
    assert_as_transformers(model, prompts, chain.greedy(prompts, 8 if ON_GPU else 2, budget=64))
    assert steps_of(*chain.stages) == {"GraphStep"}


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in tiny.MECHANISMS if name != "qwen3_moe"])
def test_experts_sinks_latents_state_and_shared_kv(tmp_path, family):
    model, prompts = tiny.save_model(tmp_path, family), random_prompts(12, 2)
    chain = Chain(
        model, (0, 1, tiny.oracle(model).config.num_hidden_layers), max_graph_seqs=2, **EXACT
    )
    assert_as_transformers(model, prompts, chain.greedy(prompts, 2, budget=10))
    assert steps_of(*chain.stages) == {"GraphStep"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        "qwen3_next",
        "deepseek_v32",
        "deepseek_v4",
        "llama4_text",
        "qwen4_moe_text",
        "jamba",
    ],
)
def test_experts_and_state_in_16_bits(tmp_path, family):
    # Every expert is chosen, or rounding could change the choice.
    every = {"num_experts_per_tok": 8} | ({"topk_group": 2} if family == "deepseek_v32" else {})
    model = tiny.save_model(tmp_path, family, torch.float16, **every)
    prompts = random_prompts(5)
    [(tokens, logits)] = Chain(model, (0, 4), device=DEVICE, max_graph_seqs=1).greedy(
        prompts, 2, budget=3
    )
    right = tiny.oracle_logits(model, prompts[0] + tokens[:-1])[-2:].log_softmax(1)
    error = torch.from_numpy(logits).log_softmax(1) - right
    assert error.gather(1, right.topk(5).indices).abs().max() < LOGPROB_TOLERANCES[torch.float16]


def test_a_family_that_overflows_float16_is_not_put_in_it_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "has_bfloat16", lambda _: False)
    model = save_two_layers(tmp_path, "gemma2", torch.bfloat16)
    with pytest.raises(ConfigError, match=r"overflows in float16.*--dtype float32"):
        open_stage(model, warm=False)
    assert open_stage(model, warm=False, max_graph_seqs=0, dtype="float16").dtype == torch.float16


@pytest.mark.slow
def test_mtp_and_int8_kv_as_on_a_cpu(tmp_path):
    skip_without_cpu_kernels()
    model, found = save_with_mtp(tmp_path, "glm4_moe"), []
    for options in {}, EXACT | {"max_graph_seqs": 1}:
        chain = Chain(model, (0, 4), head="mtp", kv_dtype="int8", **options)
        chain.allocate(1, chain.pools())
        chunks = Chunk([1, 2, 3], 0, [0], Sampling()), Chunk([4], 3, [0], Sampling())
        found.append([x for chunk in chunks for x in chain.step([chunk])[0].guess])
    assert found[1] == pytest.approx(found[0], abs=0.02)


def test_chunks_decodes_and_preemption_together(model):
    chain, prompts = Chain(model, WHOLE, max_graph_seqs=4, **EXACT), random_prompts(31, 1, 40)
    assert_as_transformers(model, prompts, chain.greedy(prompts, 4, budget=24, blocks=4))
    assert chain.scheduler.preemptions > 0


def test_longrope_keeps_its_short_factors(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1000.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12, "factor": 8.0}
    model, prompts = save_two_layers(tmp_path, rope_parameters=rope), random_prompts(20)
    assert_as_transformers(model, prompts, Chain(model, WHOLE, **EXACT).greedy(prompts, 1, 64))


@pytest.mark.parametrize(
    "family", [pytest.param("llama", marks=pytest.mark.smoke), "gpt2", "gemma2"]
)
@pytest.mark.parametrize("dtype", LOGPROB_TOLERANCES)
def test_logprobs_in_16_bits(tmp_path, family, dtype):
    model, prompts = save_two_layers(tmp_path, family, dtype), random_prompts(20)
    chain = Chain(model, (0, 1, 2), device=DEVICE, max_graph_seqs=2)
    assert {stage.dtype for stage in chain.stages} == {dtype}
    [(tokens, logits)] = chain.greedy(prompts, 2, budget=64)
    right = tiny.oracle_logits(model, prompts[0] + tokens[:-1])[-2:].log_softmax(1)
    error = torch.from_numpy(logits).log_softmax(1) - right
    assert error.gather(1, right.topk(5).indices).abs().max() < LOGPROB_TOLERANCES[dtype]


def test_float32_weights_are_held_in_16_bits_and_a_tied_one_once(tmp_path):
    model = save_two_layers(tmp_path, tie_word_embeddings=True)
    stage = open_stage(model, max_graph_seqs=0)
    assert stage.weight_bytes == 2 * tiny.oracle(model).num_parameters()
    assert stage.kv_bytes_per_token == 2 * (2 * 24 * 2)  # Layers * (key and value, size, bytes)


@pytest.mark.parametrize("devices", [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_cpu_stage_and_a_gpu_stage_are_neighbours(model, devices):
    skip_without_cpu_kernels()
    chain, prompts = Chain(model, (0, 1, 2), devices, dtype="float32"), random_prompts(9)
    assert_as_transformers(model, prompts, chain.greedy(prompts, 2))


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_boundary_of_any_kind_is_taken_and_left_unchanged(model, device):
    if device == "cpu":
        skip_without_cpu_kernels()
    stage, chunks = open_stage(model, [(1, 2)], device=device), [Chunk([1, 2], 0, [0], Sampling())]
    hidden = torch.arange(-48, 48).view(2, 48) / 16  # Exact in every precision.
    read_only = hidden.numpy().copy()
    read_only.flags.writeable = False
    forms = [read_only, read_only.astype(np.float16), hidden.double().T.contiguous().T]
    forms += [hidden.to(TORCH_DEVICE, torch.bfloat16), hidden]
    first, *rest = (stage.forward((1, 2), chunks, {"hidden": form}).logits for form in forms)
    assert all((logits == first).all() for logits in rest)
    assert np.array_equal(hidden, read_only)


def test_a_step_samples_and_nan_fails_only_its_own_request(model):
    stage = open_stage(model, [(1, 2)], max_graph_seqs=4)
    sampling = Sampling(temperature=1.0, seed=3, logprobs=2)
    chunks = [Chunk([1], 0, [block], sampling) for block in range(3)]
    hidden = torch.ones(3, 48)
    hidden[1] = torch.nan
    first, failed, last = stage.step((1, 2), chunks, {"hidden": hidden})
    assert first == last and first.error is None and len(first.top) == 2
    assert "NaN" in failed.error
    assert stage.step((1, 2), [Chunk([1], 0, [0], None)], {"hidden": hidden[:1]}) == []


def test_blocks_that_fit_leave_room_for_the_trial_step(model, monkeypatch):
    stage, trials = open_stage(model, max_graph_seqs=2), []
    block_bytes = BLOCK_TOKENS * stage.kv_bytes_per_token
    monkeypatch.setattr(cuda, "peak_bytes", lambda work, _: work() or 3 * block_bytes + 1)
    step = stage.step
    monkeypatch.setattr(stage, "step", lambda *args: trials.append(args[1]) or step(*args))
    assert stage.blocks_that_fit(stage.weight_bytes + 10 * block_bytes, 70, 3) == 6
    assert [len(chunk.token_ids) for chunk in trials[0]] == [23, 23, 24]
    assert stage.blocks_that_fit(stage.weight_bytes, 1, 3) == 0


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        result = operation(*args, **options or {})
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def test_mamba_2_takes_no_more_memory_for_many_requests_or_a_long_prompt(tmp_path):
    """Transformers pads each request to a chunk of the scan, and squares that."""
    model = save_two_layers(tmp_path, "bamba", mamba_chunk_size=256, max_position_embeddings=1024)
    stage, peaks = open_stage(model, [(0, 1)], max_graph_seqs=0, dtype="float32"), []
    for count, length in (1, 8), (16, 8), (1, 1024):
        with LargestTensor() as largest:
            stage.step((0, 1), [Chunk([1] * length, 0, [0] * 32, None, 0)] * count, {})
        peaks.append(largest.nbytes)
    assert len(set(peaks)) == 1


def test_mamba_2_is_right_across_the_pieces_of_its_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent, "_SCAN_TOKENS", 8)
    model, prompts = save_two_layers(tmp_path, "bamba", mamba_chunk_size=4), random_prompts(19, 19)
    chain = Chain(model, WHOLE, max_graph_seqs=2, **EXACT)
    assert_as_transformers(model, prompts, chain.greedy(prompts, 2, budget=64))


def test_blocks_that_fit_on_a_cpu(model):
    skip_without_cpu_kernels()
    stage = open_stage(model, device="cpu")
    budget = stage.weight_bytes + 10 * BLOCK_TOKENS * stage.kv_bytes_per_token
    assert [stage.blocks_that_fit(size, 64, 8) for size in (budget, budget - 1, 0)] == [10, 9, 0]


@needs_gpu
@pytest.mark.smoke
def test_a_full_pool_and_the_largest_step_stay_within_the_budget(tmp_path):
    model, budget = save_two_layers(tmp_path, hidden_size=256, vocab_size=50_000), 1 << 30
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    stage = open_stage(model)
    blocks = stage.blocks_that_fit(budget, 2048, 64)
    stage.allocate(blocks)
    sampling = Sampling(temperature=1.0, top_p=0.9, logprobs=5)
    stage.step(WHOLE, [Chunk([1] * 32, 0, [blocks - 1 - i], sampling) for i in range(64)], {})
    # The allowance is for cuBLAS's workspace and the allocator's rounding.
    assert budget / 2 < torch.cuda.memory_reserved() - before < budget + (128 << 20)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "there is no device cuda:99"), ("gpu", "not 'gpu'")]
)
def test_a_wrong_device_is_refused(model, device, message):
    with pytest.raises(ConfigError, match=message):
        open_stage(model, device=device)


def test_a_gpu_without_bfloat16_takes_float16(monkeypatch):
    monkeypatch.setattr(cuda, "has_bfloat16", lambda _: False)
    assert CudaBackend(DEVICE, "auto", torch.bfloat16).dtype == torch.float16
    with pytest.raises(ConfigError, match="use dtype float16"):
        CudaBackend(DEVICE, "bfloat16", torch.bfloat16)


def test_a_prompt_is_scored_as_transformers_scores_it(tmp_path):
    model = save_two_layers(tmp_path)
    chain = Chain(model, (0, 1, 2), device=DEVICE, dtype="float32", max_graph_seqs=1)
    assert_scores_as_transformers(chain, model, *random_prompts(5))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_image(tmp_path, family):
    pytest.importorskip("fastapi", reason="images are read by the serving layer")
    from tests.parity import test_images as images

    model, parts = images.multimodal.save(tmp_path, family), ["a", images.noise(0, 24, 16), "b"]
    generator = images.generator_for(model, stage_options=EXACT | {"max_graph_seqs": 1})
    reply = images.ask(generator, images.asking(*parts))
    images.assert_as_transformers(reply, images.multimodal.oracle(model, parts, 5))
