"""Requests that share a prefix, on real stages in this process."""

import random

import pytest

from tests.support import tiny
from tests.support.inline import InlinePipeline, inline_pipeline, post
from tests.support.live import assert_like_transformers

PREFIX = random.Random(2).choices(range(256), k=100)


def ask(generator, prompt, **fields):
    usual = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    status, reply = post(generator, prompt=prompt, max_tokens=30, **usual | fields)
    assert status == 200, reply
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_hit_changes_no_bit_and_is_reported(tiny_model):
    pipeline = inline_pipeline(tiny_model)
    pipeline.reset(cached=20)
    generator = pipeline.generator()
    first, cached = ask(generator, PREFIX)
    assert cached == 0 and ask(generator, PREFIX) == (first, 96)
    assert ask(generator, PREFIX, cache_salt="another tenant") == (first, 0)
    assert ask(generator, [*PREFIX, *first["token_ids"], 5])[1] == 128  # The next turn of a chat.

    scored, cached = ask(generator, PREFIX, echo=True)
    assert cached == 0 and len(scored["logprobs"]["token_logprobs"]) == 130
    faults = iter([False, False, True])
    pipeline._fault = lambda: next(faults, False)
    assert ask(generator, PREFIX) == (first, 96) and pipeline.losses == 1


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt2", "qwen3_5_text", "deepseek_v32", "deepseek_v4", "llama4_text"]
)
def test_each_kind_of_cache_goes_on_from_a_cached_prefix(tmp_path, family):
    pipeline = InlinePipeline(model := tiny.save_model(tmp_path, family))
    pipeline.reset(cached=20)
    generator = pipeline.generator()
    ask(generator, PREFIX)
    choice, cached = ask(generator, prompt := [*PREFIX[:70], 7])
    logprobs = [[value] for value in choice["logprobs"]["token_logprobs"]]
    assert cached == 64
    assert_like_transformers(model, prompt, choice["token_ids"], logprobs)
