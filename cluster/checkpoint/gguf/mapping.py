"""Which of a GGUF file's tensors each of a model's parameters is."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from cluster.checkpoint.gguf.architectures.record import JOINS, STACKED, Architecture, Join
from cluster.checkpoint.gguf.container import IDS, TensorRecord
from cluster.checkpoint.gguf.tensor_names import stored_names
from cluster.checkpoint.joined import halves_of
from cluster.errors import ModelError

Tensors = Mapping[str, TensorRecord]
_GATE_UP = re.compile(r"\.ffn_gate_up\w*\.weight$")
_BLOCK = re.compile(r"(.*blk\.\d+\.)?(.*?)(\.weight|\.bias)?")


class Parameter(NamedTuple):
    shape: tuple[int, ...]  # The model's.
    is_transposed: bool = False  # The model has it as [depth, columns].
    is_integer: bool = False  # A table of ids.
    known_as: str = ""  # What a file would call it, if it were one tensor.
    tensors: tuple[TensorRecord, ...] = ()

    @property
    def types(self) -> set[str]:
        return {one.type for one in self.tensors}

    @property
    def is_mixed(self) -> bool:
        """A matrix whose rows are of several types, which only floats can hold together."""
        ranks = {len(self.shape), *(len(one.shape) for one in self.tensors)}
        return len(self.types) > 1 and ranks == {2}

    @property
    def is_matrix(self) -> bool:
        """Or a stack of them. Anything else is small, and is read whole."""
        if self.is_integer or not self.tensors or self.is_mixed:
            return False
        first = self.tensors[0]
        return 1 < len(first.shape) == len(self.shape) and first.name.endswith(".weight")


def weightless_model(config: PreTrainedConfig) -> nn.Module:
    from cluster.checkpoint import causal_lm

    with torch.device("meta"):
        return causal_lm.build(copy.deepcopy(config))


def wanted_by(model: nn.Module) -> dict[str, Parameter]:
    """With no tensors yet. A tied LM head is left out."""
    from transformers.pytorch_utils import Conv1D

    wanted = {}
    for name, tensor in model.state_dict().items():
        if name not in getattr(model, "all_tied_weights_keys", ()):
            module = model.get_submodule(name.rpartition(".")[0])
            # Llama 4's experts are, and do not say so.
            is_transposed = getattr(module, "is_transposed", hasattr(module, "expert_dim"))
            is_transposed |= isinstance(module, Conv1D)
            is_integer = not tensor.is_floating_point()
            wanted[name] = Parameter(tuple(tensor.shape), is_transposed, is_integer)
    return wanted


def parameters(
    architecture: Architecture, wanted: Mapping[str, Parameter], tensors: Tensors
) -> dict[str, Parameter]:
    """Every parameter must have its tensors, and every tensor its parameter."""
    found, unused = _matched(architecture, wanted, tensors)
    stated = (name for name in wanted if any(part in name for part in architecture.from_config))
    from_config = {name: wanted[name]._replace(known_as=name) for name in stated}
    for name in sorted(wanted.keys() - found - from_config.keys()):
        raise ModelError(f"it has no tensor for {name}")
    for name in (name for name in unused if not re.search(architecture.unused, name)):
        raise ModelError(f"Transformers' model has no place for its tensor {name:.100}")
    _check_sizes(found := dict(_in_halves(found)))
    return found | dict(_stacks(found)) | from_config


def mtp_parameters(
    architecture: Architecture, wanted: Mapping[str, Parameter], tensors: Tensors, layer: int
) -> dict[str, Parameter]:
    """Of the block after the last, for multi-token prediction. Empty if it is not as usual."""
    attending = tuple({name.partition("self_attn")[0] for name in wanted if "self_attn" in name})
    prefix = f"model.layers.{layer}."
    own = {
        re.sub(r".*?\d+\.", prefix, n, count=1): wanted[n]
        for n in wanted
        if n.startswith(attending)
    }
    width = tensors["token_embd.weight"].shape[1]
    own |= {
        f"{prefix}{n}.weight": Parameter((width,)) for n in ("enorm", "hnorm", "shared_head.norm")
    }
    own[joining := f"{prefix}eh_proj.weight"] = Parameter((width, 2 * width))
    try:
        found, _ = _matched(architecture, own, tensors)
        _check_sizes(found := dict(_in_halves(found)))
    except ModelError:
        return {}
    return found | dict(_stacks(found)) if joining in found else {}


def join_for(architecture: Architecture, name: str) -> Join | None:
    return (JOINS | dict(architecture.joins)).get(_split(name)[1])


def _split(name: str) -> tuple[str, ...]:
    """Into its block, its stem and its ending."""
    match = _BLOCK.fullmatch(name)
    assert match
    return match.groups("")


def _beside(name: str, stems: tuple[str, ...]) -> list[str]:
    block, _, ending = _split(name)
    return [block + stem + ending for stem in stems]


def _matched(
    architecture: Architecture, wanted: Mapping[str, Parameter], tensors: Tensors
) -> tuple[dict[str, Parameter], list[str]]:
    """The parameters that were found, and the tensors that are left."""
    names = {name: stored_names(architecture, name) for name in wanted}
    asked = {stored: wanted[name] for name in wanted for stored in names[name]}
    tensors = {one.name: one for one in _unstacked(architecture, _scaled(tensors, asked), asked)}

    def choices(name: str) -> dict[str, list[str]]:
        whole = {stored: [stored] for stored in names[name] if stored in tensors}
        joins = ((stored, join_for(architecture, stored)) for stored in names[name])
        joined = ((stored, _beside(stored, join.parts)) for stored, join in joins if join)
        return whole or {stored: parts for stored, parts in joined if tensors.keys() >= {*parts}}

    found, each = dict[str, Parameter](), {name: choices(name) for name in wanted}
    taken = set[str]()
    # One name may mean different norms in different families. Those with no choice go first.
    for name in sorted(wanted, key=lambda name: len(each[name])):
        if known := next((stored for stored in each[name] if stored not in taken), None):
            own = tuple(tensors[part] for part in each[name][known])
            found[name] = wanted[name]._replace(known_as=known, tensors=own)
            taken.add(known)
    used = {tensor.name for parameter in found.values() for tensor in parameter.tensors}
    return {name: found[name] for name in wanted if name in found}, sorted(tensors.keys() - used)


def _scaled(tensors: Tensors, asked: Mapping[str, Parameter]) -> Tensors:
    """NVFP4 has its outer scale in another tensor, and a third for rounding its input to 4 bits."""
    found = dict(tensors)
    for name in (name for name, tensor in tensors.items() if tensor.type == "NVFP4"):
        stem = name.removesuffix(".weight")
        found.pop(f"{stem}.input_scale", None)
        if (scale := tensors.get(f"{stem}.scale")) and scale.name not in asked:
            count = math.prod(tensors[name].shape[:-2])
            if (scale.type, scale.shape) != ("F32", (count,)):
                raise ModelError(f"{scale.name:.100} is not F32 {[count]}")
            found[name] = found[name]._replace(gains=(scale.file, scale.offset, count))
            del found[scale.name]
    return found


def _unstacked(
    architecture: Architecture, tensors: Tensors, asked: Mapping[str, Parameter]
) -> Iterator[TensorRecord]:
    stacked = STACKED | dict(architecture.stacked)
    for tensor in tensors.values():
        parts = _beside(tensor.name, tuple(stacked.get(_split(tensor.name)[1], ())))
        if not parts or tensor.name in asked or not asked.keys() >= set(parts):
            yield tensor
            continue
        counts, offset = [asked[part].shape[0] for part in parts], tensor.offset
        if sum(counts) != tensor.shape[0]:
            raise _misfit(tensor, (sum(counts), *tensor.shape[1:]))
        for name, count in zip(parts, counts, strict=True):
            yield (
                one := tensor._replace(name=name, offset=offset, shape=(count, *tensor.shape[1:]))
            )
            offset += one.form.nbytes


def _in_halves(found: Mapping[str, Parameter]) -> Iterator[tuple[str, Parameter]]:
    """Gates and ups of different types stay apart. Only experts are too large to be whole too."""
    for name, parameter in found.items():
        is_apart = _GATE_UP.search(parameter.known_as) and len(parameter.types) > 1
        if not is_apart or parameter.is_mixed:
            yield name, parameter
        if is_apart:
            yield from zip(halves_of(name), map(_alone, parameter.tensors), strict=True)


def _check_sizes(found: Mapping[str, Parameter]) -> None:
    """Several parameters may share out one tensor."""
    sizes = Counter[tuple[TensorRecord, ...]]()
    for parameter in found.values():
        sizes[parameter.tensors] += math.prod(parameter.shape)
    for name, parameter in found.items():
        first = parameter.tensors[0]
        if sizes[parameter.tensors] != sum(math.prod(one.shape) for one in parameter.tensors):
            raise _misfit(first, parameter.shape)
        if (first.type == IDS) != parameter.is_integer:
            raise ModelError(f"{first.name} has type {first.type}, which does not suit {name}")
        if parameter.is_matrix and len(parameter.types) > 1:
            raise ModelError(f"the tensors that make up {name} are not of one type")


def _misfit(tensor: TensorRecord, shape: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"{tensor.name} has shape {list(tensor.shape)}, but its settings call for {list(shape)}"
    )


def _stacks(found: Mapping[str, Parameter]) -> Iterator[tuple[str, Parameter]]:
    """Some weights are multiplied as stacks of matrices, which can then stay as they are stored."""
    for name, parameter in found.items():
        if len((stacks := parameter.tensors)[0].shape) == 3 > len(parameter.shape) == len(stacks):
            yield from ((f"{name}.stack{index}", _alone(one)) for index, one in enumerate(stacks))


def _alone(tensor: TensorRecord) -> Parameter:
    return Parameter(tensor.shape, known_as=tensor.name, tensors=(tensor,))
