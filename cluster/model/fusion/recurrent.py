"""Recognise recurrent mixers, by their modules and by the shapes of their state."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cluster.model.fusion.recipe import KINDS, Norm, Part, Recipe, shape_of, weighted
from cluster.model.layers.recurrent import Mixer

CONVOLUTION, RECURRENT = ("conv", 0), ("recurrent", 0)
# The products of a gated delta layer. In all but the first, their columns are in this order: the
# convolution's inputs, the output's gate, the rate, and the decay.
_DELTA_INPUTS = (
    ("in_proj_qkvz", "in_proj_ba"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj"),
    ("q_proj", "k_proj", "v_proj", "g_b_proj", "b_proj", "forget_gate.f_b_proj"),
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "forget_gate.f_proj"),
)


@dataclass
class Recurrent(Part):
    mixer: Mixer
    convolution: nn.Conv1d

    @classmethod
    def of(cls, module: nn.Module, recipe: Recipe) -> Self | None:
        for mixer in recipe.model.mixers[recipe.index]:
            if mixer.module is module:
                shapes = {key: shape for key, shape, _ in mixer.trace.states}
                convolution = next(one for one in module.children() if isinstance(one, nn.Conv1d))
                channels, depth, length = convolution.weight.shape
                if depth == 1 and shapes.pop(CONVOLUTION, None) == (channels, length):
                    state = shapes.pop(RECURRENT, ())
                    return None if shapes else cls.fitting(mixer, convolution, state)
        return None

    @classmethod
    def fitting(cls, mixer: Mixer, convolution: nn.Conv1d, state: tuple[int, ...]) -> Self | None:
        """`state` is the shape of all that it keeps beside the convolution's inputs."""
        raise NotImplementedError


@dataclass
class ShortConvolution(Recurrent):
    """LFM2's: a gate on each side of the convolution."""

    projections: list[nn.Module]

    @classmethod
    def fitting(cls, mixer: Mixer, convolution: nn.Conv1d, state: tuple[int, ...]) -> Self | None:
        size, found = convolution.in_channels, _modules(mixer, "in_proj", "out_proj")
        fits = not state and list(map(shape_of, found)) == [(3 * size, size), (size, size)]
        return cls(mixer.module, mixer, convolution, found) if fits else None


@dataclass
class SelectiveScan(Recurrent):
    """Mamba-1."""

    projections: list[nn.Module]
    norms: list[Norm]  # None, or those of the step's input, the key and the query.

    @classmethod
    def fitting(cls, mixer: Mixer, convolution: nn.Conv1d, state: tuple[int, ...]) -> Self | None:
        found = _modules(mixer, "in_proj", "x_proj", "dt_proj", "out_proj")
        if not found or len(state) != 2:
            return None
        (channels, depth), (_, size), (_, rank) = state, shape_of(found[0]), shape_of(found[2])
        shapes = (2 * channels, size), (rank + 2 * depth, channels), (channels, rank)
        if tuple(map(shape_of, found)) != (*shapes, (size, channels)):
            return None
        modules = _modules(mixer, "dt_layernorm", "b_layernorm", "c_layernorm")
        sizes = [rank, depth, depth][: len(modules)]
        norms = list(filter(None, map(Norm.sized, modules, sizes)))
        fits = [len(norm.weight) for norm in norms] == sizes
        return cls(mixer.module, mixer, convolution, found, norms) if fits else None


class Columns(NamedTuple):
    """Among those of all of a mixer's products, side by side."""

    convolved: Tensor
    gates: Tensor
    rates: Tensor
    decays: Tensor


@dataclass
class MatrixState(Recurrent):
    """A gated delta layer or Mamba-2. Mamba's B, C and x are the key, the query and the value."""

    inputs: list[nn.Module]
    sources: dict[nn.Module, nn.Module]  # For an input of low rank, its first half.
    output: nn.Module
    columns: Columns
    shape: tuple[int, ...]  # The heads, and the sizes of a key and of a value.
    is_delta: bool

    @classmethod
    def fitting(cls, mixer: Mixer, convolution: nn.Conv1d, state: tuple[int, ...]) -> Self | None:
        module, channels = mixer.module, convolution.in_channels
        outputs = _modules(mixer, "out_proj") or _modules(mixer, "o_proj")
        names = next((names for names in _DELTA_INPUTS if _modules(mixer, *names)), ("in_proj",))
        if len(state) != 3 or not (outputs and (inputs := _modules(mixer, *names))):
            return None
        is_delta, numbers = len(names) > 1, torch.arange(sum(shape_of(one)[0] for one in inputs))
        heads, keys, values = state if is_delta else (state[0], state[2], state[1])
        if not is_delta:
            gates, convolved, steps = numbers.split([heads * values, channels, heads])
            columns = Columns(convolved, gates, steps, steps)
        elif names == _DELTA_INPUTS[0]:
            columns = _interleaved(module, numbers, shape_of(inputs[0])[0])
        else:
            sizes = [channels, heads * values, heads]
            columns = Columns(*numbers.split([*sizes, len(numbers) - sum(sizes)]))
        groups, rest = divmod(channels - heads * values, 2 * keys)
        if rest or groups < 1 or heads % groups or len(columns.decays) not in (heads, heads * keys):
            return None
        sources = {
            one: module.get_submodule(name.replace("_b_", "_a_"))
            for name, one in zip(names, inputs, strict=True)
            if "_b_" in name
        }
        terms = inputs, sources, outputs[0], columns, (heads, keys, values), is_delta
        return cls(module, mixer, convolution, *terms)

    @property
    def norm(self) -> nn.Module | None:
        return next((one for name, one in weighted(self.module).items() if "norm" in name), None)


def _modules(mixer: Mixer, *paths: str) -> list[nn.Module]:
    """All of them, or none."""
    inside = dict(mixer.module.named_modules())
    return [inside[path] for path in paths] if inside.keys() >= {*paths} else []


def _interleaved(module: Any, numbers: Tensor, first_width: int) -> Columns:
    """Qwen3-Next's products have one key head's columns after another's. Its code sorts them."""
    products = numbers[None, None].tensor_split([first_width], 2)
    *convolved, gates, rates, decays = map(
        torch.flatten, module.fix_query_key_value_ordering(*products)
    )
    return Columns(torch.cat(convolved), gates, rates, decays)


KINDS.extend([ShortConvolution, SelectiveScan, MatrixState])
