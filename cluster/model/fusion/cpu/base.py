"""A program of CPU kernels in a module's place, and the records that kernels read."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cluster.kernels.cpu.layers.fused import Batch, Operation, Program
from cluster.kernels.cpu.layers.norm import NORM
from cluster.kernels.cpu.layers.part import Routine
from cluster.kernels.cpu.layers.rope import ROPE
from cluster.messages import BatchLayout
from cluster.model.backends.base import Product
from cluster.model.backends.cpu_experts import PackedProduct
from cluster.model.fusion.recipe import Norm
from cluster.model.fusion.trial import Call, Trial, Unfit
from cluster.model.layers.linear import LayerOutput
from cluster.model.runner import Runner

NO_ROPE = np.empty((2, 0, 0), np.float32)


class Caller:
    """Runs `operations` when it is called as a module was in its trial."""

    def __init__(
        self, runner: Runner, call: Call, operations: Sequence[Operation], held: object
    ) -> None:
        """`held` is what the operations' records have addresses of."""
        self.runner, self.call, self.operations, self._held = runner, call, operations, held
        self.size = call.hidden.shape[-1]
        self._program = Program(operations, self.size)

    def __call__(
        self,
        hidden_states: Tensor,
        *_: object,
        position_embeddings: object = None,
        position_ids: Tensor | None = None,
        **__: object,
    ) -> LayerOutput:
        inputs, rows = self.runner.inputs, hidden_states.numpy().reshape(-1, self.size).copy()
        layout, window_layout = inputs.layout, inputs.window_layout or inputs.layout
        assert isinstance(layout, BatchLayout) and isinstance(window_layout, BatchLayout)
        if position_ids is None or position_ids.shape != (1, len(rows)):
            position_ids = inputs.positions
        positions, table = position_ids.long().contiguous().numpy(), table_of(position_embeddings)
        batch = Batch(inputs.chunks, layout, window_layout, positions, [table])
        rows = self._program.run(rows, batch, self.runner.backend.threads, only_kv=False)
        output, traced = torch.from_numpy(rows).view(hidden_states.shape), self.call.output
        return (output, *traced[1:]) if isinstance(traced, tuple) else output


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
        """`bind` writes the addresses of pools into the record, now and whenever they change."""
        super().__init__(trial.runner, trial.call_of(module), [Operation(routine)], held)
        self.routine = routine
        if bind:
            bind()
            trial.runner.on_allocate.append(bind)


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
