"""`/metrics`, under vLLM's names where it has one. Nothing is computed until a scrape."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse

from cluster.engine_client import Look
from cluster.engine_status import Description
from serving.monitoring.traffic import BOUNDS_S, Durations, Traffic

_STATES = "starting", "ready", "recovering", "moving", "stopping", "failed", "closed"


def router(look: Look, traffic: Traffic) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        registry = CollectorRegistry()
        registry.register(_Collector([engine.describe() for engine in await look()], traffic))
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=media_type)

    return routes


class _Collector(Collector):
    def __init__(self, states: list[Description], traffic: Traffic) -> None:
        self._states, self._traffic = states, traffic

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for state in self._states:
            # Under Serve a scrape reaches any one replica. Unlabelled, counts would seem to reset.
            make = _Families({"model_name": state["model"], "replica": str(state["replica"])})
            own = _of_traffic(make, self._traffic) if state is self._states[0] else ()
            for metric in chain(_of_engine(make, state), _of_pipeline(make, state), own):
                if (family := families.setdefault(metric.name, metric)) is not metric:
                    family.samples += metric.samples
        yield from families.values()


class _Families:
    """Builds metrics, adding a common set of labels to every sample."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels

    def one(self, name: str, value: float, meaning: str) -> Metric:
        return self.several(name, [({}, value)], meaning)

    def by(self, label: str, name: str, values: Mapping[str, float], meaning: str) -> Metric:
        return self.several(name, [({label: key}, one) for key, one in values.items()], meaning)

    def several(self, name: str, rows: list[tuple[dict[str, str], float]], meaning: str) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(name.removesuffix("_total"), meaning, kind)
        for labels, value in rows:
            metric.add_sample(name, self._labels | labels, value)
        return metric

    def histogram(self, name: str, durations: Durations, meaning: str) -> Metric:
        metric, bounds = Metric(name, meaning, "histogram"), [*map(str, BOUNDS_S), "+Inf"]
        for bound, count in zip(bounds, accumulate(durations.counts), strict=True):
            metric.add_sample(f"{name}_bucket", self._labels | {"le": bound}, count)
        metric.add_sample(f"{name}_count", self._labels, sum(durations.counts))
        metric.add_sample(f"{name}_sum", self._labels, durations.total_s)
        return metric


def _of_engine(make: _Families, state: Description) -> Iterator[Metric]:
    kv_share = state["kv_used_tokens"] / (state["kv_cache_tokens"] or 1)
    yield make.one("vllm:num_requests_running", state["requests_running"], "Requests running.")
    yield make.one("vllm:num_requests_waiting", state["requests_waiting"], "Requests queued.")
    yield make.one("vllm:kv_cache_usage_perc", kv_share, "Share of the KV pool in use, 0 to 1.")
    yield make.one("vllm:num_preemptions_total", state["preemptions"], "Preemptions.")
    queries, hits = state["prefix_cache_queries"], state["prefix_cache_hits"]
    yield make.one("vllm:prefix_cache_queries_total", queries, "Prompt tokens looked up.")
    yield make.one("vllm:prefix_cache_hits_total", hits, "Those found.")
    draft, name = state["draft"], "stagecoach:draft_tokens"
    sent, right = (draft["drafted_tokens"], draft["accepted_tokens"]) if draft else (0, 0)
    yield make.one(f"{name}_total", sent, "Draft tokens sent down the pipeline.")
    yield make.one(f"{name}_accepted_total", right, "Those that were right.")


def _of_pipeline(make: _Families, state: Description) -> Iterator[Metric]:
    states = {name: name == state["state"] for name in _STATES}
    yield make.one("stagecoach:up", state["state"] == "ready", "1 while the pipeline is ready.")
    yield make.by("state", "stagecoach:state", states, "1 for the state that it is in.")
    yield make.one("stagecoach:recoveries_total", state["recoveries"], "Recoveries completed.")
    yield make.one("stagecoach:moves_total", state["moves"], "Changes of split completed.")
    yield make.one("stagecoach:degraded", bool(state["degraded"]), "1 while it serves slowly.")
    kv = state["kv_mirror"]
    for name, value, meaning in (
        ("on", kv["is_on"], "1 if KV is mirrored."),
        ("running_tokens", kv["running_tokens"], "Tokens of running requests that have KV."),
        ("covered_tokens", kv["covered_tokens"], "Those that a recovery would not replay."),
        ("pending_tokens", kv["pending_tokens"], "Tokens that the slowest mirror has yet to copy."),
    ):
        yield make.one(f"stagecoach:kv_mirror_{name}", value, meaning)
    for name, key, meaning in (
        ("stagecoach:stage_busy_seconds_total", "busy_s", "Time spent running a layer range."),
        ("stagecoach:link_bytes_total", "link_bytes", "Activations that a layer range received."),
    ):
        rows = [(_labels_of(stage), stage[key]) for stage in state["stages"]]
        yield make.several(name, rows, meaning)


def _labels_of(stage: dict[str, Any]) -> dict[str, str]:
    layers = f"{stage['start_layer']}-{stage['end_layer'] - 1}"
    return {"stage": str(stage["stage"]), "layers": layers, "node": stage["address"]}


def _of_traffic(make: _Families, traffic: Traffic) -> Iterator[Metric]:
    yield make.one("vllm:prompt_tokens_total", traffic.prompt_tokens, "Prompt tokens read.")
    yield make.one("vllm:generation_tokens_total", traffic.generated_tokens, "Tokens made.")
    for label, name, counts, meaning in (
        ("finished_reason", "vllm:request_success", traffic.finished, "Requests finished."),
        ("reason", "stagecoach:request_unfinished", traffic.unfinished, "Requests cut short."),
        ("status", "stagecoach:http_responses", traffic.statuses, "Responses, but for polls."),
    ):
        yield make.by(label, f"{name}_total", counts, meaning)
    for name, durations, meaning in (
        ("time_to_first_token", traffic.first_token, "From arrival to the first token."),
        ("inter_token_latency", traffic.between_tokens, "From one token to the next."),
        ("e2e_request_latency", traffic.whole, "From arrival to the last token."),
    ):
        yield make.histogram(f"vllm:{name}_seconds", durations, meaning)
