"""Write a model as one folder for each rank of each stage, so a node needs only its own."""

from collections.abc import Callable, Sequence
from pathlib import Path

from cluster.checkpoint.identity import META_FILE, MODEL_FILE
from cluster.checkpoint.joined import Slice, form_of
from cluster.checkpoint.meta import (
    STATE_FILE,
    FileRecord,
    Folder,
    PipelineMeta,
    TensorRecord,
    Topology,
    TrainingState,
    rank_name,
)
from cluster.checkpoint.output import OnProgress, copy_companions, counter, new_folder, write_json
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, write_tensors
from cluster.checkpoint.weights import Weights
from cluster.errors import ConfigError
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.weightless import own_tensors
from cluster.model.loading.tensor_plan import TensorPlan, tensor_plan
from cluster.model.loading.weight_map import WeightMap
from cluster.plan.description import check_cuts
from cluster.plan.splits.split import LayerRange

# What one rank holds, by stored name. None is the whole tensor.
_Share = dict[str, Slice | None]


def write_shards(
    source: ModelSource,
    out: Folder,
    ranges: Sequence[LayerRange],
    degrees: Sequence[int],
    on_progress: OnProgress = lambda *_: None,
) -> None:
    """`degrees` has one entry for each stage. `out` must be new or empty."""
    if source.gguf:
        raise ConfigError("a GGUF file needs no shards: each node copies only its own layers of it")
    folder = source.folder()
    traced_model = TracedModel(folder)
    topology = Topology(tuple(sorted(ranges, key=lambda layers: layers.start)), tuple(degrees))
    if problem := topology.problem():
        raise ConfigError(problem)
    if (end := topology.ranges[-1].end) != len(traced_model.layers):
        raise ConfigError(
            f"the ranges hold {end} layers, but the model has {len(traced_model.layers)}"
        )
    check_cuts(traced_model.describe("auto"), [layers.start for layers in topology.ranges])
    plans = [
        (stage, tensor_plan(traced_model, degree, rank))
        for stage, degree in enumerate(degrees)
        for rank in range(degree)
    ]
    with new_folder(out) as scratch:
        weights = Weights(source, on_progress)
        forms = weights.forms()
        weight_map = WeightMap(traced_model, weights)
        shares = [_share(traced_model, weight_map, topology, stage, plan) for stage, plan in plans]
        # Keep tensors that no stage uses, so that consolidation restores the whole checkpoint.
        shares[0] |= dict.fromkeys(sorted(set(forms).difference(*shares)))
        total = sum(form.nbytes for share in shares for form in _forms(share, forms).values())
        advance = counter(on_progress, "writing shards", total)
        files = [
            _write_rank(scratch / rank_name(rank), share, forms, weights, advance)
            for rank, share in enumerate(shares)
        ]
        copy_companions(folder, scratch)
        meta = PipelineMeta(
            world_size=len(shares),
            ranges=topology.ranges,
            degrees=topology.degrees,
            files=files,
            tensors={name: _record(name, forms[name], shares) for name in sorted(forms)},
        )
        write_json(scratch / META_FILE, meta.model_dump())


def _share(
    traced_model: TracedModel,
    weight_map: WeightMap,
    topology: Topology,
    stage: int,
    plan: TensorPlan,
) -> _Share:
    shapes = {
        f"{path}.{name}".lstrip("."): tensor.shape
        for layers in topology.ranges
        if layers.stage == stage
        for path, module in traced_model.modules_of(layers.start, layers.end).items()
        for name, tensor in own_tensors(module).items()
    }
    share: _Share = {}
    for name, shape in shapes.items():
        share |= weight_map.find(name, shape).stored(plan.slices.get(name))
    return share


def _forms(share: _Share, forms: dict[str, Form]) -> dict[str, Form]:
    return {name: form_of(forms[name], part) for name, part in share.items()}


def _write_rank(
    folder: Path,
    share: _Share,
    forms: dict[str, Form],
    weights: Weights,
    advance: Callable[[int], None],
) -> FileRecord:
    folder.mkdir()
    write_json(folder / STATE_FILE, TrainingState(step=0).model_dump())
    checksum = write_tensors(
        folder / MODEL_FILE,
        _forms(share, forms),
        lambda name: weights.runs(name, share[name]),
        advance,
    )
    return FileRecord(bytes=checksum.nbytes, crc32=checksum.crc32)


def _record(name: str, form: Form, shares: list[_Share]) -> TensorRecord:
    ranks = [rank for rank, share in enumerate(shares) if name in share]
    parts = [part for share in shares if (part := share.get(name))]
    return TensorRecord(
        dtype=form.dtype,
        shape=form.shape,
        ranks=ranks,
        axis=parts[0].axis if parts else 0,
        spans=[(part.start, part.end) for part in parts],
    )
