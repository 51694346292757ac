"""A program of CPU kernels in a module's place, and the records that kernels read."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.dense.matmul import PackedMatrix, padded
from cluster.kernels.cpu.layers.fused import Batch, Program
from cluster.kernels.cpu.layers.graph import HIDDEN, Graph, Operation, Value, View
from cluster.kernels.cpu.layers.norm import NORM, normalise
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.cpu.layers.rope import ROPE
from cluster.messages import BatchLayout
from cluster.model.backends.base import Backend, Product
from cluster.model.backends.cpu import CpuBackend
from cluster.model.backends.cpu_experts import PackedProduct
from cluster.model.fusion.recipe import Norm
from cluster.model.fusion.trial import Call, Kernel, Trial, Unfit
from cluster.model.layers.linear import LayerOutput
from cluster.model.runner import Runner

NO_ROPE = np.empty((2, 0, 0), np.float32)


class Caller:
    """Runs a graph on the runner's batch."""

    def __init__(self, runner: Runner, graph: Graph) -> None:
        self._runner, self._graph = runner, graph
        self._program: Program | None = None  # Most only ever run as part of a larger one.

    def run(
        self,
        given: Mapping[str, Tensor],
        ropes: Iterable[object] = (None,),
        positions: object = None,
    ) -> Tensor:
        """`given` has a row for each token. The others are as the model passes them to a layer."""
        inputs = self._runner.inputs
        layout, window_layout = inputs.layout, inputs.window_layout or inputs.layout
        assert isinstance(layout, BatchLayout) and isinstance(window_layout, BatchLayout)
        if not isinstance(positions, Tensor) or positions.shape != (1, len(given[HIDDEN])):
            positions = inputs.positions
        places = positions.long().contiguous().numpy()
        batch = Batch(inputs.chunks, layout, window_layout, places, list(map(table_of, ropes)))
        self._program = self._program or Program(self._graph)
        arrays = {name: rows.numpy() for name, rows in given.items()}
        return torch.from_numpy(self._program.run(arrays, batch, self._runner.backend.threads))


class Fused(Caller):
    """One part. Any outputs after its first are those of the trial, so nothing may read them."""

    def __init__(
        self,
        trial: Trial,
        module: nn.Module,
        routine: Routine,
        held: object,
        bind: Callable[[], None] | None = None,
    ) -> None:
        """`held` is what the record has addresses of. `bind` writes those of pools into it."""
        self.routine, self.call = routine, trial.call_of(module)
        self.size = size = self.call.hidden.shape[-1]
        x, out = Value(size), Value(padded(size))
        operation = Operation(routine, [View(out), View(x)])
        super().__init__(trial.runner, Graph([operation], {HIDDEN: x}, out, size, held))
        if bind:
            keep_bound(trial.runner, bind)

    def __call__(self, hidden_states: Tensor, *_: object, **options: object) -> LayerOutput:
        rope, positions = options.get("position_embeddings"), options.get("position_ids")
        rows = self.run({HIDDEN: hidden_states.reshape(-1, self.size)}, [rope], positions)
        return self.as_output(rows.view(hidden_states.shape))

    def as_output(self, rows: Tensor) -> LayerOutput:
        traced = self.call.output
        return (rows, *traced[1:]) if isinstance(traced, tuple) else rows


def keep_bound(runner: Runner, bind: Callable[[], None]) -> None:
    """Call it now, and whenever the pools change."""
    bind()
    runner.on_allocate.append(bind)


def packed(backend: Backend, weight: Tensor, bias: Tensor | None) -> PackedProduct:
    """For a weight that is no linear layer's, in as few bits as change nothing."""
    assert isinstance(backend, CpuBackend)
    narrow = weight.bfloat16() if torch.equal(weight.bfloat16().float(), weight) else weight
    matrix = PackedMatrix(len(weight), weight.shape[1], narrow.dtype, backend.arena)
    matrix.write(narrow)
    return PackedProduct(matrix, bias, backend.threads)


def table_of(embeddings: object) -> np.ndarray:
    """The model's own RoPE table as [cos and sin, rows, angles], so that any scaling works."""
    match embeddings:
        case None:
            return NO_ROPE
        case Tensor(ndim=3) if embeddings.is_complex():
            return table_of((embeddings.real, embeddings.imag))
        case Tensor(shape=(1, _, _)) as cos, Tensor() as sin if cos.shape == sin.shape:
            return torch.cat([cos, sin]).float().contiguous().numpy()
    raise Unfit


def rope_records(call: Call, head_size: int) -> Iterator[np.void]:
    """The rotations that fit the call's table, for a trial to choose among. The last is none."""
    table = table_of(call.options.get("position_embeddings"))
    if table.size and table.shape[1] != call.hidden.shape[:-1].numel():
        raise Unfit
    pairs, forms = table.shape[2] // 2, [(False, 1), (True, 1)]
    if not np.array_equal(table[..., :pairs], table[..., pairs:]):  # It has each angle twice,
        if np.array_equal(table[..., ::2], table[..., 1::2]):  # or side by side,
            forms = [(True, 2)]
        else:  # or once.
            pairs = table.shape[2]
    if 0 < 2 * pairs <= head_size:
        yield from (np.void((pairs, *form), ROPE) for form in forms)
    yield np.void((0, False, 0), ROPE)


def write_linears(
    record: np.ndarray | np.void, names: Iterable[str], linears: Iterable[nn.Module]
) -> None:
    for name, linear in zip(names, linears, strict=True):
        record[name] = linear_record(linear)


def linear_record(linear: nn.Module) -> np.void:
    return matrix_record(getattr(linear, "product", None))


def matrix_record(product: Product | None) -> np.void:
    if not isinstance(product, PackedProduct):  # There is more to it than one matrix.
        raise Unfit
    return product.record


def norm_record(norm: Norm) -> np.void:
    addresses = norm.weight.data_ptr(), 0 if norm.bias is None else norm.bias.data_ptr()
    return np.void((*addresses, len(norm.weight), norm.centres, norm.epsilon), NORM)


def norm_kernel(norm: Norm) -> Kernel:
    def kernel(hidden_states: Tensor) -> Tensor:
        rows = hidden_states.float().reshape(-1, len(norm.weight)).contiguous().numpy()
        normalise(rows, record, rows.shape[1], out := np.empty_like(rows))
        return torch.from_numpy(out).view(hidden_states.shape)

    record = norm_record(norm)
    return kernel
