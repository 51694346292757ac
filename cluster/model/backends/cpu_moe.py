"""Recognise a block of experts, and run it in one kernel call."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from cluster.kernels.cpu.base.memory import Arena
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense import matmul
from cluster.kernels.cpu.dense.matmul import PackedMatrix
from cluster.kernels.cpu.layers import gates, moe
from cluster.model.backends.base import agree
from cluster.model.backends.cpu_experts import PackedProduct

_TRIAL_TOKENS, _CORRECTION = 8, "e_score_correction_bias"
_SHARED = {"gate_proj": "shared_gate", "up_proj": "shared_up", "down_proj": "shared_down"}
_ACTIVATIONS: dict[int, Any] = {
    gates.SILU: torch.nn.functional.silu,
    gates.GELU_TANH: torch.nn.GELU(approximate="tanh"),
}


def activation_of(function: Any) -> int | None:
    """The kernels' number for it. The values are large enough to show a clamp."""
    x = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e4, 1e4])])
    known = (
        k for k, own in _ACTIVATIONS.items() if torch.allclose(function(x), own(x), 1e-5, 1e-6)
    )
    return next(known, None)


def record_of(module: Any) -> Any:
    """A linear layer's `MATRIX` record, if that is all there is to its product."""
    product = getattr(module, "product", None)
    return product.record if isinstance(product, PackedProduct) else None


class FusedMoe:
    """Replaces the block's `forward`. A fused layer reads the same `record`."""

    def __init__(self, boxed: np.ndarray, held: list[Any], threads: int) -> None:
        """`held` is what the record has addresses of."""
        self._boxed, self._held, self._threads, self.record = boxed, held, threads, boxed[0]

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states.flatten(0, -2).contiguous().numpy()
        out = np.empty((len(x), matmul.padded(x.shape[1])), np.float32)
        moe.run_block(x, self._boxed, out, self._threads)
        return torch.from_numpy(out[:, : x.shape[1]]).reshape(hidden_states.shape)


@torch.inference_mode()
def try_fusing(block: Any, threads: int, arena: Arena) -> None:
    """Fuse it if, with one of the routings that we know, it gives what its own `forward` gives."""
    if not (fused := _describe(block, threads, arena)):
        return
    record = fused.record
    x = torch.randn(1, _TRIAL_TOKENS, record["size"], generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-1, 0.5, _TRIAL_TOKENS)[:, None]
    by_likelihood = bool(record["correction"]), not record["correction"]
    with _lowered_correction(block, record), contextlib.suppress(TypeError):  # Other arguments.
        expected = block(x)
        if not isinstance(expected, torch.Tensor) or expected.shape != x.shape:
            return
        for record["is_sigmoid"], record["normalises"] in itertools.product(by_likelihood, (1, 0)):
            if agree(fused(x), expected):
                block.forward = fused
                return


@contextlib.contextmanager
def _lowered_correction(block: Any, record: Any) -> Iterator[None]:
    """Some routers score the groups that they pass over as 0. That shows only below zero."""
    owner = next((m for m in block.modules() if _CORRECTION in m._buffers), None)
    if not (owner and record["correction"]):
        yield
        return
    own, address = getattr(owner, _CORRECTION), int(record["correction"])
    setattr(owner, _CORRECTION, lowered := (own.float() - own.max() - 2).contiguous())
    record["correction"] = lowered.data_ptr()
    try:
        yield
    finally:
        setattr(owner, _CORRECTION, own)
        record["correction"] = address


def _describe(block: Any, threads: int, arena: Arena) -> FusedMoe | None:
    parts = dict(block.named_children())
    experts, router = parts.pop("experts"), parts.pop("gate", None) or parts.pop("router", None)
    shared = parts.pop("shared_experts", None) or parts.pop("shared_expert", None)
    shared_weight, packed = parts.pop("shared_expert_gate", None), experts.forward
    weight, is_plain = getattr(router, "weight", None), packed.has_gate and not parts
    if not is_plain or weight is None or weight.dim() != 2 or list(router.children()):
        return None
    stacks = [packed.matrices[name].products for name in packed.names]
    activation = activation_of(lambda x: packed.activation(torch.cat([x, x**0])[None])[0])
    are_packed = all(isinstance(product, PackedProduct) for stack in stacks for product in stack)
    if not are_packed or activation is None or packed.width % (2 * PANEL):
        return None

    boxed, (count, size) = np.zeros(1, moe.MOE), weight.shape
    record, arrays = boxed[0], [np.array([one.record for one in stack]) for stack in stacks]
    held: list[Any] = [arrays]
    if record_of(router) is None:
        narrow = weight.bfloat16() if torch.equal(weight.bfloat16().float(), weight) else weight
        (matrix := PackedMatrix(count, size, narrow.dtype, arena)).write(narrow)
        held.append(product := PackedProduct(matrix, getattr(router, "bias", None), threads))
    record["router"] = product.record if held[1:] else record_of(router)
    linears = {name: getattr(shared, own, None) for own, name in _SHARED.items() if shared}
    for name, module in (
        linears | ({"shared_weight": shared_weight} if shared_weight else {})
    ).items():
        if (matrix_record := record_of(module)) is None:
            return None
        record[name] = matrix_record
    if shared and activation_of(getattr(shared, "act_fn", torch.neg)) != activation:
        return None

    def setting(name: str, default: Any) -> Any:
        value = getattr(router, name, getattr(block, name, None))
        return default if value is None else value

    if (correction := setting(_CORRECTION, None)) is not None:
        held.append(correction := correction.float().contiguous())
        record["correction"] = correction.data_ptr()
    groups = setting("num_group", setting("n_group", 1))
    # Routers with no correction rank their groups in another way, which a trial could miss.
    if correction is None and setting("topk_group", groups) < groups:
        return None
    if count % groups or len(arrays[0]) != count or arrays[0][0]["depth"] != size:
        return None
    record["gate_ups"], record["downs"] = (array.ctypes.data for array in arrays)
    record["size"], record["width"], record["count"] = size, packed.width // 2, count
    record["chosen"], record["activation"] = packed.chosen, activation
    record["groups"], record["top_groups"] = groups, setting("topk_group", groups)
    record["scale"], record["routine"] = (
        setting("routed_scaling_factor", 1.0),
        moe.routine().address,
    )
    return FusedMoe(boxed, held, threads)
