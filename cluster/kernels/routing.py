"""How a router's logits become each token's experts, on any device."""

from typing import NamedTuple

import torch


class Routing(NamedTuple):
    chosen: int
    is_sigmoid: bool = False  # Otherwise the scores are a softmax.
    normalises: bool = True  # The chosen weights then add up to `scale`.
    scale: float = 1.0
    correction: torch.Tensor | None = None  # It sways the choice, and not the weights.
    groups: int = 1
    chosen_groups: int = 1  # Those whose two best experts score most.
    is_root_softplus: bool = False  # The scores are that instead. Only a CPU has this,
    gains: torch.Tensor | None = None  # a factor of each expert's weight,
    least_sum: float = 0.0  # a bound on what the weights are normalised by,
    ranks_by_best: bool = False  # groups that are ranked by their best expert alone,
    table: torch.Tensor | None = None  # a table of each token id's experts,
    # and PhiMoE's weights: a softmax of the experts left that are within this share of the best.
    margin: float = 0.0

    @property
    def may_hide(self) -> bool:
        """Whether a trial might pass a kernel that lacks some of it."""
        has_plain_groups = self.correction is None and self.chosen_groups < self.groups
        return has_plain_groups or self.table is not None or bool(self.margin)
