"""Save and load one rank of a distributed checkpoint."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
import torch

from cluster.checkpoint.identity import META_FILE, MODEL_FILE
from cluster.checkpoint.joined import JoinedTensor
from cluster.checkpoint.meta import (
    OPTIMIZER_FILE,
    STATE_FILE,
    Folder,
    PipelineMeta,
    TrainingMeta,
    TrainingState,
    find_meta,
    first_problem,
    present_ranks,
    rank_name,
    read_meta,
    read_state,
)
from cluster.checkpoint.output import scratch_folder, write_json, writing
from cluster.checkpoint.shards import Shards
from cluster.checkpoint.tensor_file import DTYPES, Form, read_header, write_tensors
from cluster.checkpoint.weights import tensor_from
from cluster.disk.memo import Version
from cluster.errors import ConfigError, ModelError

Tensors = Mapping[str, torch.Tensor]

_DTYPE_NAMES = {getattr(torch, torch_name): name for name, (torch_name, _) in DTYPES.items()}


class RankCheckpoint(NamedTuple):
    """What one rank saved, on the CPU."""

    model: dict[str, torch.Tensor]
    optimizer: dict[str, torch.Tensor] | None
    training_state: dict[str, Any]
    world_size: int
    strategy: str | dict[str, Any]
    split_dims: dict[str, int]


def save_distributed_checkpoint(
    folder: Folder,
    rank: int,
    world_size: int,
    model: Tensors,
    *,
    training_state: Mapping[str, Any],
    optimizer: Tensors | None = None,
    strategy: str | dict[str, Any] = "Replicated",
    split_dims: Mapping[str, int] | None = None,
) -> None:
    """Write this rank's folder, in place of any earlier save. No rank waits for another.

    `training_state` needs a "step". `strategy` is "Replicated", {"ZeroPartitioned": {"stage": N}}
    or "TensorParallel", for which `split_dims` gives the axis of each split tensor.
    """
    folder = Path(folder).expanduser()
    meta, state = _validated(world_size, strategy, split_dims or {}, training_state)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ConfigError(f"rank {rank!r} is out of range for a world size of {world_size}")
    files = {MODEL_FILE: model} | ({} if optimizer is None else {OPTIMIZER_FILE: optimizer})
    forms = {filename: _forms(tensors) for filename, tensors in files.items()}
    if absent := set(meta.split_dims).difference(*forms.values()):
        raise ConfigError(f"split_dims names {min(absent)}, which is missing on rank {rank}")
    if isinstance(find_meta(folder), PipelineMeta):
        raise ConfigError(f"{folder} holds a model's pipeline shards: save to another folder")

    rank_folder, scratch = folder / rank_name(rank), folder / f".{rank_name(rank)}.unfinished"
    with writing(rank_folder), scratch_folder(scratch, rank_folder):
        for filename, tensors in files.items():
            write_tensors(scratch / filename, forms[filename], partial(_bytes_of, tensors))
        write_json(scratch / STATE_FILE, state)
        write_json(scratch / META_FILE, meta.model_dump())
        # The state file is removed first and restored last. A rank without one is rejected, so
        # files of two saves are never read together.
        rank_folder.mkdir(exist_ok=True)
        for filename in (STATE_FILE, OPTIMIZER_FILE):
            (rank_folder / filename).unlink(missing_ok=True)
        for filename in files:
            (scratch / filename).replace(rank_folder / filename)
        if rank == 0:
            (scratch / META_FILE).replace(folder / META_FILE)
        (scratch / STATE_FILE).replace(rank_folder / STATE_FILE)


def load_distributed_checkpoint(folder: Folder, rank: int) -> RankCheckpoint:
    """One rank's tensors and state. The other ranks' folders need not be there."""
    folder = Path(folder).expanduser()
    meta = read_meta(folder)
    if type(rank) is not int or not 0 <= rank < meta.world_size:
        raise ConfigError(
            f"rank {rank!r} is out of range: {folder} has a world size of {meta.world_size}. "
            "To use another number of ranks, merge it with consolidate_checkpoint first"
        )
    rank_folder = folder / rank_name(rank)
    if not rank_folder.is_dir():
        raise ModelError(
            f"the rank folder {rank_folder} is missing: it was not saved, or not copied here"
        )
    others = [
        other
        for other in present_ranks(folder)
        if other < meta.world_size and (folder / rank_name(other) / STATE_FILE).exists()
    ]
    state = read_state(folder, [rank, *others]).model_dump()
    if isinstance(meta, PipelineMeta):
        Shards(folder, meta, lambda *_: None).header(rank)  # Checks the checksum.
        split_dims = {name: record.axis for name, record in meta.tensors.items() if record.spans}
    else:
        split_dims = meta.split_dims
    model = _read(rank_folder / MODEL_FILE)
    optimizer = (
        _read(rank_folder / OPTIMIZER_FILE) if (rank_folder / OPTIMIZER_FILE).exists() else None
    )
    return RankCheckpoint(model, optimizer, state, meta.world_size, meta.strategy, split_dims)


def _validated(
    world_size: int, strategy: Any, split_dims: Mapping[str, int], state: Mapping[str, Any]
) -> tuple[TrainingMeta, dict[str, Any]]:
    try:
        given = {"world_size": world_size, "strategy": strategy, "split_dims": split_dims}
        meta = TrainingMeta.model_validate(given)
    except pydantic.ValidationError as error:
        raise ConfigError(first_problem(error)) from None
    if meta.split_dims and strategy != "TensorParallel":
        raise ConfigError(f"split_dims needs the strategy 'TensorParallel', not {strategy!r}")
    try:
        complete = TrainingState.model_validate(state).model_dump()
        json.dumps(complete)
    except pydantic.ValidationError as error:
        raise ConfigError(f"training_state: {first_problem(error)}") from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"training_state cannot be written as JSON: {error}") from None
    return meta, complete


def _forms(tensors: Tensors) -> dict[str, Form]:
    if not isinstance(tensors, Mapping):
        raise ConfigError(f"expected a dict of names and tensors, not {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ConfigError(f"{name!r} cannot be the name of a tensor")
        if not isinstance(tensor, torch.Tensor):
            raise ConfigError(f"{name} is a {type(tensor).__name__}, not a tensor")
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise ConfigError(
                f"tensor {name} ({tensor.dtype}, {tensor.layout}, on {tensor.device}) "
                "cannot be stored in a safetensors file"
            )
    return {name: Form(_DTYPE_NAMES[t.dtype], tuple(t.shape)) for name, t in tensors.items()}


def _bytes_of(tensors: Tensors, name: str) -> list[np.ndarray]:
    """Shares memory with a contiguous tensor on the CPU."""
    dense = tensors[name].detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Not `view(-1)`: a one-element tensor counts as contiguous whatever its stride.
    return [dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()]


def _read(path: Path) -> dict[str, torch.Tensor]:
    return {
        name: tensor_from(stored.form, JoinedTensor.whole(stored).runs())
        for name, stored in read_header(Version(path)).items()
    }
