"""Small tools for tests that run real processes."""

import contextlib
import json
import time

import numpy as np
import psutil

from tests.support import tiny


def wait_until(condition, seconds=90, every_s=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(every_s)
    return result


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def events(response):
    """The JSON of each event in a stream, which must be well formed and end with [DONE]."""
    *blocks, done, rest = response.read().decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks if block[0] != ":"]


def assert_like_transformers(model, prompt, tokens, top_logprobs):
    """Greedy tokens, and for each the likeliest logprobs, best first."""
    logits = tiny.oracle_logits(model, prompt + tokens[:-1])[-len(tokens) :]
    assert tokens == logits.argmax(-1).tolist()
    expected = logits.log_softmax(-1).topk(len(top_logprobs[0])).values.numpy()
    assert np.abs(np.array(top_logprobs) - expected).max() < 1e-3
