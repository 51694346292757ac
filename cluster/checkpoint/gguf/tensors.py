"""A GGUF file's tensors, under the model's names and in its order. Quantized ones are bytes."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import msgspec
import numpy as np
import torch
from transformers import AutoConfig

from cluster.checkpoint.gguf.architectures import ARCHITECTURES
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.blocks import FLOATS
from cluster.checkpoint.gguf.container import IDS, TensorRecord
from cluster.checkpoint.gguf.conversion import Conversion
from cluster.checkpoint.gguf.mapping import Parameter
from cluster.checkpoint.gguf.names import GGUF_INDEX, MMPROJ_FOLDER
from cluster.checkpoint.gguf.projectors import ENCODERS
from cluster.checkpoint.tensor_file import Box, Form, Readable

Locate = Callable[[str, Form, int], Readable]  # Takes a file's name and an offset in it.
_NO_GAIN = np.ones(1, np.float32)


class _InMemory(NamedTuple):
    form: Form
    load: Callable[[], torch.Tensor]

    def read(self, box: Box) -> np.ndarray:
        data = self.load().contiguous().unsqueeze(-1).view(torch.uint8).numpy()
        return data[tuple(slice(indices.start, indices.stop) for indices in box)]


class _Rearranged(NamedTuple):
    """Chosen rows of matrices that lie one below another, perhaps with their columns reordered."""

    form: Form
    parts: list[Readable]
    rows: np.ndarray
    columns: torch.Tensor | None
    is_transposed: bool

    def read(self, box: Box) -> np.ndarray:
        *experts, rows, columns, octets = box
        if self.is_transposed:
            rows, columns = columns, rows
        wanted, width = self.rows[rows.start : rows.stop], self.parts[0].form.shape[-1]
        data = np.empty((*map(len, experts), len(rows), width, len(octets)), np.uint8)
        for part in self.parts:
            is_own = (wanted >= 0) & (wanted < (height := part.form.shape[-2]))
            if len(own := wanted[is_own]):
                span = range(own.min(), own.max() + 1)
                read, at = part.read((*experts, span, range(width), octets)), is_own.argmax()
                if not np.array_equal(wanted[at : at + len(own)], np.arange(span.start, span.stop)):
                    data[..., is_own, :, :] = read[..., own - span.start, :, :]
                elif len(own) < len(rows):  # A run in order is copied much faster.
                    data[..., at : at + len(own), :, :] = read
                else:
                    data = read
            wanted = wanted - height
        if self.columns is not None:
            data = data[..., self.columns.numpy(), :]
        data = data[..., columns.start : columns.stop, :]
        return data.swapaxes(-3, -2) if self.is_transposed else data


class GgufTensors:
    def __init__(self, folder: Path, locate: Locate) -> None:
        self.parameters, self._locate = dict[str, Parameter](), locate
        self._conversions = dict[str, Conversion]()
        self._add(folder, ARCHITECTURES)
        if (folder / MMPROJ_FOLDER).is_dir():
            self._add(folder / MMPROJ_FOLDER, ENCODERS)

    def _add(self, folder: Path, records: list[Architecture]) -> None:
        index = json.loads((folder / GGUF_INDEX).read_bytes())
        found = msgspec.convert(index["parameters"], dict[str, Parameter])
        config = AutoConfig.from_pretrained(folder)
        own = index["architecture"], config.model_type
        architecture = next(one for one in records if (one.name, one.model_type) == own)
        self.parameters |= found
        self._conversions |= dict.fromkeys(found, Conversion(architecture, config))

    def form(self, name: str) -> Form:
        parameter = self.parameters[name]
        if not parameter.is_matrix:
            return Form("I64" if parameter.is_integer else "F32", parameter.shape)
        dtype, (*experts, _, columns) = parameter.tensors[0].form
        shape = parameter.shape[-1 if parameter.is_transposed else -2], columns
        is_transposed = parameter.is_transposed and dtype in FLOATS
        return Form(dtype, (*experts, *shape[:: -1 if is_transposed else 1]))

    def inputs(self, name: str) -> torch.Tensor | None:
        """A quantized matrix's columns stay in the stored order, and take these inputs."""
        columns = self._conversions[name].columns(self.parameters[name])
        return None if columns is None else columns.argsort()

    def gains(self, name: str) -> np.ndarray:
        """The outer scale of each of a matrix's rows, as [experts, rows]."""
        parameter = self.parameters[name]
        each = [
            np.broadcast_to(self._gains(one), (math.prod(one.shape[:-2]), one.shape[-2]))
            for one in parameter.tensors
        ]
        return np.hstack(each)[:, self._conversions[name].rows(parameter)]

    def stored(self, name: str) -> list[Readable]:
        records = self.parameters[name].tensors
        scales = (_scale_of(*one.gains) for one in records if one.gains)
        return list(map(self._located, (*records, *scales)))

    def _located(self, record: TensorRecord) -> Readable:
        return self._locate(record.file, record.form, record.offset)

    def _gains(self, record: TensorRecord) -> np.ndarray:
        return self._values(_scale_of(*record.gains)).numpy() if record.gains else _NO_GAIN

    def _values(self, record: TensorRecord) -> torch.Tensor:
        data = self._located(record).read(tuple(map(range, record.form.byte_shape)))
        rows = np.ascontiguousarray(data).reshape(*record.shape[:-1], -1)
        if record.type == IDS:
            return torch.from_numpy(rows).view(torch.int32).long()
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[record.type])
        if record.gains:
            gains = self._gains(record)
            values = (values.reshape(len(gains), -1) * gains).reshape(record.shape)
        return torch.from_numpy(values)

    def tensor(self, name: str) -> Readable:
        parameter, conversion = self.parameters[name], self._conversions[name]
        parts, form = list(map(self._located, parameter.tensors)), self.form(name)
        if not parameter.is_matrix:
            values = map(self._values, parameter.tensors)
            return _InMemory(form, cache(lambda: conversion.values(parameter, list(values))))
        columns = conversion.columns(parameter) if form.dtype in FLOATS else None
        is_transposed = form.dtype in FLOATS and parameter.is_transposed
        if conversion.is_as_stored(parameter) and columns is None and not is_transposed:
            return parts[0]
        return _Rearranged(form, parts, conversion.rows(parameter), columns, is_transposed)


def _scale_of(file: str, offset: int, count: int) -> TensorRecord:
    return TensorRecord("", file, offset, "F32", (count, 1))
