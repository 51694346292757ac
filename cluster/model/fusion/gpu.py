"""The GPU's kernels for each part. They lie between the products, and CUDA graphs join them."""

import itertools
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from cluster.kernels.gating import SILU
from cluster.kernels.gpu import block
from cluster.kernels.gpu.block import RmsNorm, Rotation
from cluster.kernels.gpu.layout import DeviceLayout
from cluster.kernels.gpu.router import choose_experts
from cluster.kernels.routing import Routing
from cluster.model.backends.cuda import DeviceProduct
from cluster.model.fusion.attention import Attention
from cluster.model.fusion.mlp import Mlp
from cluster.model.fusion.moe import Experts, Router
from cluster.model.fusion.recipe import Layer, Norm, weighted
from cluster.model.fusion.trial import Call, CosSin, Kernel, Trial, Unfit, on_gpu
from cluster.model.layers.linear import LayerOutput, first_of
from cluster.model.layers.parallel import ColumnParallelLinear

__all__ = ["on_gpu"]
_ROUTER_TRIAL_TOKENS = 16
_LAYER_NORMS = "input_layernorm", "post_attention_layernorm"


@on_gpu.register
def _norm(part: Norm, trial: Trial) -> Kernel | None:
    norm = RmsNorm(part.weight, part.epsilon)

    def normalise(hidden_states: Tensor) -> Tensor:
        rows = hidden_states.reshape(-1, len(norm.weight))
        return block.add_and_normalise(rows, None, norm)[1].view(hidden_states.shape)

    return trial.first_match(part.module, [normalise]) if part.is_rms else None


@on_gpu.register
def _attention(part: Attention, trial: Trial) -> Kernel | None:
    runner, output, own_norms = trial.runner, part.output, part.norms.values()
    if not part.is_basic or any(norm.module not in trial.recipe.parts for norm in own_norms):
        return None
    layer, call = runner.attention[trial.recipe.index], trial.call_of(part.module)
    size, angles = layer.shape.head_size, call.rope()[0].shape[2]
    if runner.backend.kv_dtype == "int8" or any(len(norm.weight) != size for norm in own_norms):
        return None
    project, norms = _Joined(part.inputs), [RmsNorm(one.weight, one.epsilon) for one in own_norms]

    def layout_now() -> DeviceLayout:
        layout = runner.inputs.layout_in(layer.shape.window)
        assert isinstance(layout, DeviceLayout)
        return layout

    def attend(
        columns: int, hidden_states: Tensor, *, position_embeddings: CosSin, **_: object
    ) -> LayerOutput:
        [cache], (cos, sin) = layer.caches, position_embeddings
        layout = layout_now()
        projected, rotation = project(hidden_states[0]), Rotation(cos[0], sin[0], columns)
        query = block.rotate_and_store(projected, norms, rotation, cache, layout.slots)
        return output(cache.attend_stored(layout, query).view(1, len(query), -1)), None

    def with_kv(attended: tuple[Tensor, None]) -> list[Tensor]:
        slots = layout_now().slots
        return [attended[0], cache.keys[slots].flatten(1), cache.values[slots].flatten(1)]

    # The table has each angle twice, or once. Some layers do not use it.
    kernels = (partial(attend, columns) for columns in (angles, 2 * angles, 0) if columns <= size)
    opaque = (cache := layer.caches[0], "attend_stored"), (output, "forward")
    return trial.first_match(part.module, kernels, call, opaque, with_kv)


@on_gpu.register
def _mlp(part: Mlp, trial: Trial) -> Kernel | None:
    if part.gating != SILU or len(part.projections) != 3:
        return None
    project, down = _Joined(part.projections[:2]), part.projections[2]

    def mlp(hidden_states: Tensor) -> Tensor:
        gated = block.silu_and_multiply(*project(hidden_states.flatten(0, -2)))
        return down(gated.view(*hidden_states.shape[:-1], gated.shape[1]))

    return trial.first_match(part.module, [mlp], opaque=[(down, "forward")])


@on_gpu.register
def _experts(part: Experts, trial: Trial) -> None:
    """The backend multiplies them as it is, so only their activation is replaced."""
    packed = part.packed
    call = Call((torch.empty(6, packed.width, device=trial.runner.backend.device),), {})
    if part.gating == SILU and trial.first_match(packed.activation, [gate_halves], call):
        packed.activation = gate_halves


