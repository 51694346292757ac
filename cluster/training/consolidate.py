"""Turn a sharded checkpoint of either version back into an unsharded one."""

from pathlib import Path

from cluster.checkpoint.identity import MODEL_FILE
from cluster.checkpoint.joined import JoinedTensor
from cluster.checkpoint.meta import (
    OPTIMIZER_FILE,
    STATE_FILE,
    Folder,
    PipelineMeta,
    TrainingMeta,
    present_ranks,
    rank_name,
    rank_names,
    read_meta,
    read_state,
)
from cluster.checkpoint.output import OnProgress, copy_companions, counter, new_folder, write_json
from cluster.checkpoint.shards import Shards
from cluster.checkpoint.tensor_file import read_header, write_tensors
from cluster.disk.memo import Version
from cluster.errors import ModelError
from cluster.training.merge import merge, optimizer_split_dims


def consolidate_checkpoint(
    folder: Folder, out: Folder, *, on_progress: OnProgress | None = None
) -> None:
    """Merge every rank of `folder` into `out`, which must be new or empty.

    `on_progress` is called with the current activity, the bytes done and the total bytes.
    """
    folder, report = Path(folder).expanduser(), on_progress or (lambda *_: None)
    meta = read_meta(folder)
    _require_every_rank(folder, meta.world_size)
    with new_folder(out) as scratch:
        copy_companions(folder, scratch)
        if isinstance(meta, PipelineMeta):
            shards = Shards(folder, meta, report)
            for rank in range(meta.world_size):
                shards.header(rank)  # Verify every file, even one whose tensors all have copies.
            files = {MODEL_FILE: {name: shards.tensor(name) for name in meta.tensors}}
        else:
            state = read_state(folder, list(range(meta.world_size)))
            write_json(scratch / STATE_FILE, state.model_dump(exclude_unset=True))
            files = _merge_training(folder, meta, report)
        for filename, tensors in files.items():
            _write(scratch / filename, tensors, report)


def _require_every_rank(folder: Path, world_size: int) -> None:
    present = set(present_ranks(folder))
    if missing := [rank for rank in range(world_size) if rank not in present]:
        raise ModelError(
            f"{folder} is missing {rank_names(missing)}: "
            f"consolidation needs the {MODEL_FILE} of all {world_size} ranks"
        )
    if extra := sorted(rank for rank in present if rank >= world_size):
        raise ModelError(
            f"{folder} holds {rank_names(extra)}, but it has a world size of {world_size}"
        )


def _merge_training(
    folder: Path, meta: TrainingMeta, report: OnProgress
) -> dict[str, dict[str, JoinedTensor]]:
    ranks = [folder / rank_name(rank) for rank in range(meta.world_size)]
    models = [read_header(Version(rank / MODEL_FILE)) for rank in ranks]
    paths = [rank / OPTIMIZER_FILE for rank in ranks]
    optimizers = [read_header(Version(path)) if path.exists() else {} for path in paths]
    if meta.strategy == "TensorParallel" and (
        lost := set(meta.split_dims).difference(*models, *optimizers)
    ):
        raise ModelError(f"split tensor {min(lost)} of {folder} is missing on every rank")
    files = {}
    if any(path.exists() for path in paths):
        split_dims = optimizer_split_dims(meta.split_dims, models[0], optimizers[0])
        files[OPTIMIZER_FILE] = merge(meta, optimizers, split_dims, report)
    # The model is written last, so the output of a killed run cannot be loaded.
    return files | {MODEL_FILE: merge(meta, models, meta.split_dims, report)}


def _write(path: Path, tensors: dict[str, JoinedTensor], report: OnProgress) -> None:
    forms = {name: tensor.form for name, tensor in tensors.items()}
    advance = counter(report, f"writing {path.name}", sum(form.nbytes for form in forms.values()))
    write_tensors(path, forms, lambda name: tensors[name].runs(), advance)
