"""The CPU's kernels for recurrent mixers, which update a state in its slot."""

import math
from collections.abc import Callable
from itertools import accumulate

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import pad

from cluster.kernels.cpu.dense.matmul import padded
from cluster.kernels.cpu.layers import convolution, matrix_state, selective_scan
from cluster.kernels.cpu.layers.norm import NORM
from cluster.kernels.cpu.layers.output_gate import SIGMOID, SILU
from cluster.kernels.cpu.layers.part import Routine
from cluster.messages import runs_of
from cluster.model.backends.base import ReorderedProduct
from cluster.model.fusion.cpu.base import (
    Fused,
    linear_record,
    matrix_record,
    norm_record,
    write_linears,
)
from cluster.model.fusion.recipe import epsilon_of, shape_of
from cluster.model.fusion.recurrent import (
    CONVOLUTION,
    RECURRENT,
    MatrixState,
    Recurrent,
    SelectiveScan,
    ShortConvolution,
)
from cluster.model.fusion.trial import Kernel, Trial, Unfit, on_cpu
from cluster.model.layers.linear import LayerOutput, first_of


class _Held(list[np.ndarray]):
    """The arrays whose addresses a record has."""

    def address(self, values: Tensor | np.ndarray) -> int:
        self.append(np.ascontiguousarray(values))
        return self[-1].ctypes.data


@on_cpu.register
def _short_convolution(part: ShortConvolution, trial: Trial) -> Kernel | None:
    record = np.zeros(1, convolution.SHORT_CONVOLUTION)
    write_linears(record, ("input", "output"), part.projections)
    return _try(part, trial, convolution.routine_of, record, _Held())


@on_cpu.register
def _selective_scan(part: SelectiveScan, trial: Trial) -> Kernel | None:
    record, held = np.zeros(1, selective_scan.SELECTIVE_SCAN), _Held()
    write_linears(record, selective_scan.MATRICES, part.projections)
    for index, norm in enumerate(part.norms):
        record[0]["norms"][index] = norm_record(norm)
    slopes = -_parameter(part, "A_log").exp().T
    record["slopes"], record["skips"] = held.address(slopes), held.address(_parameter(part, "D"))
    record["size"], record["rank"] = (shape_of(one)[1] for one in part.projections[::2])
    record["depth"] = len(slopes)
    return _try(part, trial, selective_scan.routine_of, record, held)


@on_cpu.register
def _matrix_state(part: MatrixState, trial: Trial) -> Kernel | None:
    boxed, held, (heads, keys, values) = np.zeros(1, matrix_state.MATRIX_STATE), _Held(), part.shape
    record = boxed[0]
    convolved, gates, rates, decays = map(_write_inputs(record, part, held).take, part.columns)
    runs = list(runs_of(convolved.tolist()))
    starts = accumulate(map(len, runs), initial=0)
    table = [(run[0], at, at + len(run)) for run, at in zip(runs, starts, strict=False)]
    record["runs"], record["run_count"] = held.address(np.array(table)), len(runs)

    each, key_columns = np.zeros(heads, matrix_state.HEAD), (len(convolved) - heads * values) // 2
    key_starts = np.arange(heads) // (heads * keys // key_columns) * keys
    record["decays"] = len(decays) // heads
    each["gate"], each["rate"], each["decay"] = gates[::values], rates, decays[:: record["decays"]]
    each["slope"], each["value"] = (
        -_parameter(part, "A_log").exp().flatten(),
        np.arange(heads) * values,
    )
    if part.is_delta:
        each["query"], each["key"] = key_starts, key_columns + key_starts
        each["value"] += 2 * key_columns
    else:
        each["key"], each["skip"] = heads * values + key_starts, _parameter(part, "D")
        each["query"] = each["key"] + key_columns
    record["heads"] = held.address(each)
    record["biases"] = held.address(_parameter(part, "dt_bias"))
    record["head_count"], record["key_size"], record["value_size"] = part.shape
    record["span"], record["is_delta"] = padded(max(keys, values)), part.is_delta
    record["most_rate"] = 2 if getattr(part.module, "allow_neg_eigval", False) else 1
    # Transformers limits the steps of a prompt, and not a lone token's. A replay needs one rule.
    record["step_limits"] = getattr(part.module, "time_step_limit", None) or (0, math.inf)
    if getattr(gate := getattr(part.module, "forget_gate", None), "safe_gate", False):
        record["bound"] = getattr(gate, "lower_bound", 0)
    _write_output(record, part, held)
    # Mamba-2 clamps its steps to those limits, and Kimi writes softplus out.
    return _try(
        part, trial, matrix_state.routine_of, boxed, held, "where" if part.is_delta else "clamp"
    )


