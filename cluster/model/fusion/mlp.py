"""Recognise a dense MLP by what it does between its linear layers, whatever their names."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Self

import torch
from torch import Tensor, nn

from cluster.kernels.gating import (
    GELU_TANH,
    HALVES,
    INTERLEAVED,
    SILU,
    SQUARED_RELU,
    UNGATED,
    Gating,
)
from cluster.model.fusion.recipe import KINDS, Part, Recipe, shape_of, takes_only_rows, weighted

# Every gate meets every up, and the values are large enough to show a clamp.
_GATES = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e4, 1e4])])
_PROBE = torch.cartesian_prod(_GATES, torch.tensor([-1e4, -2, 0.7, 1e4])).T.reshape(1, -1)


@dataclass
class Mlp(Part):
    """down(gating(gate(x), up(x)))"""

    projections: Sequence[nn.Module]  # Gate, up and down. One may be both, or there may be no up.
    gating: Gating
    size: int
    width: int

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        linears = weighted(module).values()
        if len(linears) not in (2, 3) or not takes_only_rows(module):
            return None
        for *inputs, down in permutations(linears):
            (size, width), shapes = (*shape_of(down), 0, 0)[:2], list(map(shape_of, inputs))
            is_gated = shapes in ([(width, size)] * 2, [(2 * width, size)])
            if shape_of(down) != (size, width) or not (is_gated or shapes == [(width, size)]):
                continue
            if gating := gating_of(partial(_between, module, inputs, down, size), module, is_gated):
                gain = gating.gain * getattr(module, "down_multiplier", 1)
                return cls(module, [*inputs, down], gating._replace(gain=gain), size, width)
        return None


def _between(
    module: nn.Module, inputs: Sequence[nn.Module], down: nn.Module, size: int, rows: Tensor
) -> Tensor:
    """What `down` is given if the `inputs` answer with `rows`, side by side."""
    given, hidden = list[Tensor](), torch.zeros(1, 1, size)

    def answer(linear: nn.Module, output: Tensor, x: Tensor) -> Tensor:
        given.extend([x] * (linear is down))
        return output.clone()

    with contextlib.ExitStack() as stack:
        outputs = *rows[None].chunk(len(inputs), -1), hidden
        for linear, output in zip((*inputs, down), outputs, strict=True):
            stack.callback(setattr, linear, "forward", linear.forward)
            linear.forward = partial(answer, linear, output)
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # They have other roles.
            module.forward(hidden)
    return given[0][0] if len(given) == 1 else hidden[0, :0]


def gating_of(
    function: Callable[[Tensor], Tensor], owner: nn.Module, is_gated: bool
) -> Gating | None:
    """The `Gating` that equals `function`. Its constants are looked for in `owner`."""
    for form in (HALVES, INTERLEAVED) if is_gated else (UNGATED,):
        rows = _PROBE.view(2, -1).T.reshape(1, -1) if form == INTERLEAVED else _PROBE
        theirs = function(rows.clone())
        # An error in a curve's tail is multiplied by the up.
        tolerance = 2e-6 * (1 if form == UNGATED else _PROBE.chunk(2, 1)[1].abs())
        for gating in (one._replace(form=form) for one in _gatings(owner)):
            if (ours := gating(rows)).shape != theirs.shape:
                break
            if ((ours - theirs).abs() <= tolerance + 1e-5 * ours.abs()).all():
                return gating
    return None


def _gatings(owner: nn.Module) -> Iterator[Gating]:
    def settings(*names: str) -> list[float]:
        values = (getattr(owner, name, None) for name in names)
        return [value for value in values if isinstance(value, int | float)]

    curves = [SILU, GELU_TANH, SQUARED_RELU]
    curves += (Gating(slope=alpha, offset=1) for alpha in settings("alpha", "swiglu_alpha"))
    curves += (Gating(slope=factor, gain=factor) for factor in settings("gate_multiplier"))
    for curve, limit in product(curves, settings("limit", "swiglu_limit")):
        yield curve._replace(gate_limit=limit, up_limit=limit)
        yield curve._replace(curve_limit=limit, up_limit=limit)
    yield from curves


KINDS.append(Mlp)
