"""Settings, from flags, keyword arguments or a YAML file."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from cluster.validation import (
    Amount,
    Count,
    Counts,
    Natural,
    Positive,
    Secret,
    Strict,
    Whole,
    listed,
    read_yaml,
    validated,
)

KEY_VARIABLE = "STAGECOACH_API_KEY"
LANGUAGE_MODULE = "language"
NGRAM = "ngram"  # The draft that is no model.
Mark = Literal["none", "selective", "full"]
Placement = Literal["interleaved", "v"]


def _explained(expected: str) -> Any:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"should be {expected}") from None

    return pydantic.WrapValidator(validate)


def _names_mean_all(value: Any) -> Any:
    named = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return True if named else value


_GRID = "a list with a number for each stage, or a list of such lists, one for each chunk"
Offsets = Annotated[
    tuple[Whole, ...] | tuple[tuple[Whole, ...], ...], BeforeValidator(listed), _explained(_GRID)
]
Degrees = Annotated[
    Literal["auto"] | Annotated[Counts, Field(min_length=1)],
    _explained("a number above 0, a list of them, or 'auto'"),
]
Marked = Annotated[
    pydantic.StrictBool | Natural | tuple[Natural, ...] | tuple[tuple[Natural, ...], ...],
    _explained(f"true, false, a count, {_GRID}"),
]


class RecomputeRange(Strict):
    first: Natural
    count: Count | None = None
    option: Mark


class Recompute(Strict):
    full: Marked = False
    selective: Annotated[Marked, BeforeValidator(_names_mean_all)] = False
    ranges: tuple[RecomputeRange, ...] | None = None


class Partitioning(Strict):
    """How one module's layers are dealt to the chunks of the stages."""

    offsets: Offsets | None = Field(
        default=None, description="layers added to each stage's even share, such as 1,0,-1"
    )
    mtp_layers: Natural = 0
    count_mtp: bool = False
    count_embedding: bool = False
    count_output: bool = False
    recompute: Recompute | None = None


class Module(Partitioning):
    name: str
    layers: Count | None = None


