"""A model's own MTP layer as its draft, against Transformers' `MtpModel`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from cluster.config import load_settings
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.engine.speculation.mtp import MtpDrafter
from cluster.engine.speculation.speculator import Speculator
from cluster.errors import ConfigError, ModelError
from cluster.messages import BatchResult, Chunk, Sampling
from cluster.runtime.model_info import inspect_model
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.support import tiny
from tests.support.checkpoints import FILE
from tests.support.in_process import PROMPTS, Chain
from tests.support.mtp import save_with_mtp


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_guesses_are_those_of_transformers(tmp_path, family, monkeypatch):
    model, prompt = save_with_mtp(tmp_path, family), PROMPTS[2]
    chain, sampling = Chain(model, (0, 3, 4), head="mtp"), Sampling()
    chain.allocate(2, chain.pools())
    chain.step([Chunk(prompt[:40], 0, [0, 1], None, next_token=prompt[40])])
    [sample] = chain.step([Chunk(prompt[40:], 40, [0, 1], sampling)])

    main = tiny.oracle(model)
    monkeypatch.setattr(main, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.4\..*"])
    with torch.inference_mode():
        hidden = main.model(torch.tensor([prompt])).last_hidden_state
        ids, positions = (
            torch.tensor([[*prompt[1:], sample.token_id]]),
            torch.arange(len(prompt))[None],
        )
        token, logits, _ = MtpModel.from_pretrained(main)(ids, hidden, None, positions + 1, None)
    assert sample.guess == pytest.approx(
        (token.item(), logits.log_softmax(-1).max().item()), abs=1e-3
    )


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_5_text"])
def test_guesses_that_are_right_or_wrong_change_no_token(tmp_path, family):
    """With so few tokens to choose from, some guesses of a random layer are right.

    A wrong state seldom changes which of them is likeliest, so the logprobs are compared too.
    """
    chain = Chain(
        model := save_with_mtp(tmp_path, family, vocab_size=4, bos_token_id=0, eos_token_id=1),
        (0, 2, 4),
        head="mtp",
    )
    scheduler = Scheduler(16, 2, 32, 2, chain.pools())
    scheduler.speculator = speculator = Speculator(MtpDrafter())
    chain.allocate(16, scheduler.pools)
    prompts = [[token % 4 for token in prompt] for prompt in PROMPTS[1:3]]
    requests = [Request(list(prompt), len(prompt) + 24, Sampling(logprobs=0)) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    outputs = []
    while batches := list(iter(scheduler.next_batch, None)):
        for batch in batches:
            outputs += scheduler.complete(BatchResult(batch.id, chain.step(batch.chunks)))
    for prompt, request in zip(prompts, requests, strict=True):
        assert request.tokens == prompt + tiny.oracle_greedy(model, prompt, 24)
        right = tiny.oracle_logits(model, request.tokens[:-1])[-24:].log_softmax(-1).amax(-1)
        own = [output.sample for output in outputs if output.request is request]
        assert [sample.logprob for sample in own] == pytest.approx(right.tolist(), abs=1e-3)
        # Nor may a wrong guess leave anything in the MTP layer's own KV.
        end, guess = len(request.tokens) - 1, own[-1].guess
        [alone] = chain.step([Chunk(request.tokens[:end], 0, [0, 1, 2], Sampling(), 0)])
        assert guess == pytest.approx(alone.guess, abs=1e-3)
    assert 0 < speculator.accepted < speculator.drafted


def test_the_plan_counts_the_layer_its_kv_and_the_embedding(tmp_path):
    model = save_with_mtp(
        tmp_path,
        "glm4_moe",
        hidden_size=64,
        head_dim=16,
        intermediate_size=96,
        moe_intermediate_size=32,
    )
    assert_planned_bytes(model, Chain(model, (0, 3, 4), head="mtp"), draft="mtp")


def test_a_model_without_the_layer_is_refused(tmp_path):
    model = tiny.save_model(tmp_path, "deepseek_v3", num_nextn_predict_layers=0)
    with pytest.raises(ConfigError, match="config names none"):
        inspect_model(load_settings(model, draft="mtp").pipeline)
    with pytest.raises(ModelError, match="checkpoint stores none"):
        Chain(tiny.save_model(tmp_path, "deepseek_v3"), (3, 4), head="mtp")
    model = save_with_mtp(tmp_path, "deepseek_v3")
    save_file(
        {k: v for k, v in load_file(Path(model, FILE)).items() if "hnorm" not in k},
        Path(model, FILE),
    )
    with pytest.raises(ModelError, match=r"cannot load the MTP layer.*hnorm"):
        Chain(model, (3, 4), head="mtp")
