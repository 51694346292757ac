"""On a CPU, replace layers with fused kernels where a trial shows that they match."""

from typing import Any

import torch

from cluster.model.backends import cpu_moe
from cluster.model.backends.base import Inputs, agree
from cluster.model.backends.cpu import CpuBackend
from cluster.model.backends.cpu_fusion import FusedHead, FusedLayers, Run
from cluster.model.fusable import THRESHOLD_OPS, at_far_positions, may_fuse
from cluster.model.hf.dataflow import BEFORE
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.experts import is_experts
from cluster.model.layers.linear import LayerProxy
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers


def fuse_range(
    runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> FusedLayers | None:
    """Fuse its blocks of experts, and then the range, if trials match Transformers' own."""
    model, backend, held = runner.traced_model, runner.backend, range(*layers)
    assert isinstance(backend, CpuBackend)
    for index in (i for i in held if not model.trace.operations[i] & THRESHOLD_OPS):
        for block in model.layers[index].children():
            if is_experts(getattr(block, "experts", block)) and not is_experts(block):
                cpu_moe.try_fusing(block, backend.threads, backend.arena)
    if backend.kv_dtype != "auto" or not all(may_fuse(runner, index) for index in held):
        return None
    modules, caches = model.layers[slice(*layers)], [runner.caches[index] for index in held]
    if not (fused := FusedLayers.of(modules, caches, backend.threads)):
        return None

    def run(run: Run, *args: Any, **options: Any) -> torch.Tensor:
        layouts = runner.inputs.layout, runner.inputs.window_layout or runner.inputs.layout
        return fused.run(run, layouts, *args, **options)

    inputs = at_far_positions(model, inputs)
    expected = runner.run(layers, inputs, boundary).hidden
    runner.route[slice(*layers)] = runner.skips[slice(*layers)]
    for one in fused.runs:
        runner.route[held[one.first]] = LayerProxy(modules[one.first], run, one)
    if not agree(runner.run(layers, inputs, boundary).hidden, expected):
        runner.route[slice(*layers)] = modules
        return None
    runner.on_allocate.append(lambda: fused.use([runner.caches[index] for index in held]))
    return fused


def may_skip_forward(model: TracedModel) -> bool:
    operations = model.trace.operations
    around = operations[BEFORE] | operations[len(model.layers)]
    return bool(model.rotary) and not THRESHOLD_OPS & around


def fused_head(model: TracedModel) -> FusedHead | None:
    """Only a trial can show that it matches the model's own."""
    return FusedHead.of(list(model.after.values()), getattr(model.config, "logits_scaling", 1.0))
