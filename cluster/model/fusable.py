"""Which layers a fused kernel may replace, on any device."""

import torch

from cluster.model.backends.base import Inputs
from cluster.model.hf.traced_model import TracedModel
from cluster.model.runner import Runner

# The fused kernel has none of these ops, and a trial may never reach the values where they matter.
THRESHOLD_OPS = {"clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "where", "tanh"}


def may_fuse(runner: Runner, index: int) -> bool:
    whole, attention = runner.traced_model.trace, runner.attention.get(index)
    trace, operations = whole.layers[index], whole.operations[index]
    if not (attention and attention.spec.is_plain) or runner.backend.kv_dtype == "int8":
        return False
    return not (runner.carries or trace.mixers or operations & THRESHOLD_OPS) and trace.rest is None


def at_far_positions(model: TracedModel, inputs: Inputs) -> Inputs:
    """Some layers scale their queries, but only at large positions."""
    far = torch.linspace(0, model.max_positions - 1, len(inputs.positions))
    return inputs._replace(positions=far.to(inputs.positions))