def gate_halves(rows: Tensor) -> Tensor:
    return block.silu_and_multiply(*rows.chunk(2, 1))


@on_gpu.register
def _router(part: Router, trial: Trial) -> Kernel | None:
    """Two launches, where Transformers makes 7 to 20."""
    if part.linear is not part.module:
        return None
    call = trial.call_of(part.module)
    match [*call.args, *call.options.values()], call.output:
        case [hidden], (Tensor(ndim=2) as logits, Tensor() as weights, Tensor(dtype=torch.int64)):
            call = call.on(hidden.new_empty(_ROUTER_TRIAL_TOKENS, hidden.shape[-1]))
        case _:
            return None
    dtype, weights_dtype = logits.dtype, weights.dtype
    held = (getattr(part.module, name, None) for name in ("weight", "bias"))
    operands = [one for one in held if one is not None]

    def route(routing: Routing, hidden_states: Tensor) -> LayerOutput:
        rows = hidden_states.flatten(0, -2)
        logits = nn.functional.linear(*(one.to(dtype) for one in (rows, *operands)))
        return logits, *choose_experts(logits, routing, weights_dtype)

    kernels = (partial(route, routing) for routing in part.routings if not routing.may_hide)
    with part.below_zero():
        return trial.first_match(part.module, kernels, call, outcome=_choices)


def _choices(routed: tuple[Tensor, Tensor, Tensor]) -> list[Tensor]:
    """The same whichever of two tied experts was chosen, and in whatever order."""
    logits, weights, choices = routed
    chosen, order = logits.gather(1, choices).sort()
    weights = weights.gather(1, order)
    return [one.to(weights.dtype) for one in (logits, weights, weights * chosen)]


@on_gpu.register
def _layer(part: Layer, trial: Trial) -> Kernel | None:
    """For Llama's shape. Adds the attention's output in the same launch as the next norm."""
    inside, parts = weighted(part.module), trial.recipe.parts
    found = (parts.get(inside.pop(name, part.module)) for name in _LAYER_NORMS)
    match [*found], trial.recipe.find(Attention, part.module), [*inside.values()]:
        case (
            [Norm(is_rms=True), Norm(is_rms=True)] as norms,
            [Attention(module=attention)],
            [one, other],
        ):
            mlp = other if one is attention else one
        case _:
            return None
    if getattr(part.module, "residual_multiplier", 1) != 1 or not trial.fuse(attention):
        return None
    trial.fuse(mlp)
    first, second = (RmsNorm(one.weight, one.epsilon) for one in norms if isinstance(one, Norm))

    def layer(rows: Tensor, *_: object, position_embeddings: CosSin, **__: object) -> Tensor:
        hidden, x = block.add_and_normalise(rows[0], None, first)
        x = attention.forward(x[None], position_embeddings=position_embeddings)[0]
        hidden, x = block.add_and_normalise(x[0], hidden, second)
        return hidden[None] + first_of(mlp.forward(x[None]))

    opaque = (attention, "forward"), (mlp, "forward")
    return trial.first_match(part.module, [layer], opaque=opaque)


class _Joined:
    """Linear layers with one input. Neighbours whose weights have one form share a product."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._runs: list[tuple[DeviceProduct, list[int]]] = []
        products = list(map(_product, modules))
        for _, run in itertools.groupby(products, lambda p: (p.matrix.form, p.bias is None)):
            matrices, biases = zip(*((p.matrix, p.bias) for p in run), strict=True)
            matrix = type(matrices[0]).join(matrices) if matrices[1:] else matrices[0]
            bias = None if biases[0] is None else torch.cat(biases)
            self._runs.append((DeviceProduct(matrix, bias), [m.columns for m in matrices]))

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [part for product, sizes in self._runs for part in product(x).split(sizes, 1)]


def _product(module: nn.Module) -> DeviceProduct:
    if isinstance(module, ColumnParallelLinear) and not module.gather_output:
        module = module.local
    if not isinstance(product := getattr(module, "product", None), DeviceProduct):
        raise Unfit
    return product
