"""The CPU's kernel for a block of experts."""

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import PackedMatrix
from cluster.kernels.cpu.layers import moe
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.routing import Routing
from cluster.model.backends.cpu import CpuBackend
from cluster.model.backends.cpu_experts import CpuExperts, PackedProduct
from cluster.model.fusion.cpu.base import Fused, matrix_record, write_linears
from cluster.model.fusion.cpu.mlp import ACTIVATIONS
from cluster.model.fusion.moe import Moe
from cluster.model.fusion.trial import Call, Kernel, Trial, on_cpu

_TRIAL_TOKENS = 8


@on_cpu.register
def _moe(part: Moe, trial: Trial) -> Kernel | None:
    backend, router, packed = trial.runner.backend, part.router, part.experts.packed
    assert isinstance(backend, CpuBackend)
    (count, size), record = router.weight.shape, np.zeros(1, moe.MOE)
    held = [one for name in packed.names if isinstance(one := packed.matrices[name], CpuExperts)]
    stacks = [np.array(list(map(matrix_record, experts.products))) for experts in held]
    if packed.width % (2 * PANEL) or stacks[0][0]["depth"] != size:
        return None
    block = record[0]
    if shared := part.shared:
        if (shared.activation, shared.size) != (part.experts.activation, size):
            return None
        write_linears(block, ("shared_gate", "shared_up", "shared_down"), shared.projections)
    if part.shared_weight:
        write_linears(block, ["shared_weight"], [part.shared_weight])
    if not (product := getattr(router.module, "product", None)):
        weight = router.weight
        narrow = weight.bfloat16() if torch.equal(weight.bfloat16().float(), weight) else weight
        (matrix := PackedMatrix(count, size, narrow.dtype, backend.arena)).write(narrow)
        product = PackedProduct(matrix, router.bias, backend.threads)
    block["router"], block["routine"] = matrix_record(product), moe.routine().address
    block["gate_ups"], block["downs"] = (stack.ctypes.data for stack in stacks)
    block["size"], block["width"], block["count"] = size, packed.width // 2, count
    block["activation"] = ACTIVATIONS[part.experts.activation]

    def routed(routing: Routing) -> Fused:
        for name, value in routing._asdict().items():
            block[name] = value.data_ptr() if isinstance(value, Tensor) else value or 0
        routine = Routine(moe.routine(), record.copy(), moe.STEPS, moe.row_floats(block))
        return Fused(trial, part.module, routine, (part, stacks, product))

    call = Call((torch.empty(1, _TRIAL_TOKENS, size),), {})
    with router.below_zero():
        return trial.first_match(part.module, map(routed, router.routings), call)
