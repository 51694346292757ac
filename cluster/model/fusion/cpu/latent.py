"""The CPU's kernel for latent attention, sparse or not."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import accumulate, product

import numpy as np
import torch

from cluster.kernels.cpu.attention import indexer as index_kernel
from cluster.kernels.cpu.attention.paged import layout_words, selected_layout, shared_floats
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers import latent
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.pages import Selection
from cluster.messages import BatchLayout
from cluster.model.attention_layer import AttentionLayer
from cluster.model.backends.cpu_experts import CpuGrouped
from cluster.model.fusion.cpu.attention import temperature_of, with_kv
from cluster.model.fusion.cpu.base import Fused, linear_record, norm_record, rope_records
from cluster.model.fusion.latent import LatentAttention
from cluster.model.fusion.recipe import shape_of
from cluster.model.fusion.trial import Call, Kernel, Trial, on_cpu

_TRIAL_BUDGET = 2  # So that the index has a choice among the trial's few tokens.
_OF_MASKS = "where", "clamp_min"  # Sparse attention has these for padding and masks.


@on_cpu.register
def _latent(part: LatentAttention, trial: Trial) -> Kernel | None:
    layer, call = trial.runner.attention[trial.recipe.index], trial.call_of(part.module)
    record, shape, indexer = _record(part, call), layer.shape, part.spec.indexer
    row_floats = record["shared"] + record["index_shared"] + record["columns"][-1]
    row_floats += shape.heads * (2 * shape.head_size + record["value"])

    def rotating(rotations: tuple[np.void, np.void]) -> Fused:
        def bind() -> None:
            own["cache"] = layer.caches[0].record
            if indexer:
                own["index"] = index_kernel.index_record(layer.caches[1], part.index_heads)

        own = np.array([record])
        own["rotation"], own["index_rotation"] = rotations
        routine = Routine(latent.routine(), own, latent.STEPS, int(row_floats), latent.KV_STEPS)
        if part.spec.selector:
            routine = routine._replace(before=partial(_select, own, layer, id(trial.runner)))
        return Fused(trial, part.module, routine, part, bind)

    rotations = product(
        _rotations(call, shape.latent, shape.head_size),
        _rotations(call, 0, indexer.width if indexer else 0),
    )
    budget = indexer.budget if indexer else 0
    try:
        if indexer:
            indexer.budget = min(budget, _TRIAL_BUDGET)
        known = _OF_MASKS if part.spec.selector else ()
        kernels, outcome = map(rotating, rotations), partial(with_kv, layer)
        return trial.first_match(part.module, kernels, outcome=outcome, thresholds=known)
    finally:
        if indexer:
            indexer.budget = budget


def _record(part: LatentAttention, call: Call) -> np.void:
    record, spec = np.zeros(1, latent.LATENT)[0], part.spec
    assert spec.latent
    for index, name in enumerate(latent.MATRICES):
        if name in part.linears:
            record["matrices"][index] = linear_record(part.linears[name])
    record["columns"] = list(accumulate(PANEL * record["matrices"]["panels"], initial=0))
    record["output"] = linear_record(part.linears["output"])
    for name, stack in zip(("absorbs", "expands"), spec.latent.weight.products, strict=True):
        assert isinstance(stack, CpuGrouped)
        record[name] = stack.records.ctypes.data
    for name, norm in part.norms.items():
        record[name] = norm_record(norm)
    if spec.indexer:
        record["index_shared"] = index_kernel.scratch_floats(part.index_heads, spec.indexer.budget)
    record["plain"], record["value"] = spec.latent.plain_size, spec.latent.value_size
    record["size"], record["shared"] = call.hidden.shape[-1], shared_floats(spec.shape.heads)
    if gate := part.linears.get("gate"):
        record["gates"] = shape_of(gate)[0] // spec.shape.heads
    record["temperature"] = temperature_of(part.module)
    return record


def _rotations(call: Call, first: int, end: int) -> Iterator[np.void]:
    """Those of the start of these columns, and then of their end. DeepSeek's come first."""
    ropes = list(rope_records(call, end - first))
    forms = [(one, True) for one in ropes if one["are_neighbours"]] + [
        (one, False) for one in ropes
    ]
    yield from (np.void((*form, first), latent.ROTATION) for form in forms)
    for rope, unzips in forms:
        if first < (column := end - 2 * rope["pairs"]) < end:
            yield np.void((rope, unzips, column), latent.ROTATION)


def _select(record: np.ndarray, layer: AttentionLayer, owner: int, layout: BatchLayout) -> object:
    """Point the kernel at this step's selection, which a layer with an index is about to fill."""
    selector = layer.spec.selector
    assert selector
    if layer.spec.indexer:
        slots, index = _slots(owner, len(layout.positions), 2 * selector.budget), record["index"]
        index["budget"], index["out"] = selector.budget, slots.ctypes.data
        index["width"] = slots.shape[1]
        counts = np.minimum(layout.positions + 1, selector.budget)
        selector.selection = Selection(torch.from_numpy(slots), torch.from_numpy(counts))
    assert selector.selection
    selected = selected_layout(selector.selection)
    words = layout_words(selected, is_selected=True)
    record["selection"] = words.ctypes.data
    return selected, words


@lru_cache(1)
def _slots(owner: int, tokens: int, width: int) -> np.ndarray:
    """The layers of one owner share it."""
    return np.empty((tokens, width), np.int64)
