"""The CPU's kernels for recurrent mixers: their results, their state, and where prompts are cut."""

import os
import random
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch

from cluster.messages import Chunk, Sampling
from tests.support import tiny
from tests.support.fusion import is_fused
from tests.support.in_process import stage_of

FIRST = 0, 1  # In each of these models, the first layer is recurrent.
# Heads of 40 have whole vectors and a partial one.
DELTA = {"linear_key_head_dim": 24, "linear_value_head_dim": 40}
MAMBA2 = {"mamba_d_ssm": 160, "mamba_n_heads": 4, "mamba_d_head": 40, "mamba_n_groups": 2}
FACTORS = {"ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 1.5, 0.7, 2.0, 0.3]}
QUICK = [
    ("qwen3_5_text", DELTA),
    ("qwen3_next", {}),
    ("kimi_linear", {"linear_head_dim": 20}),
    ("nemotron_h", {"mamba_head_dim": 32}),
    ("falcon_h1", MAMBA2 | FACTORS | {"mamba_rms_norm": True}),
    ("jamba", {"hidden_size": 44}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 7}),
]
SLOW = [
    ("qwen3_5_text", {"linear_conv_kernel_dim": 2}),
    ("olmo_hybrid", {}),
    ("qwen4_text", {"output_gate_type": "sigmoid"}),
    ("falcon_h1", MAMBA2 | {"mamba_rms_norm": False}),
    ("falcon_h1", MAMBA2 | {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
    *((family, {}) for family in ("granitemoehybrid", "bamba", "mamba2", "mamba", "falcon_mamba")),
]
TOKENS = 75


def opened(model, **options):
    stage = stage_of(model, [FIRST], **options)
    stage.allocate(3, 8)
    for pool in pools_of(stage):
        pool.fill_(torch.nan)  # A new request must not read what its slot held.
    return stage


def pools_of(stage):
    return [pool for mixer in stage._runner.mixers for pool in mixer.slots.values()]


@torch.inference_mode()
def run(stage, *spans):
    """Each span is a start, an end, the slot that it reads and the one that it writes."""
    chunks = [
        Chunk([0] * (end - start), start, [0, 1, 2], Sampling(), write, from_slot=read)
        for start, end, read, write in spans
    ]
    runner, seeded = stage._runner, torch.Generator().manual_seed(0)
    rows = torch.randn(TOKENS, runner.traced_model.config.hidden_size, generator=seeded)
    runner.inputs, [mixer] = runner.backend.inputs(chunks), runner.mixers
    return mixer.module(rows[runner.inputs.positions][None])[0].numpy()


@pytest.fixture(
    scope="module",
    params=[*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)],
    ids=lambda case: case[0],
)
def model(request, tmp_path_factory):
    family, options = request.param
    return tiny.save_model(tmp_path_factory.mktemp(family), family, **options)


def test_a_mixer_gives_what_its_module_does_and_the_same_bits_however_a_prompt_is_cut(model):
    ours, theirs, end = opened(model, threads=2), opened(model, fuse=False), TOKENS
    assert all(is_fused(mixer.module) for mixer in ours._runner.mixers)
    whole = run(ours, (0, end, None, 0))
    np.testing.assert_allclose(whole, run(theirs, (0, end, None, 0)), rtol=1e-4, atol=2e-4)
    for pool, expected in zip(pools_of(ours), pools_of(theirs), strict=True):
        torch.testing.assert_close(pool[0], expected[0], rtol=1e-4, atol=1e-4)

    for seed in range(4):
        dice, slot, spans = random.Random(seed), 1, []
        ours._backend.threads = 1 + seed % 2
        for start, stop in pairwise(sorted({0, 1, 2, *dice.sample(range(end), 4 * seed), end})):
            # A chunk may leave the slot that it reads as a snapshot.
            spans.append((start, stop, slot, slot := dice.choice([slot, dice.randrange(1, 8)])))
        cuts = sorted({0, *dice.sample(range(len(spans)), 2), len(spans)})
        pieces = [run(ours, *spans[first:last]) for first, last in pairwise(cuts)]
        assert np.array_equal(np.concatenate(pieces), whole)
        assert all(torch.equal(pool[slot], pool[0]) for pool in pools_of(ours))

    run(ours, (0, 40, None, 1))
    snapshots = [pool[1].clone() for pool in pools_of(ours)]
    together = run(ours, (40, 41, 1, 2), (0, 3, None, 3), (40, 44, 1, 4))
    assert np.array_equal(together, whole[[40, 0, 1, 2, 40, 41, 42, 43]])
    assert all(map(torch.equal, snapshots, (pool[1] for pool in pools_of(ours))))


def test_a_limit_on_mamba_2s_steps_holds_for_lone_tokens_too(tmp_path):
    model = tiny.save_model(tmp_path, "mamba2", time_step_limit=(0.0, 1e3))
    stages = [stage_of(model, [FIRST], warm=False, fuse=fuse) for fuse in (True, False)]
    for stage in stages:  # A trace refuses limits that it reaches, since its module ignores them.
        stage._runner.mixers[0].module.time_step_limit = 0.02, 0.05
        stage.warm_up()
    whole, alone = (0, TOKENS, None, 0), [(at, at + 1, 0, 0) for at in range(TOKENS)]
    np.testing.assert_allclose(run(stages[0], *alone), run(stages[1], whole), rtol=1e-4, atol=2e-4)


@pytest.mark.slow
def test_the_same_on_a_processor_without_avx512():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    subprocess.run(command, env=os.environ | avx2, check=True)
