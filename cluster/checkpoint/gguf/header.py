"""The metadata and the table of tensors of a model's GGUF files."""

import mmap
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.container import IDS, Container, Damaged, TensorRecord
from cluster.checkpoint.gguf.metadata import Metadata
from cluster.errors import ModelError


class Part(NamedTuple):
    """One file. Of one on the Hub, `path` has the right size but only the first `known` bytes."""

    path: Path
    read: Callable[[int, int], bytes]  # Takes an offset and a length.
    known: int = sys.maxsize


class Header:
    def __init__(self, parts: Mapping[str, Part], is_model: bool = True) -> None:
        self._parts, self.tensors = parts, dict[str, TensorRecord]()
        self.name = next(iter(parts))
        for number, (name, part) in enumerate(parts.items()):
            container = _opened(name, part)
            if not number:
                self._values = container.values
            split = Metadata(name, container.values, "split")
            own, count = split.get("no", int, 0), split.get("count", int, 1)
            if (own, count) != (number, len(parts)) and (count > 1 or len(parts) > 1):
                raise ModelError(
                    f"{name} is part {own + 1} of {count}: the parts need their first "
                    f"names, from NAME-00001-of-{count:05}.gguf on"
                )
            self.tensors |= {tensor.name: tensor for tensor in container.tensors}
        self.general = self.under("general")
        if (kind := self.general.get("type", str, "model")) != "model" and is_model:
            raise ModelError(f"{self.name} holds no language model: its type is {kind!r:.100}")
        self.architecture = self.general.need("architecture", str)
        self.settings = self.under(self.architecture)

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.name, self._values, prefix)

    def floats(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        data = self._parts[tensor.file].read(tensor.offset, 4 * tensor.shape[0])
        return np.frombuffer(data, np.float32)

    def check_types(self) -> None:
        if others := [t for t in self.tensors.values() if t.type not in {*TYPES, *FLOATS, IDS}]:
            raise ModelError(
                f"{self.name} has tensors of type {', '.join(sorted({t.type for t in others}))} "
                f"(such as {others[0].name:.100}), and only these types are read: "
                + ", ".join([*FLOATS, *TYPES])
            )


def _opened(name: str, part: Part) -> Container:
    try:
        with part.path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{name} is not a GGUF file: it may be a failed download")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return Container(name, data, part.known)
    except OSError as error:
        raise ModelError(f"cannot read {part.path}: {error.strerror}") from error
    except Damaged as error:
        raise ModelError(
            f"{name} is truncated or damaged, at {part.path.stat().st_size:,} bytes: download it "
            f"again ({error})"
        ) from None
