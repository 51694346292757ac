"""What an engine tells of itself, as plain data."""

from typing import Any, NamedTuple, TypedDict

from cluster.messages import Span
from cluster.plan.splits.split import LayerRange


class EngineStatus(NamedTuple):
    """Cheap enough to read for each request."""

    state: str
    detail: str
    has_given_up: bool  # It has failed, or has been unable to recover for `recovery_wait`.
    max_model_len: int
    context: int  # The most tokens in one request. A small KV pool lowers it.
    max_running: int
    waiting: int


class BatchTrace(NamedTuple):
    """One batch's way through the chain. `sent_s` and `back_s` are by the engine's clock."""

    batch_id: int
    tokens: int
    requests: int
    sent_s: float
    back_s: float
    spans: list[Span]
    ranges: tuple[LayerRange, ...]  # One for each span, since the split may change later.


class Event(TypedDict):
    time: float
    kind: str
    detail: str


class DraftDescription(TypedDict):
    model: str
    is_ready: bool
    pid: int | None
    drafted_tokens: int
    accepted_tokens: int
    cancelled_batches: int


class MirrorDescription(TypedDict):
    is_on: bool
    detail: str
    running_tokens: int
    covered_tokens: int
    pending_tokens: int
    processes: list[dict[str, str | int | None]]


class Description(TypedDict):
    """The answer to `GET /v1/pipeline`."""

    state: str
    detail: str
    model: str
    replica: int
    replicas: int
    stages: list[dict[str, Any]]
    spares: list[dict[str, str | int | None]]
    idle_nodes: list[dict[str, str | int]]
    resident_bytes: int
    drained: list[str]
    max_model_len: int
    kv_cache_tokens: int
    kv_used_tokens: int
    kv_mirror: MirrorDescription
    degraded: str | None
    requests_running: int
    requests_waiting: int
    preemptions: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    draft: DraftDescription | None
    steps: int
    recoveries: int
    moves: int
    events: list[Event]
