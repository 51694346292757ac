"""A link that is added to `LINKS` carries everything, with no other change."""

import psutil
import pytest

from cluster.runtime.executor import ray_executor
from cluster.runtime.transport import links
from serving import LLM
from tests.support import unix_link
from tests.support.faults import REQUESTS, Traffic, repartition
from tests.support.live import assert_like_transformers


@pytest.mark.skipif(not psutil.LINUX, reason="the link's names are Linux's")
@pytest.mark.usefixtures("shared_ray")
def test_batches_results_edits_ranks_steps_and_kv_all_take_a_new_link(tiny_model, monkeypatch):
    class WithNoOther(unix_link.UnixWorker):
        def on_offer(self, call):
            assert call.link == "unix"
            return super().on_offer(call)

    monkeypatch.setattr(links, "LINKS", unix_link.with_unix_first())
    monkeypatch.setattr(ray_executor, "StageWorker", WithNoOther)
    with LLM(tiny_model, tp=[1, 2], spares=0, kv_mirror="off") as llm:
        assert [stage["link"] for stage in llm.describe()["stages"]] == [None, "unix"]
        [answer] = llm.generate([5, 6, 7], max_tokens=5, ignore_eos=True, logprobs=20)
        tops = [list(top.values()) for top in answer.top_logprobs]
        assert_like_transformers(tiny_model, answer.prompt_token_ids, answer.token_ids, tops)
        assert llm.generate([5], max_tokens=1, logit_bias={9: 100})[0].token_ids == [9]
        traffic = Traffic.through(llm, REQUESTS[:1])
        traffic.survives_move(lambda: repartition(llm, layers=[1, 3]))
