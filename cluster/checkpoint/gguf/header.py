"""The metadata and the table of tensors of a model's GGUF files."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.errors import ModelError, one_line


class Part(NamedTuple):
    """One file. Of one on the Hub, `path` has the right size but only the first `known` bytes."""

    path: Path
    read: Callable[[int, int], bytes]  # Takes an offset and a length.
    known: int = sys.maxsize


class TensorRecord(NamedTuple):
    name: str
    file: str
    offset: int
    type: str
    shape: tuple[int, ...]  # In torch's order.


class Header:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts, self.tensors = parts, dict[str, TensorRecord]()
        self.name = next(iter(parts))
        for number, (name, part) in enumerate(parts.items()):
            reader = _opened(name, part)
            if not number:
                self._fields = reader.fields
            split = [reader.fields.get(f"split.{key}") for key in ("no", "count")]
            found = [field.contents() for field in split if field] or [0, 1]
            if found != [number, len(parts)] and (found[-1] > 1 or len(parts) > 1):
                raise ModelError(
                    f"{name} is part {found[0] + 1} of {found[-1]}: the parts need their first "
                    f"names, from NAME-00001-of-{found[-1]:05}.gguf on"
                )
            for tensor in reader.tensors:
                shape, kind = tuple(tensor.shape.tolist()[::-1]), tensor.tensor_type.name
                record = TensorRecord(tensor.name, name, tensor.data_offset, kind, shape)
                self.tensors[tensor.name] = record
        self.architecture = str(self.value("general.architecture"))
        if (kind := self.value("general.type") or "model") != "model":
            raise ModelError(f"{self.name} holds no language model: its type is {kind!r:.100}")

    def value(self, key: str) -> Any:
        """None if the file does not say."""
        return self._fields[key].contents() if key in self._fields else None

    def setting(self, key: str) -> Any:
        return self.value(f"{self.architecture}.{key}")

    def floats(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        data = self._parts[tensor.file].read(tensor.offset, 4 * tensor.shape[0])
        return np.frombuffer(data, np.float32)

    def check_types(self) -> None:
        if others := [t for t in self.tensors.values() if t.type not in TYPES | FLOATS]:
            raise ModelError(
                f"{self.name} has tensors of type {', '.join(sorted({t.type for t in others}))} "
                f"(such as {others[0].name:.100}), and only these types are read: "
                + ", ".join([*FLOATS, *TYPES])
            )


def _opened(name: str, part: Part) -> Any:
    try:
        with part.path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{name} is not a GGUF file: it may be a failed download")
        reader = gguf.GGUFReader(part.path)
    except OSError as error:
        raise ModelError(f"cannot read {part.path}: {error.strerror}") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            number = "".join(filter(str.isdigit, str(error).rpartition("(")[2]))
            raise ModelError(
                f"{name} has tensors of ggml type {number}, which is not read"
            ) from None
        raise ModelError(
            f"{name} is truncated or damaged, at {part.path.stat().st_size:,} bytes: download it "
            f"again ({one_line(error):.100})"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ModelError(f"{name} is a big-endian GGUF file, which is not read")
    if reader.data_offset > part.known:
        raise ModelError(f"{name} has over {part.known:,} bytes of metadata: download it first")
    return reader
