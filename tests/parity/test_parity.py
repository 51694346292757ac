"""Stages against Transformers in float32."""

import gc
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster.errors import ConfigError
from cluster.model.backends.cpu_experts import PackedProduct
from tests.support import tiny
from tests.support.in_process import PROMPTS, Chain, assert_right_at_every_cut, steps_of


def expected_from(model, prompts, count):
    answers = [tiny.oracle_greedy(model, prompt, count) for prompt in prompts]
    return [
        (answer, tiny.oracle_logits(model, prompt + answer[:-1])[-count:].numpy())
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def assert_same(results, expected):
    for (tokens, logits), (right_tokens, right_logits) in zip(results, expected, strict=True):
        assert tokens == right_tokens
        assert np.abs(logits - right_logits).max() < 1e-3


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MECHANISMS, *tiny.MULTIMODAL])
def test_every_family_at_every_cut(tmp_path, family):
    cuts, layers = ((1,), 5) if family.startswith("gemma4") else ((1, 2, 3), 4)
    cuts = (1, 3) if family == "glm_moe_dsa" else cuts  # Layer 2 uses the index of layer 1.
    assert_right_at_every_cut(tiny.save_model(tmp_path, family), cuts, layers)


def test_shared_kv_is_held_once_and_never_cut_from_its_readers(tmp_path):
    model = tiny.save_model(tmp_path, "gemma4_text")
    assert list(Chain(model, (0, 5)).stages[0]._runner.caches) == [0, 1, 2]
    with pytest.raises(ConfigError, match=r"cut before layer 3.*legal cuts are before layers: 1$"):
        Chain(model, (0, 3, 5))


def test_per_layer_inputs_pass_through_a_middle_stage(tmp_path):
    model = tiny.save_model(tmp_path, "gemma4_text", num_kv_shared_layers=0)
    assert_same(Chain(model, (0, 1, 3, 5)).greedy(PROMPTS, 4), expected_from(model, PROMPTS, 4))


def test_only_the_chosen_experts_are_multiplied(tmp_path):
    chain, used = Chain(tiny.save_model(tmp_path, "mixtral"), (0, 4), fuse=False), []
    [experts] = chain.stages[0]._traced_model.experts(0)
    for matrix in experts.matrices.values():
        matrix.products[:] = [lambda x, p=p: used.append(len(x)) or p(x) for p in matrix.products]
    chain.greedy([[5]], 1)
    assert used == [1] * 4  # Two of the eight, each with two matrices.


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_precision_of_checkpoint(tmp_path, family, dtype):
    model = tiny.save_model(tmp_path, family, dtype)
    assert_same(Chain(model, (0, 1, 4)).greedy(PROMPTS, 8), expected_from(model, PROMPTS, 8))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rotary_positions(tmp_path, rope):
    model = tiny.save_model(tmp_path, rope_parameters=rope | {"rope_theta": 1000.0})
    assert_same(Chain(model, (0, 2, 4)).greedy(PROMPTS, 8), expected_from(model, PROMPTS, 8))


TEXTS = ["The capital of France is", "def fibonacci(n):\n" + "    # Say it again.\n" * 9]


def real_model_on(model, splits, texts=TEXTS, count=16):
    """The results on each split, and a function from a precision to Transformers' logits."""
    prompts, stages = AutoTokenizer.from_pretrained(model)(texts)["input_ids"], {}
    results = [
        Chain(model, cuts, built=stages).greedy(prompts, count, budget=48) for cuts in splits
    ]

    stages.clear()  # The oracle needs their memory.
    gc.collect()

    def logits_in(dtype):
        oracle = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation="eager"
        )
        oracle.requires_grad_(False)
        return [
            oracle(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=count).logits[0].numpy()
            for prompt, (tokens, _) in zip(prompts, results[0], strict=True)
        ]

    return results, logits_in


def test_smollm2_on_one_to_four_stages():
    splits = [(0, 30), (0, 17, 30), (0, 1, 17, 30), (0, 1, 17, 29, 30)]
    on_each_split, logits_in = real_model_on(tiny.SMOLLM2, splits)
    expected = [(logits.argmax(axis=1).tolist(), logits) for logits in logits_in(torch.float32)]
    for results in on_each_split:
        assert_same(results, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cuts"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", (0, 13, 24)),
        ("HuggingFaceTB/SmolLM3-3B", (0, 19, 36)),
    ],
)
def test_published_weights_on_two_stages(model, cuts):
    [results], logits_in = real_model_on(model, [cuts])
    assert_same(
        results, [(rows.argmax(axis=1).tolist(), rows) for rows in logits_in(torch.float32)]
    )


