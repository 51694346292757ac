"""Real actors on a Ray that claims GPUs. `test_benchmark.py` adds a kill and a move over NCCL."""

import sys

import pytest
import ray

import serving
from cluster.runtime.nodes.doctor import examine
from cluster.runtime.ray_env import compat
from tests.gpu import ON_GPU
from tests.gpu.models import save_two_layers
from tests.support import strict_nccl, tiny
from tests.support.claimed_gpus import claimed_gpus
from tests.support.faults import Traffic, actors_of
from tests.support.live import wait_until

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-ins are for a machine with no GPU")
SMALL = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 1}
REQUEST = {"prompt": [7, 8], "max_tokens": 6, "temperature": 0, "ignore_eos": True}


def spoil_gpu(_):
    def finish(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    sys.modules["cluster.kernels.gpu.cuda"].finish = finish


@pytest.mark.slow
def test_auto_falls_back_on_sockets_and_an_unusable_gpu_gets_a_new_process(tmp_path):
    model, broken = save_two_layers(tmp_path), {strict_nccl.FORMING_S: "9999", "CC": "no-such-cc"}
    with claimed_gpus(2, **broken):
        [problem] = examine(None, 60)["problems"]
        assert "cannot run GPU kernels without a C compiler (no-such-cc)" in problem
        wait_until(lambda: ray.available_resources().get("GPU") == 2)  # Its probe had them.
        with serving.LLM(model, stages=2, stage_timeout=6, **SMALL) as llm:
            [event] = llm.describe()["events"]
            assert event["kind"] == "link_fallback" and "by socket, since NCCL" in event["detail"]
            [answer] = llm.generate([7, 8], max_tokens=3, ignore_eos=True)
            assert answer.token_ids == tiny.oracle_greedy(model, [7, 8], 3)

            traffic = Traffic.through(llm, [REQUEST])
            before = traffic.pids()
            with traffic.expecting("recovered") as events:
                ray.get(compat.call_in_actor(*actors_of(llm, [0]), spoil_gpu))
            assert "its GPU failed: RuntimeError: CUDA error" in events[0]["detail"]
            assert [old == new for old, new in zip(before, traffic.pids(), strict=True)] == [0, 1]
            state = llm.describe()
    assert [event["kind"] for event in state["events"]] == ["link_fallback", "lost", "recovered"]
    assert [(s["device"], s["link"]) for s in state["stages"]] == [
        ("cuda", None),
        ("cuda", "socket"),
    ]


@pytest.mark.slow
def test_a_rank_outlives_the_other_though_its_graphs_hold_their_communicator(tmp_path):
    model = save_two_layers(tmp_path, num_key_value_heads=2)
    with claimed_gpus(2), serving.LLM(model, stages=1, tp=2, **SMALL) as llm:
        [answer] = llm.generate([7, 8], max_tokens=3, ignore_eos=True)
        assert answer.token_ids == tiny.oracle_greedy(model, [7, 8], 3)
        assert "rank 1 of stage 0" in Traffic.through(llm, [REQUEST, REQUEST]).survives(1)
