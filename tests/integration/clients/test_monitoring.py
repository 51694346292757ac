"""Metrics and request ids from the real server. Logs and exact counts are read in process."""

import asyncio
import logging
import re
import uuid

import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from cluster.errors import PipelineError
from serving.monitoring.traffic import BOUNDS_S, Durations
from tests.integration.clients.scripted import Scripted
from tests.support.live import wait_until

VLLM_TYPES = {
    "gauge": {"num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"},
    "counter": {
        "prompt_tokens", "generation_tokens", "request_success", "num_preemptions",
        "prefix_cache_queries", "prefix_cache_hits",
    },
    "histogram": {
        "time_to_first_token_seconds", "inter_token_latency_seconds", "e2e_request_latency_seconds"
    },
}  # fmt: skip
COMPLETIONS = "/v1/completions"


class Scrape:
    def __init__(self, client):
        self.families = list(text_string_to_metric_families(client.get("/metrics").text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(sample.value for sample in found)


@pytest.fixture
def local(model, caplog):
    caplog.set_level(logging.INFO, "stagecoach")
    return Scripted(model)


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "stagecoach"]


def test_vllms_names_and_types_in_both_formats(http):
    scrape = Scrape(http)
    wanted = {(f"vllm:{name}", kind) for kind, names in VLLM_TYPES.items() for name in names}
    assert {(f.name, f.type) for f in scrape.families if f.name.startswith("vllm:")} == wanted
    assert {(s.labels["model_name"], s.labels["replica"]) for s in scrape.samples} == {
        ("tiny", "0")
    }
    assert scrape("stagecoach:up") == scrape("stagecoach:state", state="ready") == 1
    assert scrape("stagecoach:state") == 1
    strict = http.get("/metrics", headers={"Accept": "application/openmetrics-text;version=1.0.0"})
    assert strict.headers["content-type"].startswith("application/openmetrics-text")
    names = [family.name for family in openmetrics.text_string_to_metric_families(strict.text)]
    assert names == [family.name for family in scrape.families]


def test_the_prefix_cache_shows_in_usage_and_in_counters(http):
    before, body = Scrape(http), {"prompt": list(range(180, 250)), "max_tokens": 1}
    usages = [http.post(COMPLETIONS, json=body).json()["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]
    names = "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"
    assert [Scrape(http)(name) - before(name) for name in names] == [140, 64]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
    ],
)
def test_the_agents_routes_are_counted(http, path, body):
    before = Scrape(http)
    usage = http.post(path, json=body | {"model": "tiny"}).json()["usage"]
    names = "vllm:request_success_total", "vllm:generation_tokens_total"
    assert [Scrape(http)(name) - before(name) for name in names] == [1, usage["output_tokens"]]


def test_counters_follow_requests_and_stages(http):
    wait_until(lambda: not Scrape(http)("vllm:num_requests_running"))
    before = Scrape(http)
    body = {"prompt": [[1, 2, 3], [4, 5]], "max_tokens": 6, "ignore_eos": True}
    http.post(COMPLETIONS, json=body).raise_for_status()
    after, state = Scrape(http), http.get("/v1/pipeline").json()

    def gain(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert (gain("vllm:prompt_tokens_total"), gain("vllm:generation_tokens_total")) == (5, 12)
    assert gain("vllm:request_success_total", finished_reason="length") == 2
    assert gain("vllm:time_to_first_token_seconds_count") == 2
    assert gain("vllm:inter_token_latency_seconds_count") == 10
    assert gain("vllm:e2e_request_latency_seconds_bucket", le="+Inf") == 2
    parts = "vllm:time_to_first_token_seconds_sum", "vllm:inter_token_latency_seconds_sum"
    assert gain("vllm:e2e_request_latency_seconds_sum") == pytest.approx(sum(map(gain, parts)))
    assert after("stagecoach:recoveries_total") == state["recoveries"]
    assert after("stagecoach:moves_total") == state["moves"]
    for stage in state["stages"]:
        name = str(stage["stage"])
        assert gain("stagecoach:stage_busy_seconds_total", stage=name) > 0
        assert after("stagecoach:link_bytes_total", stage=name) == stage["link_bytes"]


def test_a_stream_shows_while_it_runs_and_is_counted_when_dropped(http):
    def cancelled():
        return Scrape(http)("stagecoach:request_unfinished_total", reason="cancelled")

    before = cancelled()
    body = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with http.stream("POST", COMPLETIONS, json=body) as response:
        chunks = response.iter_lines()
        next(chunks)
        during = Scrape(http)
    assert during("vllm:num_requests_running") == 1
    assert 0 < during("vllm:kv_cache_usage_perc") <= 1
    assert wait_until(lambda: cancelled() - before) == 1
    wait_until(lambda: Scrape(http)("vllm:kv_cache_usage_perc") == 0)


def test_serve_and_we_return_one_request_id_between_us(http):
    given = http.get("/v1/models", headers={"X-Request-Id": "trace-7"})
    assert given.headers.get_list("x-request-id") == ["trace-7"]
    made = [http.get(path).headers["x-request-id"] for path in ("/v1/models", "/nowhere")]
    assert len(set(map(uuid.UUID, made))) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_one_line_for_a_request_with_none_of_its_text(local, caplog, stream):
    local.says("reply")
    body = {"prompt": "secret", "max_tokens": 5, "stream": stream}
    response = local.post(f"{COMPLETIONS}?q=private", json=body, headers={"X-Request-Id": "job/1"})
    assert "reply" in response.text
    assert response.headers["x-request-id"] == "job/1"
    [line] = lines(caplog)
    assert re.sub(r"\d+\.\d{3}", "T", line) == (
        "POST /v1/completions 200 id=job/1 time_s=T first_token_s=T prompt_tokens=7 "
        "generated_tokens=5 finish=length"
    )


@pytest.mark.parametrize("given", ["", "two words", "x" * 129, "\x1b[2J"])
def test_an_odd_id_is_replaced_and_an_odd_path_is_escaped(local, caplog, given):
    made = local.get("/a%0Ab", headers={"X-Request-Id": given}).headers["x-request-id"]
    [line] = lines(caplog)
    assert line.startswith(f"GET /a%0Ab 404 id={uuid.UUID(made)} ")


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_polls_are_not_logged(local, caplog, prefix):
    for path in ("/health", "/metrics", "/v1/pipeline", "/v1/models"):
        assert local.get(path, prefix=prefix).status_code == 200
    assert [line.split()[1] for line in lines(caplog)] == [f"{prefix}/v1/models"]


def test_a_failure_and_a_client_that_leaves_are_told_apart(local, caplog):
    async def leave():
        request = asyncio.create_task(local.send("POST", COMPLETIONS, json={"prompt": "a"}))
        while 'vllm:generation_tokens_total{model_name="tiny",replica="3"} 3.0' not in (
            (await local.send("GET", "/metrics")).text
        ):
            await asyncio.sleep(0.01)
        request.cancel()  # As Serve does.
        await asyncio.wait([request])

    local.says("ab", PipelineError("stage 1 is lost"))
    assert local.post(COMPLETIONS, json={"prompt": "a"}).status_code == 503
    local.says("c")
    asyncio.run(leave())
    endings = [(line.split()[2], line.split()[-1]) for line in lines(caplog)]
    assert endings == [("503", "finish=error"), ("499", "finish=cancelled")]
    scrape = Scrape(local)
    for reason, status in (("error", "503"), ("cancelled", "499")):
        assert scrape("stagecoach:request_unfinished_total", reason=reason) == 1
        assert scrape("stagecoach:http_responses_total", status=status) == 1
    assert scrape("vllm:request_success_total") == 0


def test_a_replica_that_is_starting_can_be_scraped(local):
    local.pipeline.state = "starting"
    scrape = Scrape(local)
    assert scrape("stagecoach:up", replica="3") == scrape("vllm:kv_cache_usage_perc") == 0
    assert scrape("stagecoach:state", state="starting") == 1


def test_tokens_that_came_together_share_the_wait():
    durations = Durations()
    durations.add(2.0, 4)
    durations.add(1e6)
    assert (durations.counts[BOUNDS_S.index(0.5)], durations.counts[-1]) == (4, 1)
    assert durations.total_s == 1e6 + 2