@pytest.mark.slow
def test_gpt2_is_as_close_to_float64_as_transformers_own_float32(monkeypatch):
    texts = [*TEXTS, "Once upon a time,", "1, 2, 3, 5, 8,", "Dear Sir,", "In 1969, the"]
    texts += ["import numpy as", "Bonjour, je"]
    splits = [(0, 12), (0, 7, 12), (0, 1, 7, 12), (0, 1, 7, 11, 12)]
    on_each_split, logits_in = real_model_on(tiny.GPT2, splits, texts, 48)
    exact, theirs = (np.concatenate(logits_in(dtype)) for dtype in (torch.float64, torch.float32))

    def errors(logits):
        """At a few positions GPT-2 magnifies rounding a hundredfold, into a shift of all logits.

        Its size is a matter of luck, so shifts count only through the median.
        """
        error = logits - exact
        spreads = error.std(axis=1)
        return np.array([np.median(np.abs(error).mean(axis=1)), spreads.mean(), spreads.max()])

    def is_close(results):
        logits = np.concatenate([logits for _, logits in results])
        return (errors(logits) <= [1.25, 1.25, 2] * errors(theirs)).all()

    for results in on_each_split:
        assert [token for tokens, _ in results for token in tokens] == exact.argmax(1).tolist()
        assert is_close(results)

    def multiply_coarsely(product, x, multiply=PackedProduct.__call__):
        """The bound must show a loss of the last 5 of an input's 24 bits."""
        return multiply(product, ((x.view(torch.int32) + 16) & -32).view(torch.float32))

    monkeypatch.setattr(PackedProduct, "__call__", multiply_coarsely)
    assert not is_close(real_model_on(tiny.GPT2, splits[:1], texts, 48)[0][0])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "mistral", "qwen2", "qwen3", "granite", "smollm3")),
        *((family, {}) for family in ("gemma2", "gemma3_text")),
        *((family, {}) for family in ("qwen2_moe", "qwen3_moe", "glm4_moe")),
        *((family, {"intermediate_size": 96}) for family in ("granitemoe", "mixtral", "olmoe")),
    ],
)
def test_fused_path_is_taken_and_agrees_with_the_general_one(tmp_path, family, options):
    model = tiny.save_model(tmp_path, family, **options)
    fused, general = Chain(model, (0, 2, 4)), Chain(model, (0, 2, 4), fuse=False)
    assert [stage.compiler.fused for stage in fused.stages] == [{0, 1}, {2, 3}]
    assert steps_of(*fused.stages) == {"FusedStep"}
    assert not any(stage.compiler.fused for stage in general.stages)
    assert_same(found := fused.greedy(PROMPTS, 8), general.greedy(PROMPTS, 8))
    other = Chain(model, (0, 1, 4), threads=2).greedy(PROMPTS[::-1], 8)[::-1]
    assert all(np.array_equal(a[1], b[1]) for a, b in zip(found, other, strict=True))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_logits_do_not_depend_on_batch_chunks_threads_or_split(tmp_path, family):
    model = tiny.save_model(tmp_path, family, dtype=torch.bfloat16)
    alone = [Chain(model, (0, 4)).greedy([prompt], 8, budget=512)[0] for prompt in PROMPTS]
    for cuts, budget, threads in [((0, 1, 4), 5, 1), ((0, 2, 3, 4), 33, 2), ((0, 4), 1, 2)]:
        together = Chain(model, cuts, threads=threads).greedy(PROMPTS, 8, budget=budget)
        for (_, logits), (_, right) in zip(together, alone, strict=True):
            assert np.array_equal(logits, right)


@pytest.mark.parametrize("family", ["deepseek_v4", "llama4_text", "mistral"])
def test_a_long_prompt_through_a_window_pool_that_holds_little_of_it(tmp_path, family):
    model, prompts = tiny.save_model(tmp_path, family), [(PROMPTS[2] * 7)[:400], PROMPTS[1]]
    chain = Chain(model, (0, 2, 4))
    chain.pools = partial(chain.pools, window_tokens=96)
    assert_same(chain.greedy(prompts, 4, budget=100), expected_from(model, prompts, 4))


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("bfloat16", 0.1), ("int8", 0.2)])
def test_rounded_kv_stays_close(tmp_path, kv_dtype, tolerance):
    model = tiny.save_model(tmp_path, "qwen2")
    results = Chain(model, (0, 1, 4), kv_dtype=kv_dtype).greedy(PROMPTS, 4)
    for prompt, (tokens, logits) in zip(PROMPTS, results, strict=True):
        right = tiny.oracle_logits(model, prompt + tokens[:-1])[-4:].numpy()
        assert 1e-4 < np.abs(logits - right).max() < tolerance
