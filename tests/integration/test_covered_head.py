"""One GGUF file on the head alone, no setting changed, and the head loses power."""

import shutil

import pytest

from tests.cluster.jobs import PROMPT, ask
from tests.parity.gguf.samples import sample
from tests.support import hosts
from tests.support.live import wait_until
from tests.support.needs import unavailable


def tokens(host):
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return ask(host, "/v1/completions", body).raise_for_status().json()["choices"][0]["token_ids"]


def survived_losses(host):
    losses = ask(host, "/v1/pipeline").json()["cover"]["losses"]
    return {loss["address"] for loss in losses if loss["served"] == "fully"}


@pytest.mark.slow
def test_the_others_serve_from_their_copies_and_cover_each_other():
    if reason := hosts.why_unavailable():
        unavailable(reason)
    with hosts.bare_hosts(3) as (_, head, second, third):
        shutil.copy(sample("qwen3"), head.disk)
        join = head.run("stagecoach", "up").stdout.split()
        for process in [host.start(*join) for host in (second, third)]:
            assert process.wait(300) == 0, process.communicate()
        head.run("stagecoach", "serve", "qwen3.gguf", "--detach")
        left = {second.address, third.address}
        wait_until(lambda: survived_losses(head) == {head.address, *left}, every_s=0.5)
        expected = tokens(third)

        with head.unplugged():
            head.lose_power()
            wait_until(lambda: survived_losses(third) == left, 180, every_s=0.5)
            assert tokens(third) == expected
