"""Safetensors files as plain bytes, read and written a little at a time."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

from cluster.disk.memo import Version
from cluster.errors import ModelError

# By the name in a file: torch's name, and the bytes in one value.
DTYPES = {
    "U64": ("uint64", 8), "I64": ("int64", 8), "F64": ("float64", 8), "C64": ("complex64", 8),
    "F32": ("float32", 4), "U32": ("uint32", 4), "I32": ("int32", 4), "BF16": ("bfloat16", 2),
    "F16": ("float16", 2), "U16": ("uint16", 2), "I16": ("int16", 2),
    "F8_E8M0": ("float8_e8m0fnu", 1), "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1), "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1), "I8": ("int8", 1), "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}  # fmt: skip
RUN_BYTES = 4 << 20

# Indices along each axis of a tensor, and last along the bytes of one value.
Box = tuple[range, ...]


class Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        if self.dtype not in DTYPES:
            raise ModelError(f"tensors stored as {self.dtype} are not supported")
        return (*self.shape, DTYPES[self.dtype][1])

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Readable(Protocol):
    @property
    def form(self) -> Form: ...

    def read(self, box: Box) -> np.ndarray: ...


class StoredTensor(NamedTuple):
    form: Form
    file: Version
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path

    def read(self, box: Box) -> np.ndarray:
        """Uses read() and not mmap, because mapped pages would count as this process's memory."""
        shape = self.form.byte_shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        first, last = (
            sum(indices[end] * stride for indices, stride in zip(box, strides, strict=True))
            for end in (0, -1)
        )
        data = np.empty(last + 1 - first, np.uint8)
        with self.file.open() as file:
            file.seek(self.offset + first)
            if file.readinto(data.data) < len(data):
                raise ModelError(f"{self.path} was truncated while it was being read")
        return np.ndarray(tuple(map(len, box)), np.uint8, data.data, strides=strides)


class Checksum(NamedTuple):
    nbytes: int
    crc32: int


def read_header(version: Version) -> dict[str, StoredTensor]:
    try:
        # The library checks that the header is sound and accounts for every byte of the file.
        with version.open() as file, safe_open(version.path, framework="np"):
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except SafetensorError as error:
        reason = f"it is truncated or damaged ({error})"
        raise ModelError(f"cannot read {version.path}: {reason}") from error
    header.pop("__metadata__", None)
    forms = {name: Form(entry["dtype"], tuple(entry["shape"])) for name, entry in header.items()}
    return {
        name: StoredTensor(form, version, 8 + size + header[name]["data_offsets"][0])
        for name, form in forms.items()
    }


def write_tensors(
    path: Path,
    forms: Mapping[str, Form],
    runs_of: Callable[[str], Iterable[np.ndarray]],
    on_written: Callable[[int], None] = lambda _: None,
) -> Checksum:
    """`runs_of` yields a tensor's bytes in order. Until the end, the file reads as truncated."""
    # Widest values first, so that every tensor is aligned.
    names = sorted(forms, key=lambda name: (-forms[name].byte_shape[-1], name))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + forms[name].nbytes
        entries[name] = forms[name]._asdict() | {"data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    crc32 = zlib.crc32(header)
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            for run in runs_of(name):
                file.write(run.data)
                crc32 = zlib.crc32(run.data, crc32)
                on_written(run.nbytes)
        file.flush()
        os.fsync(file.fileno())
    return Checksum(len(header) + end, crc32)
