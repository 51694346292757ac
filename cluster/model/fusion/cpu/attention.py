"""The CPU's kernel for attention that is not latent or sparse."""

from functools import partial
from itertools import accumulate

import numpy as np
from torch import Tensor, nn

from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.layers import attention
from cluster.kernels.cpu.layers.output_gate import SIGMOID, SOFTPLUS
from cluster.model.attention_layer import AttentionLayer
from cluster.model.fusion.attention import Attention
from cluster.model.fusion.cpu.base import Fused, linear_record, norm_record, rope_records
from cluster.model.fusion.trial import Kernel, Trial, on_cpu
from cluster.model.layers.linear import LayerOutput, first_of

_FACTORS = {"key": "key_multiplier", "value": "v_scale"}


@on_cpu.register
def _attention(part: Attention, trial: Trial) -> Kernel | None:
    layer, call = trial.runner.attention[part.kv_owner], trial.call_of(part.module)
    record, shape = np.zeros(1, attention.ATTENTION)[0], layer.shape
    for index, linear in enumerate(part.inputs):
        record["inputs"][index] = linear_record(linear)
    starts = list(accumulate(PANEL * record["inputs"]["panels"], initial=0))
    record["output"], record["temperature"] = (
        linear_record(part.output),
        temperature_of(part.module),
    )
    record["size"], record["width"] = call.hidden.shape[-1], starts[-1]
    for name, (matrix, column, stride, size) in part.heads.items():
        heads = record[name]
        heads["column"], heads["stride"], heads["size"] = starts[matrix] + column, stride, size
        heads["factor"] = getattr(part.module, _FACTORS.get(name, ""), 1)
    record["rotates_first"] = part.rotates_first
    for name, norm in part.norms.items():
        record[name]["norm"] = norm_record(norm)

    def kernel(rope: np.void, curve: int) -> Fused:
        def bind() -> None:
            own["cache"] = layer.caches[0].record

        own = np.array([record])
        own["rope"], own["curve"] = rope, curve
        routine = attention.routine_of(own, shape)
        return Fused(trial, part.module, routine, part, bind)

    curves = [SIGMOID, SOFTPLUS] if "gate" in part.heads else [SIGMOID]
    kernels = (kernel(rope, one) for rope in rope_records(call, shape.head_size) for one in curves)
    return trial.first_match(part.module, kernels, outcome=partial(with_kv, layer))


def with_kv(layer: AttentionLayer, output: LayerOutput) -> list[Tensor]:
    """The order of a key's values changes no output, but a module may read what a kernel stored."""
    caches, rows = [*layer.caches[0].pages, *layer.caches[1:]], first_of(output)
    return [rows, *(pages.gather([0])[: rows.shape[1]] for pages in caches)]


def temperature_of(module: nn.Module) -> tuple[float, int, int]:
    """Llama 4's, or the one that Mistral's models state among their RoPE parameters."""
    if temperature := getattr(module, "temperature", None):
        return temperature[1], 1, temperature[0]
    rope = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    if growth := rope.get("llama_4_scaling_beta"):
        return growth, 0, rope.get("original_max_position_embeddings", 0)
    return 0, 0, 0
