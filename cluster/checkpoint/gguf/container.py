"""Parse the start of one GGUF file. Every length is checked before anything is made of it."""

import math
import mmap
import struct
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from cluster.checkpoint.tensor_file import Form
from cluster.errors import ModelError

# Each is several times what the largest published file has.
_MOST_BYTES, _MOST_ITEMS, _MOST_NAMES = 128 << 20, 1 << 22, 1 << 16
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
IDS = "I32"  # The type of a table of ids.
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Damaged(Exception):
    pass


class TensorRecord(NamedTuple):
    name: str
    file: str
    offset: int
    type: str
    shape: tuple[int, ...]  # In torch's order.
    # The file, offset and count of the floats that scale it: one, or one for each expert.
    gains: tuple[str, int, int] | None = None

    @property
    def form(self) -> Form:
        """A quantized one is rows of bytes."""
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        if weights == 1:
            return Form(self.type, tuple(self.shape))
        return Form("U8", (*self.shape[:-1], self.shape[-1] // weights * size))


class Container:
    def __init__(self, name: str, data: mmap.mmap, known: int) -> None:
        """Only the first `known` bytes of `data` are there."""
        self._name, self._data, self._known = name, data, known
        self._end, self._at, self._items = min(len(data), known, _MOST_BYTES), 4, 0
        if (version := self._number("I")) in (2 << 24, 3 << 24):
            raise ModelError(f"{name} is a big-endian GGUF file, which is not read")
        if version not in (2, 3):
            raise ModelError(f"{name} is of GGUF version {version}, and only 2 and 3 are read")
        tensors, keys = self._count("tensors", _MOST_NAMES), self._count("keys", _MOST_NAMES)
        self.values = dict[str, object]()
        for _ in range(keys):
            if not (key := self._text()).isprintable() or not key or key in self.values:
                raise Damaged(f"the key {key[:100]!r} is garbled or repeated")
            self.values[key] = self._value(self._number("I"))
        self.tensors = self._tensors(tensors)

    def _tensors(self, count: int) -> list[TensorRecord]:
        alignment = self.values.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise Damaged("its alignment is not a power of two")
        records, end = dict[str, TensorRecord](), 0
        for _ in range(count):
            name, rank = self._text(), self._number("I")
            if not name.isprintable() or name in records or not 1 <= rank <= 4:
                raise Damaged(f"the tensor {name[:100]!r} is garbled or repeated")
            shape = tuple(self._number("Q") for _ in range(rank))[::-1]
            number, offset = self._number("I"), self._number("Q")
            if number not in GGML_QUANT_SIZES:
                raise ModelError(
                    f"{self._name} has tensors of ggml type {number}, which is not read"
                )
            weights, size = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
            # As in llama.cpp, each must begin where the last one ends.
            if offset != end + -end % alignment or shape[-1] % weights:
                raise Damaged(f"{name:.100} has the wrong place or shape")
            records[name] = TensorRecord(name, self._name, offset, kind.name, shape)
            end = offset + math.prod(shape) // weights * size
        start = self._at + -self._at % alignment
        if records and start + end > len(self._data):
            raise Damaged(f"its tensors need {start + end:,}")
        return [record._replace(offset=start + record.offset) for record in records.values()]

    def _value(self, kind: int) -> object:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._number(self._format(kind))
        kind, count = self._number("I"), self._count("items", _MOST_ITEMS - self._items)
        self._items += count
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        dtype = np.dtype(f"<{self._format(kind)}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise Damaged(f"a value has the type {kind}")
        return _NUMBERS[kind]

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise Damaged(f"it counts {count:,} {what}")
        return count

    def _number(self, form: str) -> int:
        return struct.unpack(f"<{form}", self._take(struct.calcsize(f"<{form}")))[0]

    def _text(self) -> str:
        return self._take(*_LENGTH.unpack(self._take(8))).decode(errors="backslashreplace")

    def _take(self, length: int) -> bytes:
        start, self._at = self._at, self._at + length
        if self._at <= self._end:
            return self._data[start : self._at]
        if self._at > len(self._data):
            raise Damaged("its metadata goes on past its end")
        if self._at > _MOST_BYTES:
            raise Damaged(f"its metadata goes on past {_MOST_BYTES >> 20} MiB")
        raise ModelError(
            f"{self._name} has over {self._known:,} bytes of metadata: download it first"
        )
