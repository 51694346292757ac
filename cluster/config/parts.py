"""The parts of the settings, other than the split.

Each field is a YAML key and a keyword argument. Those with a description are flags too.
"""

import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from cluster.validation import Amount, Count, Natural, Positive, Secret, Strict, listed

TOKEN_VARIABLE = "STAGECOACH_TOKEN"
KEY_VARIABLE = "STAGECOACH_API_KEY"
NGRAM, MTP = "ngram", "mtp"  # The values of `draft` that name no model.
SEQS_PER_STEP = 64


def _origin(text: str) -> str:
    """As a browser sends it, which is in lower case and has no path."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin := text.lower().rstrip("/")):
        raise ValueError("should be a scheme and a host, such as https://chat.example, or *")
    return origin


def _host_name(text: str) -> str:
    """Any port is dropped, since a name is the same on all."""
    if not (found := re.fullmatch(r"(\*|(?:\*\.)?[\w.-]+?)\.?(:\d+)?", text.lower(), re.ASCII)):
        raise ValueError("should be a name such as llm.example or *.example, or *")
    return found[1]


def _absolute(path: str) -> str:
    """The process that listens has another working directory, and another home."""
    if not path or "\0" in path:
        raise ValueError("should be the path of a file")
    return os.path.abspath(os.path.expanduser(path))


OwnFile = Annotated[str, AfterValidator(_absolute)]
Origin = Annotated[str, AfterValidator(_origin)]
HostName = Annotated[str, AfterValidator(_host_name)]


ToolCallParser = Literal[
    "auto", "deepseek", "gemma", "glm", "granite", "harmony", "hermes", "kimi", "llama", "mistral",
    "pythonic", "qwen-xml", "seed",
]  # fmt: skip


class ModelSettings(Strict):
    model: str = Field(min_length=1)
    revision: str | None = Field(None, description="a branch, tag or commit on the Hub")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="precision of the weights in memory (auto: the checkpoint's)"
    )
    quantize: Literal["int8", "int4"] | None = Field(
        None, description="round the weights to this as they load (default: leave them)"
    )
    activations: Literal["auto", "exact", "int8", "bfloat16"] = Field(
        "auto",
        description="on CPUs, round what the weights multiply (auto: int8 for a quantized GGUF "
        "file, else exact)",
    )
    draft: str | None = Field(
        None,
        min_length=1,
        description="speculative decoding: ngram, mtp, or a small model's id or folder",
    )
    max_model_len: Count | None = Field(
        None,
        description="most tokens in a prompt and its answer (default: the model's, or what fits)",
    )
    served_model_name: str | None = Field(None, description="the model's name in the API")
    chat_template: str | None = Field(
        None, min_length=1, description="a Jinja file to use in place of the model's chat template"
    )
    max_images: Natural = Field(
        100, description="most images in a request (0: the vision encoder is not loaded)"
    )
    mmproj: str | None = Field(
        None,
        min_length=1,
        description="a GGUF model's vision encoder (default: its own, beside it)",
    )
    tool_call_parser: ToolCallParser = Field(
        "auto", description="how the model writes tool calls (auto: by its chat template)"
    )

    @property
    def name(self) -> str:
        """The model's name in the API."""
        return self.served_model_name or self.model


class CacheSettings(Strict):
    kv_dtype: Literal["auto", "bfloat16", "int8"] = Field(
        "auto", description="precision of the KV (auto: that of the arithmetic)"
    )
    kv_cache_tokens: Count | None = Field(
        None, description="size of the KV pool (default: what memory allows)"
    )
    prefix_cache_tokens: Natural | None = Field(
        None, description="KV kept for later requests with the same prefix (default: by device)"
    )
    kv_mirror: Literal["auto", "on", "off"] = Field(
        "auto",
        description="copy KV to another node for recoveries (auto: if memory and links allow)",
    )


class SchedulerSettings(Strict):
    max_num_seqs: Count | None = Field(
        None, description="most requests running at once (default: 64, or on GPUs 64 a stage)"
    )
    max_num_batched_tokens: Count | None = Field(
        None, description="most tokens in one step (default: by device)"
    )

    @property
    def max_seqs(self) -> int:
        """`max_num_seqs`, or its default until a plan has settled it."""
        return self.max_num_seqs or SEQS_PER_STEP


class ClusterSettings(Strict):
    """Which Ray and devices to use, and what to do when nodes come, go or turn slow."""

    address: str | None = Field(None, description="Ray cluster to join (default: a private one)")
    replicas: Count = Field(1, description="pipelines behind the one endpoint")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="where stages compute (auto: on GPUs where a node has them)"
    )
    optimize: Literal["latency", "throughput"] = Field(
        "throughput", description="split for one stream's speed, or for many streams together"
    )
    link: Literal["auto", "ray", "collective"] = Field(
        "auto", description="how activations travel (auto: collective between GPUs, else sockets)"
    )
    node_wait: Amount = Field(30, description="seconds to wait for a cluster to have room")
    stage_timeout: Positive = Field(
        30, description="seconds without a heartbeat after which a stage counts as lost"
    )
    recovery_wait: Amount = Field(
        120, description="seconds that a request waits for a pipeline that cannot recover"
    )
    spares: Natural = Field(
        1, description="idle workers kept ready on each CPU node, to replace a stage sooner"
    )
    weight_cache_gb: Amount = Field(
        50, description="disk that each CPU node may fill with packed weights, to load them sooner"
    )
    cover: Literal["auto", "on", "off"] = Field(
        "auto",
        description="copy weights that only one machine has to another (auto: after up and join)",
    )
    rebalance: Literal["auto", "never"] = Field(
        "auto", description="whether layers move by themselves when a node joins or turns slow"
    )
    rebalance_after: Positive = Field(
        60, description="seconds that a predicted gain must last before layers move"
    )


class ServerSettings(Strict):
    """The HTTP server's. No pipeline or worker is given these."""

    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: Annotated[Count, Field(le=65535)] = Field(8000, description="port to listen on")
    ssl_certfile: OwnFile | None = Field(
        None, description="serve HTTPS with this certificate, and any chain after it, in PEM format"
    )
    ssl_keyfile: OwnFile | None = Field(
        None, description="the certificate's private key (default: in the certificate's file)"
    )
    route_prefix: str = Field(
        "/", pattern=r"^/([\w.-]+(/[\w.-]+)*)?$", description="path under which to serve"
    )
    api_key: Secret | None = Field(
        None, description=f"the key that clients must send (default: ${KEY_VARIABLE}, else none)"
    )
    allowed_hosts: Annotated[tuple[HostName, ...], BeforeValidator(listed)] = Field(
        (), description="further names that a server with no key answers to, such as llm.example"
    )
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(listed)] = Field(
        (), description="sites whose pages may call the API, such as https://chat.example, or *"
    )
    max_body_bytes: Count = Field(8 << 20, description="size of the largest request")
    max_queued_requests: Count = Field(
        1024, description="most requests waiting to run; more are refused with 429"
    )
    client_timeout: Positive = Field(
        60, description="seconds that a client may stall while it sends or reads"
    )
    shutdown_wait: Amount = Field(
        25, description="seconds that open requests have to finish after SIGTERM"
    )
