"""The meta file of a sharded checkpoint, in every version that we read."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import pydantic
from pydantic import Field

from cluster.checkpoint.identity import META_FILE, MODEL_FILE, read_object
from cluster.checkpoint.joined import Slice
from cluster.checkpoint.tensor_file import Form
from cluster.errors import ModelError
from cluster.plan.splits.split import LayerRange

OPTIMIZER_FILE, STATE_FILE = "optimizer.safetensors", "training_state.json"
TRAINING_VERSION, PIPELINE_VERSION = 2, 3

Folder = str | os.PathLike[str]
_Index = Annotated[int, Field(strict=True, ge=0)]
_Count = Annotated[int, Field(strict=True, ge=1)]
_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Topology(NamedTuple):
    """Layer ranges in execution order, and each stage's tensor-parallel degree."""

    ranges: tuple[LayerRange, ...]
    degrees: tuple[int, ...]

    def ranks_of(self, stage: int) -> range:
        """Rank folders are numbered stage by stage."""
        return range(sum(self.degrees[:stage]), sum(self.degrees[: stage + 1]))

    def problem(self) -> str | None:
        if {layers.stage for layers in self.ranges} != set(range(len(self.degrees))):
            stages = sorted({layers.stage for layers in self.ranges})
            return f"the ranges are on stages {stages}, but there are {len(self.degrees)} degrees"
        if min(self.degrees, default=0) < 1:
            return f"each stage needs a degree of 1 or more, not {list(self.degrees)}"
        end = 0
        for layers in self.ranges:
            if layers.start != end or layers.end <= end:
                return f"the range {layers.start} to {layers.end} should begin with layer {end}"
            end = layers.end
        return None


