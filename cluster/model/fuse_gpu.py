"""On a GPU, fuse each layer that passes its own trial."""

from typing import Any

import torch

from cluster.model import fused_trial
from cluster.model.backends.base import Inputs
from cluster.model.fusable import at_far_positions, may_fuse
from cluster.model.fused_block import FusedBlock
from cluster.model.fused_router import try_fusing_routers
from cluster.model.layers.linear import LayerProxy
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers


def fuse_layers(
    runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors
) -> dict[int, FusedBlock]:
    model, modules = runner.traced_model, runner.traced_model.layers
    blocks, passed = dict[int, FusedBlock](), dict[int, FusedBlock]()

    def trial(index: int, block: FusedBlock, *args: Any, **options: Any) -> torch.Tensor:
        if fused_trial.passes_trial(block, runner.caches[index], inputs.layout, *args, **options):
            passed[index] = block
        return args[0] if args else options["hidden_states"]

    def run(index: int, hidden: torch.Tensor, *_: Any, **options: Any) -> torch.Tensor:
        [cache] = runner.attention[index].caches
        layout = runner.inputs.layout_in(cache.shape.window)
        return passed[index].run(cache, layout, hidden, options["position_embeddings"])

    for experts in (one for i in range(*layers) for one in model.experts(i)):
        fused_trial.try_fusing_gate(experts, runner.backend.device)
    for layer in modules[slice(*layers)]:
        try_fusing_routers(layer, runner.backend.dtype)
    if model.trace.illegal_cuts - {0}:  # Layers share more than `hidden`.
        return {}
    for i in (i for i in range(*layers) if may_fuse(runner, i)):
        if block := FusedBlock.of(modules[i], runner.attention[i].shape):
            blocks[i], runner.route[i] = block, LayerProxy(modules[i], trial, i, block)
    if blocks:
        runner.run(layers, at_far_positions(model, inputs), boundary)
    for i in blocks:
        runner.route[i] = LayerProxy(modules[i], run, i) if i in passed else modules[i]
    return passed
