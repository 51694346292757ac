"""The CPU's kernels for each part. Consecutive whole layers share one call."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.attention.paged import PagedCache
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import PackedMatrix
from cluster.kernels.cpu.layers import fused, gates, moe
from cluster.kernels.routing import Routing
from cluster.messages import BatchLayout
from cluster.model.backends.base import Inputs, Product
from cluster.model.backends.cpu import CpuBackend
from cluster.model.backends.cpu_experts import CpuExperts, PackedProduct
from cluster.model.fusion.recipe import GELU_TANH, SILU, Attention, Layer, Mlp, Moe, Norm, Part
from cluster.model.fusion.trial import Call, CosSin, Kernel, Trial, Unfit, fuse, on_cpu
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import LayerProxy, PackedLinear
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers

Layouts = tuple[BatchLayout, BatchLayout]  # In the main pool, and in the window pool.

_ACTIVATIONS = {SILU: gates.SILU, GELU_TANH: gates.GELU_TANH}
_LAYER_NORMS = "attention_norm", "mlp_norm", "attended_norm", "mlp_output_norm"
_EXPERTS_TRIAL_TOKENS = 8
_NO_ROPE = np.empty((2, 0, 0), np.float32)


class Fused:
    """One kernel call: a part of a layer, or consecutive layers with one pool and kind of RoPE."""

    def __init__(
        self,
        runner: Runner,
        records: np.ndarray,
        size: int,
        held: object,
        layers: Sequence[int] = (),
    ) -> None:
        """`held` is what the `LAYER` records have addresses of. They attend for `layers`."""
        self._runner, self.records, self.size, self.layers = runner, records, size, layers
        self._kernel, self._held = fused.Layers(records, size), held
        self.use_caches()
        self.is_windowed = bool(records[0]["cache"]["window"])
        self.given = b""  # What the model passed to a layer in its trial.

    def use_caches(self) -> None:
        for record, index in zip(self.records, self.layers, strict=False):
            record["cache"] = self._runner.attention[index].caches[0].record[0]

    def __call__(
        self,
        hidden_states: Tensor,
        *_: object,
        position_embeddings: CosSin | None = None,
        **__: object,
    ) -> Tensor:
        layout = self._runner.inputs.layout_in(self.is_windowed)
        assert isinstance(layout, BatchLayout)
        rows = hidden_states.numpy().reshape(-1, self.size).copy()
        rope = torch.cat(position_embeddings).float().numpy() if position_embeddings else _NO_ROPE
        return torch.from_numpy(self.run(rows, rope, (layout, layout)).reshape(hidden_states.shape))

    def run(
        self, hidden: np.ndarray, rope: np.ndarray, layouts: Layouts, only_kv: bool = False
    ) -> np.ndarray:
        """See `fused.Layers.run`."""
        threads = self._runner.backend.threads
        return self._kernel.run(hidden, rope, layouts[self.is_windowed], threads, only_kv)


def fuse_range(runner: Runner, layers: Layers, inputs: Inputs, boundary: Tensors) -> list[Fused]:
    """Fuse every part that can be. Returns the runs of whole layers."""
    kernels, runs = fuse(on_cpu, runner, layers, inputs, boundary), list[Fused]()
    whole = [kernel for kernel in kernels.values() if isinstance(kernel, Fused)]
    # In the trial a whole layer returns its input. So neighbours that were given the same have
    # one kind of RoPE, and nothing runs between them.
    keys = {one: (one.layers[0] - i, one.is_windowed, one.given) for i, one in enumerate(whole)}
    for same in (list(same) for _, same in groupby(whole, keys.get)):
        start, end = same[0].layers[0], same[-1].layers[0] + 1
        records = np.concatenate([one.records for one in same])
        runs.append(run := Fused(runner, records, same[0].size, same, range(start, end)))
        runner.route[start:end] = runner.skips[start:end]
        runner.route[start] = LayerProxy(runner.traced_model.layers[start], run)
        runner.on_allocate.append(run.use_caches)
    return runs


@on_cpu.register
def _norm(part: Norm, trial: Trial) -> Kernel | None:
    def normalise(hidden_states: Tensor) -> Tensor:
        rows = hidden_states.float().reshape(-1, len(part.weight)).contiguous().numpy()
        fused.normalise(rows, record, rows.shape[1], out := np.empty_like(rows))
        return torch.from_numpy(out).view(hidden_states.shape)

    record = _norm_record(part)
    return trial.first_match(part.module, [normalise])


@on_cpu.register
def _attention(part: Attention, trial: Trial) -> Kernel | None:
    kernel = _with_attention(np.zeros(1, fused.LAYER), part, trial, part)
    kernels = [lambda *args, **options: (kernel(*args, **options), None)]
    if matched := trial.first_match(part.module, kernels):
        trial.runner.on_allocate.append(kernel.use_caches)
    return matched


@on_cpu.register
def _mlp(part: Mlp, trial: Trial) -> Kernel | None:
    return trial.first_match(part.module, [_fused_mlp(part, trial)])


@on_cpu.register
def _moe(part: Moe, trial: Trial) -> Kernel | None:
    backend, router, packed = trial.runner.backend, part.router, part.experts.packed
    assert isinstance(backend, CpuBackend)
    (count, size), record = router.weight.shape, np.zeros(1, fused.LAYER)
    held = [one for name in packed.names if isinstance(one := packed.matrices[name], CpuExperts)]
    stacks = [np.array(list(map(_matrix, experts.products))) for experts in held]
    if packed.width % (2 * PANEL) or stacks[0][0]["depth"] != size:
        return None
    block = record[0]["moe"]
    if shared := part.shared:
        if (shared.activation, shared.size) != (part.experts.activation, size):
            return None
        _write_linears(block, ("shared_gate", "shared_up", "shared_down"), shared.projections)
    if part.shared_weight:
        _write_linears(block, ["shared_weight"], [part.shared_weight])
    if not (product := getattr(router.module, "product", None)):
        weight = router.weight
        narrow = weight.bfloat16() if torch.equal(weight.bfloat16().float(), weight) else weight
        (matrix := PackedMatrix(count, size, narrow.dtype, backend.arena)).write(narrow)
        product = PackedProduct(matrix, router.bias, backend.threads)
    block["router"], block["routine"] = _matrix(product), moe.routine().address
    block["gate_ups"], block["downs"] = (stack.ctypes.data for stack in stacks)
    block["size"], block["width"], block["count"] = size, packed.width // 2, count
    block["activation"] = _ACTIVATIONS[part.experts.activation]

    def routed(routing: Routing) -> Fused:
        for name, value in routing._asdict().items():
            block[name] = value.data_ptr() if isinstance(value, Tensor) else value or 0
        return Fused(trial.runner, record.copy(), size, (part, stacks, product))

    call = Call((torch.empty(1, _EXPERTS_TRIAL_TOKENS, size),), {})
    with router.below_zero():
        return trial.first_match(part.module, map(routed, router.routings), call)


@on_cpu.register
def _layer(part: Layer, trial: Trial) -> Kernel | None:
    # A dense MLP needs no trial but the layer's. Experts do, since that finds their routing.
    dense, call = trial.recipe.parts.get(part.mlp), trial.call_of(part.module)
    mlp = _fused_mlp(dense, trial) if isinstance(dense, Mlp) else trial.fuse(part.mlp)
    if not (isinstance(mlp, Fused) and mlp.size == part.attention.size):
        return None
    record = mlp.records.copy()
    for name, norm in zip(_LAYER_NORMS, part.norms, strict=False):
        record[name] = _norm_record(norm)
    record["residual_scale"] = part.residual_scale
    kernel = _with_attention(record, part.attention, trial, part, mlp)
    kernel.given = b"".join(one.numpy().tobytes() for one in (call.hidden, *call.rope()))
    return trial.first_match(part.module, [kernel])


def _fused_mlp(part: Mlp, trial: Trial) -> Fused:
    record = np.zeros(1, fused.LAYER)
    _write_linears(record, ("gate", "up", "down"), part.projections)
    record["activation"] = _ACTIVATIONS[part.activation]
    return Fused(trial.runner, record, part.size, part)


def _with_attention(
    record: np.ndarray, part: Attention, trial: Trial, whole: Part, *held: Fused
) -> Fused:
    index, (cos, _) = trial.recipe.index, trial.call_of(whole.module).rope()
    cache = trial.runner.attention[index].caches[0]
    if not isinstance(cache, PagedCache) or cos.shape[2] > cache.shape.head_size:
        raise Unfit
    _write_linears(record, ("query", "key", "value", "output"), part.projections)
    for name, norm in zip(("query_norm", "key_norm"), part.norms, strict=False):
        record[name] = _norm_record(norm)
    record["rotates"] = getattr(part.module, "use_rope", True)
    return Fused(trial.runner, record, part.size, (whole, held), [index])


def _write_linears(record: np.ndarray, names: Iterable[str], linears: Iterable[nn.Module]) -> None:
    for name, linear in zip(names, linears, strict=True):
        record[name] = _matrix(getattr(linear, "product", None))


def _matrix(product: Product | None) -> np.void:
    if not isinstance(product, PackedProduct):  # There is more to it than one matrix.
        raise Unfit
    return product.record


def _norm_record(norm: Norm) -> np.void:
    return np.void((norm.weight.data_ptr(), len(norm.weight), norm.epsilon), fused.NORM)


class FusedHead:
    """Replaces the final RMSNorm and the LM head."""

    def __init__(self, norm: Norm, product: PackedProduct, divisor: float) -> None:
        self._norm, self._record = norm, _norm_record(norm)
        self._product, self._divisor = product, np.float32(divisor)

    @classmethod
    def of(cls, model: TracedModel) -> "FusedHead | None":
        """None unless those two follow the layers. The caller checks it on a trial batch."""
        match list(model.after.values()):
            case [module, PackedLinear(product=PackedProduct() as product, in_features=size)]:
                if (norm := Norm.of(module)) and len(norm.weight) == size:
                    return cls(norm, product, getattr(model.config, "logits_scaling", 1.0))
        return None

    def run(self, hidden: np.ndarray) -> np.ndarray:
        """`hidden` is overwritten."""
        fused.normalise(hidden, self._record, hidden.shape[1], hidden)
        logits = self._product.of_rows(hidden)
        return logits if self._divisor == 1 else np.divide(logits, self._divisor, out=logits)
