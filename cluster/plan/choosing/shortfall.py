"""Say by how much a model does not fit, and what would help."""

import math
from collections.abc import Sequence

from cluster.cache_spec import PoolSpec
from cluster.config import PipelineSettings
from cluster.messages import BLOCK_TOKENS
from cluster.plan.costs import Costs
from cluster.plan.description import ModelDescription
from cluster.plan.devices import Device
from cluster.plan.nodes import GB
from cluster.plan.plan import PlannedStage

_ROUNDED_BITS = {"int8": 8.25, "int4": 4.6}  # For each weight of a layer, near enough for advice.


def size(count: float) -> str:
    return f"{count / GB:.1f} GB" if abs(count) >= GB else f"{count / 1e6:.3g} MB"


def explain_shortfall(
    settings: PipelineSettings,
    costs: Costs,
    offered: Sequence[Device],
    closest: Sequence[PlannedStage],
    floor_tokens: int,
    pools: PoolSpec,
) -> str:
    """`closest` is the split that came closest to fitting."""
    devices = [stage.device for stage in closest]
    weights = sum(s.device.ranks * s.load.weight_bytes for s in closest)
    kv = sum(s.device.ranks * pools.nbytes(floor_tokens, *s.load.token_bytes) for s in closest)
    usable = offered if settings.split.stage_count is None else devices
    free = sum(device.ranks * max(0, device.memory_bytes) for device in usable)
    fixed = "weights and recurrent state" if costs.model.has_state else "weights"
    text = (
        f"the model does not fit: it needs {size(weights + kv)} ({size(weights)} of {fixed} and "
        f"{size(kv)} of KV for {floor_tokens} tokens), and {size(free)} is free after headroom"
    )
    if (short := weights + kv - free) > 0:
        text += f", so it is {size(short)} short"
    else:
        overflows = [
            max(pools.nbytes(floor_tokens, *held.token_bytes) - held.room for held in s.holdings)
            for s in closest
        ]
        stage = overflows.index(short := max(overflows))
        address = devices[stage].node.address
        text += f", but stage {stage} on {address} is {size(short)} short"

    remedies = []
    if (tokens := min(s.kv_capacity_tokens for s in closest) // BLOCK_TOKENS * BLOCK_TOKENS) > 0:
        flag = "kv-cache-tokens" if settings.cache.kv_cache_tokens else "max-model-len"
        remedies.append(f"--{flag} {tokens}")
        if costs.model.kv_dtype != "int8" and short < kv / 3:
            remedies.append("--kv-dtype int8")
    if any(costs.bytes_per_parameter(device) > 2 for device in devices):
        remedies.append("--dtype bfloat16")
    # If not even the weights fit, making them fit is a start.
    if kinds := _roundings(settings, costs.model, weights, short if tokens > 0 else weights - free):
        remedies.append(f"--quantize {' or '.join(kinds)}")
    if costs.model.is_quantized and not settings.model.quantize:
        remedies.append("a checkpoint with fewer bits a weight")
    if costs.model.has_state and settings.scheduler.max_seqs > 1:
        remedies.append("a lower --max-num-seqs")
    if costs.model.encoder:
        remedies.append("--max-images 0")
    if settings.split.has_cuts:
        remedies.append("leaving the split to the planner")
    if len(offered) > len(devices) and settings.split.stage_count:
        remedies.append("more stages")
    largest = max(offered, key=lambda device: device.ranks * device.memory_bytes)
    if largest.memory_bytes > 0:
        count = math.ceil(short / largest.ranks / largest.memory_bytes)
        unit = largest.name if largest.is_gpu else "node" + "s" * (count > 1)
        remedies.append(f"at least {count} more {unit} like {largest.node.address}")
    else:
        remedies.append("a node with more memory")
    return f"{text}. What would help: {'; or '.join(remedies)}"


def _roundings(
    settings: PipelineSettings, model: ModelDescription, held: int, short: int
) -> list[str]:
    """The values of `--quantize` that would take `short` bytes off those `held`."""
    if model.is_quantized and settings.model.quantize != "int8":
        return []
    inner = sum(layer.parameters for layer in model.layers)
    outer = model.embedding_parameters + model.head_parameters - model.tied_parameters
    outer += model.encoder_parameters
    rest = outer + settings.scheduler.max_seqs * sum(layer.state_bytes for layer in model.layers)
    return [
        kind
        for kind, bits in _ROUNDED_BITS.items()
        if kind != settings.model.quantize and held - rest - inner * bits / 8 >= short
    ]
