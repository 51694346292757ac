"""What a stage has fused, and routers whose difference from our kernels' is hard to see."""

from unittest import mock

import torch

NORMS = "input_layernorm", "post_attention_layernorm"
GROUPS_BY_BEST = {
    "topk_method": "group_limited_greedy", "n_routed_experts": 4, "n_group": 2, "topk_group": 1,
    "num_experts_per_tok": 2,
}  # fmt: skip


def is_fused(module):
    kernel = getattr(module.forward, "func", module.forward)
    return kernel.__module__.startswith("cluster.model.fusion")


def fused_parts(stage, index):
    """The paths of the layer's fused modules, and "layer" if it is fused as a whole."""
    modules = stage._traced_model.layers[index].named_modules()
    whole = {"layer"} if index in stage.compiler.fused else set()
    return whole | {path for path, module in modules if is_fused(module)}


def hide_ranking_of_groups(router):
    """Make a group's two experts score nearly alike, so that both rankings of groups agree.

    Returns a token for which group 0 has the best expert, and group 1 the best two.
    """
    weight = router.weight.data
    weight[1::2] = weight[::2]
    weight[:, 0] = torch.tensor([1.0, -9.0, 0.9, 0.9]) * 1e-6
    return 1e6 * torch.eye(weight.shape[1], device=weight.device)[:1]


def score_other_groups_as_zero(router):
    """It then chooses as before, for as long as the corrected scores are positive."""
    own, fill = router.forward, torch.Tensor.masked_fill
    router.e_score_correction_bias = router.e_score_correction_bias.abs()

    def forward(hidden_states):
        with mock.patch.object(torch.Tensor, "masked_fill", lambda x, mask, _: fill(x, mask, 0)):
            return own(hidden_states)

    router.forward = forward
