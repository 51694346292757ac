"""Check a `FusedBlock` against Transformers' layer, on the device and in the stage's own dtype.

In 16 bits, rounding through a whole layer could hide a real difference, or send a token to another
expert. So the matmuls and attention return the same random values to both, and each fused piece
between them is compared on its own.
"""

import contextlib
from typing import Any

import torch

from cluster.kernels.gpu.attention import DeviceCache
from cluster.kernels.gpu.block import silu_and_multiply
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.model.fused_block import FusedBlock
from cluster.model.layers.experts import PackedExperts
from cluster.model.layers.linear import first_of

_ROUNDINGS = 2  # The error allowed, in units of the dtype's epsilon.
_LARGEST_SCALE = 30  # Shows a clamp, yet a product of two such values fits in float16.


def passes_trial(
    block: FusedBlock, cache: DeviceCache, layout: DeviceLayout, /, *args: Any, **options: Any
) -> bool:
    """The arguments after `layout` are the layer's. This sets the block's `rotary_columns`."""
    cos_sin = options.get("position_embeddings")
    if not (args and isinstance(cos_sin, tuple) and [t.dim() for t in cos_sin] == [3, 3]):
        return False
    trial = _Trial(block, *args, **options)
    # The table has each angle twice, or once. Some layers do not use it.
    for columns in (cos_sin[0].shape[2], 2 * cos_sin[0].shape[2], 0):
        block.rotary_columns = columns
        if columns <= cache.shape.head_size and trial.agrees(cache, layout, cos_sin):
            return True
    return False


def try_fusing_gate(experts: PackedExperts, device: torch.device) -> None:
    """Use one kernel for the experts' activation, if that is SiLU of one half times the other."""

    def fused(rows: torch.Tensor) -> torch.Tensor:
        return silu_and_multiply(*rows.chunk(2, 1))

    if experts.has_gate:
        rows = torch.randn(6, experts.width, generator=torch.Generator().manual_seed(0))
        rows = (rows * torch.logspace(0, 5, 6)[:, None]).to(device)  # Large enough for any clamp.
        if _is_close(fused(rows), experts.activation(rows)):
            experts.activation = fused


class _Trial:
    def __init__(self, block: FusedBlock, hidden: torch.Tensor, *args: Any, **options: Any) -> None:
        """Run Transformers' layer, and note what enters and leaves each part that is not fused."""
        self._block, self._random = block, torch.Generator().manual_seed(0)
        self._inputs: dict[str, list[torch.Tensor]] = {}
        self._hidden = self._like(hidden[0])[None]
        attention, mlp = block.layer.self_attn, block.layer.mlp
        parts = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj]}
        parts["o_proj"] = [attention.o_proj]
        if block.is_gated:
            parts |= {"gate_up": [mlp.gate_proj, mlp.up_proj], "down_proj": [mlp.down_proj]}
        else:
            parts["mlp"] = [mlp]
        self._names = {m: (name, i) for name, same in parts.items() for i, m in enumerate(same)}
        self._outputs = {name: [hidden] * len(same) for name, same in parts.items()}
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, attention, "attend", attention.attend)
            attention.attend = self._attend
            for module in self._names:
                stack.enter_context(module.register_forward_hook(self._replace_output))
            self._expected = block.layer(self._hidden.clone(), *args, **options)[0]

    def agrees(self, cache: DeviceCache, layout: DeviceLayout, cos_sin: Any) -> bool:
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

        def call(name: str, _: Any, x: torch.Tensor) -> Any:
            ours = [x] * len(self._inputs[name])
            if name == "attention":
                ours[1:] = cache.keys[layout.slots], cache.values[layout.slots]
            pairs.extend(zip(ours, self._inputs[name], strict=True))
            outputs = self._outputs[name]
            return outputs if outputs[1:] else outputs[0]

        output = self._block.run(cache, layout, self._hidden, cos_sin, call)
        pairs.append((output.flatten(0, -2), self._expected))
        return bool(torch.stack([_is_close(*pair) for pair in pairs]).all())

    def _attend(self, *query_key_value: torch.Tensor) -> torch.Tensor:
        self._inputs["attention"] = [tensor.clone() for tensor in query_key_value]
        self._outputs["attention"] = [output := self._like(query_key_value[0])]
        return output.clone()

    def _replace_output(self, module: Any, args: tuple[torch.Tensor], output: Any) -> Any:
        name, index = self._names[module]
        self._inputs.setdefault(name, []).append(args[0].flatten(0, -2).clone())
        self._outputs[name][index] = rows = self._like(first_of(output).flatten(0, -2))
        replaced = rows.clone().view(first_of(output).shape)
        return (replaced, *output[1:]) if isinstance(output, tuple) else replaced

    def _like(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows of growing size. Their mean is not zero, which tells LayerNorm from RMSNorm."""
        scales = _LARGEST_SCALE ** torch.linspace(-0.5, 1, len(rows))[:, None]
        values = torch.randn(len(rows), rows[0].numel(), generator=self._random) + 0.5
        return (values * scales).view(rows.shape).to(rows)


def _is_close(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    tolerance = max(1e-5, _ROUNDINGS * torch.finfo(ours.dtype).eps)
    ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
    return ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all()
