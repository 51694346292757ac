"""What follows the last layer, without torch."""

import contextlib
import math
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.layers.graph import HIDDEN
from cluster.kernels.cpu.layers.norm import normalise
from cluster.model.backends.cpu_experts import PackedProduct
from cluster.model.fusion.cpu.base import Caller, norm_kernel, norm_record
from cluster.model.fusion.cpu.wiring import Wiring
from cluster.model.fusion.recipe import Norm, takes_only_rows
from cluster.model.fusion.trial import Kernel, Unfit, agree
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import PackedLinear, first_of
from cluster.model.runner import Runner

_FACTORS = "logit_scale", "lm_head_multiplier"


class FusedHead:
    def __init__(self, norm: Norm, product: PackedProduct, model: TracedModel) -> None:
        self._norm, self._record, self._product = norm, norm_record(norm), product
        self._divisor = np.float32(getattr(model.config, "logits_scaling", 1))
        factors = (getattr(model.config, name, None) for name in _FACTORS)
        self._factor = np.float32(next(filter(None, factors), 1))
        self.soft_cap = np.float32(getattr(model.config, "final_logit_softcapping", 0) or 0)

    @classmethod
    def of(cls, model: TracedModel) -> Self | None:
        """None unless those two follow the layers. The caller checks it on a trial batch."""
        match list(model.after.values()):
            case [module, PackedLinear(product=PackedProduct() as product, in_features=size)]:
                if (norm := Norm.of(module)) and len(norm.weight) == size:
                    return cls(norm, product, model)
        return None

    def run(self, hidden: np.ndarray) -> np.ndarray:
        """`hidden` is overwritten."""
        normalise(hidden, self._record, hidden.shape[1], hidden)
        logits = self._product.of_rows(hidden)
        if self._divisor != 1:
            logits /= self._divisor
        if self._factor != 1:
            logits *= self._factor
        if self.soft_cap:
            logits /= self.soft_cap
            np.tanh(logits, out=logits)
            logits *= self.soft_cap
        return logits


@torch.inference_mode()
def fuse_after(runner: Runner) -> None:
    """For an eager step: the final norm, and any module that joins residual streams before it.

    Torch's bits would vary with the batch, and differ from those of a `FusedHead`.
    """
    model = runner.traced_model
    for module in model.base.children():
        if {*module.modules()} & {*model.after.values()} and takes_only_rows(module):
            with contextlib.suppress(Unfit, RuntimeError):  # From the probe of an unusual module.
                norm = Norm.of(module)
                shape = (len(norm.weight),) if norm else model.trace.layers[-1].shape
                rows = 0.25 + torch.arange(3.0 * math.prod(shape)).sin().view(1, 3, *shape)
                kernel = norm_kernel(norm) if norm else _taped(module, shape, runner)
                if agree(first_of(kernel(rows)), module(rows)):
                    module.forward = kernel


def _taped(module: nn.Module, shape: tuple[int, ...], runner: Runner) -> Kernel:
    if not any(module.children()):
        raise Unfit
    wiring = Wiring(module, runner.backend)
    output = wiring.run(partial(module, wiring.given(HIDDEN, 1, 1, *shape)))
    caller = Caller(runner, wiring.graph(output))

    def kernel(hidden: Tensor) -> Tensor:
        return caller.run({HIDDEN: hidden[0]})[None]

    return kernel
