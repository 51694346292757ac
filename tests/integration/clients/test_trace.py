"""The timeline of the real server, as a trace viewer reads it."""

from itertools import pairwise

import httpx

from tests.support.live import wait_until

TRACE = "/v1/pipeline/trace"


def test_the_trace_needs_the_key(url):
    assert httpx.get(url + TRACE, trust_env=False).status_code == 401


def test_each_stage_works_or_waits_and_each_batch_passes_them_in_order(http):
    wait_until(lambda: not http.get("/v1/pipeline").json()["kv_used_tokens"])
    body = {"prompt": [1, 2, 3, 4, 5], "max_tokens": 3, "ignore_eos": True}
    http.post("/v1/completions", json=body).raise_for_status()
    events = http.get(TRACE).json()["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert list(tracks) == ["engine", "stage 0", "stage 1"]

    def latest(track, phase, count):
        return [e for e in events if e["tid"] == tracks[track] and e["ph"] == phase][-count:]

    sent, back = latest("engine", "b", 3), latest("engine", "e", 3)
    assert [(e["args"]["tokens"], e["args"]["requests"]) for e in sent] == [(5, 1), (1, 1), (1, 1)]
    first, second = latest("stage 0", "X", 5), latest("stage 1", "X", 5)
    for slices, stage in zip(
        (first, second), http.get("/v1/pipeline").json()["stages"], strict=True
    ):
        work = f"layers {stage['start_layer']}-{stage['end_layer'] - 1}"
        assert [e["name"] for e in slices] == [work, "waiting", work, "waiting", work]
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(slices))
    for out, a, b, home in zip(sent, first[::2], second[::2], back, strict=True):
        assert out["args"]["batch"] == a["args"]["batch"] == b["args"]["batch"]
        assert out["id"] == home["id"]
        times = [out["ts"], a["ts"], a["ts"] + a["dur"], b["ts"], b["ts"] + b["dur"], home["ts"]]
        assert times == sorted(times)
