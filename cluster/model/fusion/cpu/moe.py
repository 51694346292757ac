"""The CPU's kernel for a block of experts."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.base.routine import MATRIX
from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers import moe
from cluster.model.backends.base import Experts as Stack
from cluster.model.backends.base import Product
from cluster.model.backends.cpu_experts import CpuExperts
from cluster.model.fusion.cpu.base import Fused, matrix_record, norm_record, packed, write_linears
from cluster.model.fusion.cpu.mlp import stacks_of, write_mlp
from cluster.model.fusion.moe import Experts, LooseExperts, Moe, Router
from cluster.model.fusion.trial import Call, Kernel, Trial, Unfit, on_cpu
from cluster.model.layers.experts import SideBySide
from cluster.model.layers.linear import first_of

_TRIAL_TOKENS = 8


@on_cpu.register
def _moe(part: Moe, trial: Trial) -> Kernel | None:
    record, stacks, thresholds = np.zeros(1, moe.MOE), [], part.experts.gating.thresholds
    thresholds += ["clamp"] * any(one.least_sum or one.margin for one in part.router.routings)
    if part.shared:
        write_mlp(record[0]["shared"], stacks := stacks_of(part.shared), part.shared.gating, trial)
        thresholds += part.shared.gating.thresholds
    if part.shared_weight:
        write_linears(record, ["shared_weight"], [part.shared_weight])
    if part.latent:
        write_linears(record, ("narrow", "widen"), part.latent)
    size = trial.call_of(part.module).hidden.shape[-1]
    kernels = _kernels(record, part, part.router, part.experts, trial, stacks)
    call = Call((torch.empty(1, _TRIAL_TOKENS, size),), {})
    if part.router.routings[0].table is not None:  # The kernel reads the batch's own token ids.
        if trial.recipe.model.family.is_multimodal:  # Its layers are given others for an image.
            return None
        call = trial.call_of(part.module)
    with part.router.below_zero():  # Some blocks return their router's scores too, for training.
        return trial.first_match(
            part.module, kernels, call, (), lambda out: [first_of(out).view(-1, size)], thresholds
        )


@on_cpu.register
def _loose_experts(part: LooseExperts, trial: Trial) -> Kernel | None:
    record = np.zeros(1, moe.MOE)
    record["router_norm"] = norm_record(part.router_norm)
    record["experts_norm"] = norm_record(part.experts_norm)
    call = Call((torch.empty(_TRIAL_TOKENS, len(part.experts_norm.weight)),), {})
    return trial.first_match(part.run, _kernels(record, part, part.router, part, trial), call)


def _kernels(
    record: np.ndarray, part: Moe | LooseExperts, router: Router, experts: Experts, trial: Trial,
    *held: object,
) -> Iterator[Fused]:  # fmt: skip
    """One for each way in which the router may choose."""
    block, routed, product = record[0], experts.packed, _product(router, trial)
    stacks = [one for name in routed.names for one in _stacks(routed.matrices[name])]
    write_mlp(own := block["experts"], stacks, experts.gating, trial)
    block["router"] = matrix_record(product)
    block["size"], own["chosen"] = block["router"]["depth"], routed.chosen
    own["weighs_inputs"] = getattr(experts.module, "weighs_inputs", False)
    if own["x_floats"] > block["size"]:
        raise Unfit
    if block["narrow"]["panels"] or block["experts_norm"]["weight"]:
        own["x_floats"] = padded(own["x_floats"])
    for routing in router.routings:
        block["routing"] = tuple(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in routing)
        routine = moe.routine_of(record.copy())._replace(reads_tokens=routing.table is not None)
        yield Fused(trial, part.module, routine, (part, stacks, product, held))


def _stacks(experts: Stack) -> list[np.ndarray]:
    if isinstance(experts, SideBySide):
        return _stacks(experts.gates) + _stacks(experts.ups)
    assert isinstance(experts, CpuExperts)
    return [np.array(list(map(matrix_record, experts.products)), MATRIX)]


def _product(router: Router, trial: Trial) -> Product:
    if product := getattr(router.linear, "product", None):
        return product
    weight, bias = router.linear.get_parameter("weight"), getattr(router.linear, "bias", None)
    return packed(trial.runner.backend, weight, bias)