class Settings(Partitioning):
    """Each field is a YAML key and a keyword argument. Those with a description are flags too."""

    model: str = Field(min_length=1)
    revision: str | None = Field(None, description="a branch, tag or commit on the Hub")
    stages: Count | None = Field(None, description="pipeline stages (default: planned)")
    layers: Counts | None = Field(None, description="layers on each stage, such as 10,12,10")
    chunks: Count | None = Field(None, description="layer ranges on each stage (default 1)")
    placement: Placement = Field("interleaved", description="the order of a stage's ranges")
    schedule: dict[str, tuple[Whole, Whole]] | None = None
    modules: tuple[Module, ...] = ()
    nodes: Annotated[tuple[str, ...], BeforeValidator(listed)] = Field(
        (), description="nodes to use, by address, name, id or label=value (default: any)"
    )
    replicas: Count = Field(1, description="pipelines behind the one endpoint")
    tp: Degrees | None = Field(
        None, description="ranks in a stage: one number, one for each stage, or auto (default 1)"
    )
    link: Literal["auto", "ray", "collective"] = Field(
        "auto", description="how activations travel (auto: collective between GPUs, else sockets)"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="where stages compute (auto: on GPUs where a node has them)"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="precision of the weights in memory (auto: the checkpoint's)"
    )
    quantize: Literal["int8", "int4"] | None = Field(
        None, description="round the weights to this as they load (default: leave them)"
    )
    draft: str | None = Field(
        None, min_length=1, description="guess tokens ahead: ngram, or a small model's id or folder"
    )
    address: str | None = Field(None, description="Ray cluster to join (default: a private one)")
    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: Annotated[Count, Field(le=65535)] = Field(8000, description="port to listen on")
    route_prefix: str = Field(
        "/", pattern=r"^/([\w.-]+(/[\w.-]+)*)?$", description="path under which to serve"
    )
    api_key: Secret | None = Field(
        None, description=f"the key that clients must send (default: ${KEY_VARIABLE}, else none)"
    )
    max_body_bytes: Count = Field(8 << 20, description="size of the largest request")
    max_queued_requests: Count = Field(
        1024, description="most requests waiting to run; more are refused with 429"
    )
    client_timeout: Positive = Field(
        60, description="seconds that a client may stall while it sends or reads"
    )
    served_model_name: str | None = Field(None, description="the model's name in the API")
    max_model_len: Count | None = Field(
        None, description="most tokens in a prompt and its answer (default: the model's)"
    )
    max_num_seqs: Count = Field(64, description="most requests running at once")
    max_num_batched_tokens: Count | None = Field(
        None, description="most tokens in one step (default: by device)"
    )
    kv_cache_tokens: Count | None = Field(
        None, description="size of the KV pool (default: what memory allows)"
    )
    prefix_cache_tokens: Natural | None = Field(
        None, description="KV kept for later requests with the same prefix (default: by device)"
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
    rebalance: Literal["auto", "never"] = Field(
        "auto", description="whether layers move by themselves when a node joins or turns slow"
    )
    rebalance_after: Positive = Field(
        60, description="seconds that a predicted gain must last before layers move"
    )
    shutdown_wait: Amount = Field(
        25, description="seconds that open requests have to finish after SIGTERM"
    )
    tool_call_parser: Literal["auto", "hermes", "llama", "mistral"] = Field(
        "auto", description="how the model writes tool calls (auto: by its chat template)"
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def chunk_count(self) -> int:
        if self.offsets and isinstance(self.offsets[0], tuple):
            return self.chunks or len(self.offsets)
        return self.chunks or (2 if self.placement == "v" else 1)

    @property
    def stage_count(self) -> int | None:
        """None leaves the number to the planner."""
        return next(iter(self._stage_counts().values()), None)

    @property
    def is_partitioned(self) -> bool:
        """Whether the cuts come from even shares and offsets, rather than from the planner."""
        counted = self.count_mtp or self.count_embedding or self.count_output
        return counted or self.offsets is not None or self.chunk_count > 1

    @property
    def has_cuts(self) -> bool:
        return bool(self.layers or self.schedule or self.is_partitioned)

    @property
    def degrees(self) -> tuple[int, ...]:
        """One for all stages, or one for each."""
        return self.tp if isinstance(self.tp, tuple) else (1,)

    @property
    def degree_of_each_stage(self) -> tuple[int, ...]:
        return self.degrees * ((self.stage_count or 1) // len(self.degrees))

    def _stage_counts(self) -> dict[str, int]:
        counts = {"stages": self.stages} if self.stages else {}
        offsets: Any = self.offsets
        if offsets and isinstance(offsets[0], tuple):
            offsets = offsets[0]
        lists = {"layers": self.layers, "offsets": offsets, "schedule": self.schedule}
        lists["tp"] = self.degrees if len(self.degrees) > 1 else None
        return counts | {key: len(value) for key, value in lists.items() if value is not None}

    @pydantic.model_validator(mode="after")
    def _split_is_consistent(self) -> Self:
        counts = self._stage_counts()
        if empty := [key for key, count in counts.items() if not count]:
            raise ValueError(f"{empty[0]} is empty")
        if len(set(counts.values())) > 1:
            said = " but ".join(f"{key} gives {count}" for key, count in counts.items())
            raise ValueError(f"the number of stages is unclear: {said}")
        ways = {
            "layers": self.layers,
            "schedule": self.schedule,
            "chunks, offsets or counted slots": self.is_partitioned,
        }
        if len(used := [name for name, value in ways.items() if value]) > 1:
            raise ValueError(f"give either {used[0]} or {used[1]}: each sets the split")
        if self.schedule and self.nodes:
            raise ValueError("give either schedule or nodes: each names the nodes")
        if self.placement == "v" and self.chunk_count != 2:
            raise ValueError(f"placement v needs 2 chunks, not {self.chunk_count}")
        return self

    @pydantic.model_validator(mode="after")
    def _modules_are_complete(self) -> Self:
        names = [module.name for module in self.modules]
        if names and (len(set(names)) < len(names) or LANGUAGE_MODULE not in names):
            raise ValueError(f"modules needs distinct names, one of them '{LANGUAGE_MODULE}'")
        for module in self.modules:
            if module.name != LANGUAGE_MODULE and not module.layers:
                raise ValueError(f"module '{module.name}' needs its number of layers")
            if module.name == LANGUAGE_MODULE and module != Module(name=LANGUAGE_MODULE):
                raise ValueError(f"module '{module.name}' takes its keys from the top level")
        return self


_SPLIT_KEYS = {"stages", "layers", "offsets", "schedule"}


def load_settings(model: str | os.PathLike[str], **overrides: Any) -> Settings:
    """`model` is a Hub id, a folder or a YAML file. Overrides that are None do not count."""
    model = os.fspath(model)
    given = {key: value for key, value in overrides.items() if value is not None}
    if key := os.environ.get(KEY_VARIABLE):  # Read here, since a replica may not inherit it.
        given.setdefault("api_key", key)
    if not model.lower().endswith((".yaml", ".yml")) or os.path.isdir(model):
        return validated(Settings, {"model": model, **given})
    stored = {key: value for key, value in read_yaml(model).items() if value is not None}
    if given.keys() & _SPLIT_KEYS:  # A new split replaces the file's whole split.
        stored = {key: value for key, value in stored.items() if key not in _SPLIT_KEYS}
    for key in ("model", "draft"):
        if isinstance(name := stored.get(key), str) and not os.path.isdir(name):
            beside = Path(model).parent / name
            if name and name != NGRAM and beside.is_dir():
                stored[key] = str(beside)
    return validated(Settings, stored | given, origin=model)
