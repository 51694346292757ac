"""A GGUF file's tensors, under the model's names and in its order. Quantized ones are bytes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig

from cluster.checkpoint.gguf.architectures import ARCHITECTURES
from cluster.checkpoint.gguf.blocks import FLOATS
from cluster.checkpoint.gguf.container import TensorRecord
from cluster.checkpoint.gguf.mapping import Conversion, Parameter
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.checkpoint.tensor_file import Box, Form, Readable

Locate = Callable[[str, Form, int], Readable]  # Takes a file's name and an offset in it.


class _InMemory(NamedTuple):
    form: Form
    load: Callable[[], torch.Tensor]

    def read(self, box: Box) -> np.ndarray:
        data = self.load().contiguous().unsqueeze(-1).view(torch.uint8).numpy()
        return data[tuple(slice(indices.start, indices.stop) for indices in box)]


class _Rearranged(NamedTuple):
    """Matrices of equal size, one below another, with their rows or columns in another order."""

    form: Form
    parts: list[Readable]
    rows: np.ndarray
    columns: np.ndarray | None
    is_transposed: bool

    def read(self, box: Box) -> np.ndarray:
        *experts, rows, columns, octets = box
        if self.is_transposed:
            rows, columns = columns, rows
        *_, height, width = self.parts[0].form.shape
        owners, wanted = np.divmod(self.rows[rows.start : rows.stop], height)
        data = np.empty((*map(len, experts), len(rows), width, len(octets)), np.uint8)
        for owner in np.unique(owners):
            own = wanted[owners == owner]
            span = range(own.min(), own.max() + 1)
            read = self.parts[owner].read((*experts, span, range(width), octets))
            data[..., owners == owner, :, :] = read[..., own - span.start, :, :]
        if self.columns is not None:
            data = data[..., self.columns, :]
        data = data[..., columns.start : columns.stop, :]
        return data.swapaxes(-3, -2) if self.is_transposed else data


class GgufTensors:
    def __init__(self, folder: Path, locate: Locate) -> None:
        index = json.loads((folder / GGUF_INDEX).read_bytes())
        self.parameters = {
            name: Parameter(tuple(shape), [TensorRecord(*record) for record in records], flag)
            for name, (shape, records, flag) in index["parameters"].items()
        }
        config = AutoConfig.from_pretrained(folder)
        own = index["architecture"], config.model_type
        [architecture] = (one for one in ARCHITECTURES if (one.name, one.model_type) == own)
        self._conversion, self._locate = Conversion(architecture, config), locate

    def form(self, name: str) -> Form:
        parameter = self.parameters[name]
        if not parameter.is_matrix:
            return Form("F32", parameter.shape)
        dtype, (*experts, rows, columns) = parameter.tensors[0].form
        shape = rows * len(parameter.tensors), columns
        is_transposed = parameter.is_transposed and dtype in FLOATS
        return Form(dtype, (*experts, *shape[:: -1 if is_transposed else 1]))

    def inputs(self, name: str) -> torch.Tensor | None:
        """A quantized matrix's columns stay in the stored order, and take these inputs."""
        return self._conversion.inputs(self.parameters[name])

    def stored(self, name: str) -> list[Readable]:
        records = self.parameters[name].tensors
        return [self._locate(one.file, one.form, one.offset) for one in records]

    def tensor(self, name: str) -> Readable:
        parameter, parts, form = self.parameters[name], self.stored(name), self.form(name)
        if not parameter.is_matrix:
            convert = self._conversion.values
            return _InMemory(form, lambda: convert(parameter, list(map(_floats, parts))))
        is_float, rows = form.dtype in FLOATS, self._conversion.rows(parameter)
        inputs = self.inputs(name) if is_float else None
        is_transposed, is_in_order = is_float and parameter.is_transposed, (np.diff(rows) > 0).all()
        if is_in_order and inputs is None and not (parts[1:] or is_transposed):
            return parts[0]
        columns = None if inputs is None else inputs.argsort().numpy()
        return _Rearranged(form, parts, rows, columns, is_transposed)


def _floats(stored: Readable) -> torch.Tensor:
    data = np.ascontiguousarray(stored.read(tuple(map(range, stored.form.byte_shape))))
    return torch.from_numpy(data).view(getattr(torch, FLOATS[stored.form.dtype]))[..., 0].float()
