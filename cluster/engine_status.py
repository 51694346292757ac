"""What an engine tells of itself, as plain data."""

from typing import Any, Literal, NamedTuple, TypedDict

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


NodeState = Literal["serving", "idle", "drained", "silent", "upgraded"]


class NodeDescription(TypedDict):
    """One of Ray's nodes, as the engine knows it."""

    node_id: str
    address: str
    hostname: str
    cores: int
    gpus: int
    gpu_name: str
    # What was free before the pipeline took any. None until the node has been surveyed.
    memory_bytes: int | None
    gpu_memory_bytes: int | None  # Of its fullest GPU.
    # None until it has been timed, which a node that is alone is not.
    bytes_per_s: float | None  # Reading weights.
    flops: float | None
    layers: int  # How many it holds.
    state: NodeState
    reason: str  # Why it holds those layers, or none, as a sentence without its full stop.


class LossDescription(TypedDict):
    """What would happen if one machine were lost now."""

    node_id: str
    address: str
    hostname: str
    served: Literal["fully", "degraded", "no"]  # By the machines that are left.
    missing_bytes: int  # Of the model and its draft, which no other machine has.
    detail: str  # What is missing or short. Empty if it would be served fully.


class CoverDescription(TypedDict):
    is_on: bool
    detail: str  # Why it is off, what is being copied, or what stops that.
    copied_bytes: int  # In the background, since all was last covered.
    pending_bytes: int
    losses: list[LossDescription]  # Empty while it is off, or not yet known.


class Description(TypedDict):
    """The answer to `GET /v1/pipeline`."""

    state: str
    detail: str
    model: str
    replica: int
    replicas: int
    stages: list[dict[str, Any]]
    nodes: list[NodeDescription]  # By address.
    spares: list[dict[str, str | int | None]]
    idle_nodes: list[dict[str, str | int]]
    resident_bytes: int
    drained: list[str]
    max_model_len: int
    kv_cache_tokens: int
    kv_used_tokens: int
    kv_mirror: MirrorDescription
    cover: CoverDescription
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