class TrainingState(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")

    version: int = TRAINING_VERSION
    step: _Index
    epoch: int = 0
    learning_rate: float = 0.0
    metadata: dict[str, Any] = {}


class TrainingMeta(pydantic.BaseModel):
    """Version 2, which training runs write. Only the tensor files say what a rank holds."""

    version: int = TRAINING_VERSION
    world_size: _Count
    strategy: Any
    split_dims: dict[str, pydantic.StrictInt] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_list_of_shards(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if "strategy" in stored or "shards" not in stored:
            return stored
        try:
            # Later entries may be placeholders, so rank 0's alone gives the strategy.
            shards = [shard for shard in stored["shards"] if shard]
            strategy = next(shard for shard in shards if shard.get("rank", 0) == 0)["strategy"]
            splits = [item for shard in shards for item in shard.get("split_dims", {}).items()]
        except (TypeError, AttributeError, KeyError, StopIteration):
            raise ValueError("'shards' should list objects, rank 0's with a strategy") from None
        split_dims = dict(splits)
        for name, axis in splits:
            if split_dims[name] != axis:
                raise ValueError(f"'shards' gives {name} two different split axes")
        return stored | {"strategy": strategy, "split_dims": split_dims}

    @pydantic.field_validator("strategy")
    @classmethod
    def _is_known(cls, strategy: Any) -> Any:
        match strategy:
            case "Replicated" | "TensorParallel" | {"ZeroPartitioned": {"stage": int()}}:
                return strategy
        raise ValueError(
            f"{strategy!r} is not 'Replicated', 'TensorParallel' "
            "or {'ZeroPartitioned': {'stage': N}}"
        )


class TensorRecord(pydantic.BaseModel):
    """Each of `ranks` holds the whole tensor or, with `spans`, its own span of `axis`."""

    dtype: str
    shape: tuple[_Index, ...]
    ranks: list[_Index] = Field(min_length=1)
    axis: _Index = 0
    spans: list[tuple[_Index, _Index]] = []

    @pydantic.model_validator(mode="after")
    def _spans_cover_the_axis(self) -> Self:
        if self.spans:
            spans = list(dict.fromkeys(self.spans))  # Ranks may share a KV head.
            if (
                len(self.spans) != len(self.ranks)
                or self.shape[self.axis : self.axis + 1] != (spans[-1][1],)
                or any(a[1] != b[0] or b[0] >= b[1] for a, b in pairwise([(0, 0), *spans]))
            ):
                raise ValueError("the spans should be one a rank, and cover the axis in order")
        return self

    @property
    def form(self) -> Form:
        return Form(self.dtype, self.shape)

    def parts(self) -> dict[int, Slice | None]:
        """What each rank holds."""
        if not self.spans:
            return dict.fromkeys(self.ranks)
        pairs = zip(self.ranks, self.spans, strict=True)
        return {rank: Slice(self.axis, *span) for rank, span in pairs}


class FileRecord(pydantic.BaseModel):
    bytes: _Index
    crc32: _Index


class PipelineMeta(pydantic.BaseModel):
    """Version 3, our own. It locates every tensor without needing any rank folder."""

    version: int = PIPELINE_VERSION
    world_size: _Count
    strategy: Literal["PipelineTensorParallel"] = "PipelineTensorParallel"
    ranges: tuple[LayerRange, ...]
    degrees: tuple[_Count, ...]
    files: list[FileRecord]
    tensors: dict[str, TensorRecord]

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if problem := self.topology.problem():
            raise ValueError(problem)
        if not self.world_size == len(self.files) == sum(self.degrees):
            raise ValueError("world_size, degrees and files disagree on the number of ranks")
        for name, record in self.tensors.items():
            if max(record.ranks) >= self.world_size:
                raise ValueError(f"{name} is on rank {max(record.ranks)}, which does not exist")
        return self

    @property
    def topology(self) -> Topology:
        return Topology(self.ranges, self.degrees)


def rank_name(rank: int) -> str:
    return f"rank_{rank}"


def rank_names(ranks: list[int], between: str = ", ") -> str:
    return between.join(map(rank_name, ranks))


def present_ranks(folder: Folder) -> list[int]:
    """The ranks whose weights are in this copy of the folder. No file is opened."""
    names = (path.parent.name for path in Path(folder).glob(f"rank_*/{MODEL_FILE}"))
    return sorted(int(name[5:]) for name in names if name[5:].isdecimal())


def read_topology(folder: Folder) -> Topology | None:
    """The split that a shard folder was written for. None for any other folder."""
    meta = find_meta(Path(folder))
    return meta.topology if isinstance(meta, PipelineMeta) else None


def find_meta(folder: Path) -> TrainingMeta | PipelineMeta | None:
    return read_meta(folder) if os.path.lexists(folder / META_FILE) else None


def read_meta(folder: Path) -> TrainingMeta | PipelineMeta:
    if not os.path.lexists(path := folder / META_FILE):
        reason = f"it has no {META_FILE}" if os.path.isdir(folder) else "there is no such folder"
        raise ModelError(f"{folder} is not a distributed checkpoint: {reason}")
    stored = read_object(path)
    version = stored.get("version")
    if version == TRAINING_VERSION:
        return _parse(TrainingMeta, stored, path)
    if version == PIPELINE_VERSION:
        return _parse(PipelineMeta, stored, path)
    if type(version) is not int:
        raise ModelError(f"{path} is malformed: it has no whole number as its version")
    advice = ": upgrade Stagecoach" if version > PIPELINE_VERSION else ""
    raise ModelError(
        f"{path} is version {version}, but this release reads versions "
        f"{TRAINING_VERSION} and {PIPELINE_VERSION}{advice}"
    )


def read_state(folder: Path, ranks: list[int]) -> TrainingState:
    """The training state of the first of `ranks`, which must all be at one step."""
    paths = [folder / rank_name(rank) / STATE_FILE for rank in ranks]
    states = [_parse(TrainingState, read_object(path), path) for path in paths]
    for rank, state in zip(ranks, states, strict=True):
        if state.step != states[0].step:
            raise ModelError(
                f"the ranks of {folder} are at different steps: {rank_name(ranks[0])} at "
                f"{states[0].step} and {rank_name(rank)} at {state.step}"
            )
    return states[0]


def first_problem(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"'{key}' is missing" if problem["type"] == "missing" else f"{key} {message}".strip()


def _parse(kind: type[_Model], stored: dict[str, Any], path: Path) -> _Model:
    try:
        return kind.model_validate(stored)
    except pydantic.ValidationError as error:
        raise ModelError(f"{path} is malformed: {first_problem(error)}") from None
