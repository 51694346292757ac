"""The final norm and the LM head, without torch."""

from typing import Self

import numpy as np

from cluster.kernels.cpu.layers.norm import normalise
from cluster.model.backends.cpu_experts import PackedProduct
from cluster.model.fusion.cpu.base import norm_record
from cluster.model.fusion.recipe import Norm
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import PackedLinear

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