def _write_inputs(record: np.void, part: MatrixState, held: _Held) -> np.ndarray:
    """Returns where each of the inputs' columns is, once they are padded to whole panels."""
    linears = [*part.inputs, *part.sources.values()]
    widths = [shape_of(linear)[0] for linear in linears]
    *starts, record["width"] = accumulate(map(padded, widths), initial=0)
    for one, linear, start in zip(record["inputs"], linears, starts, strict=False):
        one["matrix"], one["column"] = linear_record(linear), start
        if source := part.sources.get(linear):
            one["source"] = starts[linears.index(source)]
    record["size"], first = shape_of(linears[0])[1], record["inputs"][0]["matrix"]
    if (factors := getattr(part.module, "mup_vector", None)) is not None:  # Falcon-H1's.
        if first["gains"]:
            raise Unfit
        factors = factors.flatten().float() * getattr(part.module, "ssm_in_multiplier", 1)
        first["gains"] = held.address(pad(factors, (0, padded(widths[0]) - len(factors))))
    return np.concatenate([at + np.arange(n) for at, n in zip(starts, widths, strict=True)])


def _write_output(record: np.void, part: MatrixState, held: _Held) -> None:
    """The gated norm and the last product."""
    product, total = getattr(part.output, "product", None), part.shape[0] * part.shape[2]
    if isinstance(product, ReorderedProduct) and len(product.inputs) <= record["width"]:
        record["order"] = held.address(product.inputs.long())
        product = product.product
    record["output"] = matrix_record(product)
    if norm := part.norm:
        weight = norm.get_parameter("weight")
        size = getattr(norm, "group_size", len(weight) // getattr(norm, "n_groups", 1))
        weights = held.address(weight.repeat(total // len(weight)))
        record["norm"] = np.void((weights, 0, size, False, epsilon_of(norm)), NORM)
        record["gates_first"] = not getattr(norm, "norm_before_gate", part.is_delta)
    record["curve"] = SIGMOID if getattr(norm, "activation", None) == "sigmoid" else SILU


def _parameter(part: Recurrent, name: str) -> Tensor:
    found = [one for path, one in part.module.named_parameters() if path.split(".")[-1] == name]
    if len(found) != 1:
        raise Unfit
    return found[0]


def write_convolution(record: np.void, module: nn.Conv1d, kept: int, has_silu: bool) -> np.ndarray:
    """All but its states. Returns its weights, which the caller keeps alive."""
    (channels, depth, length), (dilation,) = module.weight.shape, module.dilation
    if depth != 1 or kept < (length - 1) * dilation:
        raise Unfit
    rows = pad(module.weight[:, 0].T, (0, 0, 0, 2))
    if module.bias is not None:
        rows[length] = module.bias
    weights = np.ascontiguousarray(rows)
    record["weights"], record["channels"], record["length"] = weights.ctypes.data, channels, length
    record["dilation"], record["kept"], record["has_silu"] = dilation, kept, has_silu
    return weights


def _try(
    part: Recurrent,
    trial: Trial,
    routine_of: Callable[[np.ndarray], Routine],
    record: np.ndarray,
    held: _Held,
    *thresholds: str,
) -> Kernel | None:
    """Adds the convolution. The trial compares the state too, since other devices may read it."""
    own, has_silu = record[0]["convolution"], not isinstance(part, ShortConvolution)
    held.append(write_convolution(own, part.convolution, part.convolution.kernel_size[0], has_silu))

    def bind() -> None:
        own["states"] = part.mixer.slots[CONVOLUTION].data_ptr()
        if RECURRENT in part.mixer.slots:
            record["states"] = part.mixer.slots[RECURRENT].data_ptr()

    def with_state(output: LayerOutput) -> list[Tensor]:
        return [
            first_of(output),
            *(pool[0].flatten().clone() for pool in part.mixer.slots.values()),
        ]

    kernel = Fused(trial, part.module, routine_of(record), (part, held), bind)
    return trial.first_match(part.module, [kernel], outcome=with_state, thresholds=thresholds)
