"""Codes that several weights share: the index of a row in a grid, as in GGUF's IQ types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from cluster.codecs.base import Cpu
from cluster.codecs.planes import Plane, Planes, bytes_of, planes_of

if TYPE_CHECKING:
    from cluster.codecs.base import Load, Value
    from cluster.codecs.gpu import as_bytes, plane_fields, tl


@dataclass(frozen=True, repr=False)
class Grid(Planes):
    """A row gives each of its weights an index into `levels`.

    A flag, such as a sign, moves that index to their upper half. Unpacked, every weight has its own
    code: its row, and above that its flag.
    """

    grid: bytes = b""  # A power of two of rows.
    width: int = 8  # Of a row. Or 4.
    flagged: int = 0  # The weights that share a flag: 8, 1 if it is a sign, or 0 for no flags.

    @cached_property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.grid, np.uint8).reshape(-1, self.width)

    @cached_property
    def row_bits(self) -> int:
        return len(self.rows).bit_length() - 1

    @property
    def index_bits(self) -> int:
        """An index is all that a row's weights share: the row, and above it any such flag."""
        return self.row_bits + (self.flagged > 1)

    @property
    def entry_bits(self) -> int:
        """2 or, in a row of four, 3."""
        return len(self.levels).bit_length() - 1 - bool(self.flagged)

    def _planes(self) -> list[Plane]:
        flags = [Plane(self.row_bits, 1, self.flagged)] if self.flagged else []
        return [*planes_of(self.row_bits, self.width), *flags]

    @cached_property
    def table(self) -> np.ndarray:  # type: ignore[override]
        halves = Planes(self.levels).table.reshape(1 + bool(self.flagged), -1)
        return halves[:, self.rows].reshape(-1, self.width)

    def codes(self, rows: np.ndarray, flags: np.ndarray | None = None) -> np.ndarray:
        """From an index for each `width` weights, and a flag for each `flagged`."""
        codes = rows.astype(np.int16).repeat(self.width, 1)
        if flags is not None:
            codes |= flags.astype(np.int16).repeat(self.flagged, 1) << self.row_bits
        return codes

    def cpu_integers(self, cpu: Cpu, load: Load, k: Value) -> Iterator[list[Value]]:
        signs = next(self._fields(cpu, load, k, self.planes[-1], 0)) if self.flagged == 1 else None
        indices = partial(self._indices, cpu, load)
        return ([word] for word in cpu.grid_words(self, indices, k, signs))

    def _indices(self, cpu: Cpu, load: Load, k: Value) -> Iterator[tuple[Value, ...]]:
        def index_bytes(lower: int) -> Iterator[Value]:
            bits = min(8, self.index_bits - lower)
            own = [plane for plane in self.planes if lower <= plane.position < lower + bits]
            for word in self._joined(cpu, load, k, own, lower):
                yield cpu.builder.and_(word, word.type(bytes_of(2**bits - 1))) if bits < 8 else word

        return zip(*map(index_bytes, range(0, self.index_bits, 8)), strict=True)

    def gpu_bytes(
        self, lanes: tl.tensor, first: tl.tensor, COUNT: int, depth: tl.tensor, present: tl.tensor,
        table: tl.tensor,
    ) -> tl.tensor:  # fmt: skip
        offsets, rows = 4 * tl.arange(0, COUNT // 4)[None, :], 0
        present &= first < depth if self.step >= COUNT else first + offsets < depth
        for index in tl.static_range(len(self.planes)):
            fields = plane_fields(self, self.planes[index], lanes, first, offsets, present)
            if self.planes[index].per > 1:
                rows = rows | fields << self.planes[index].position
        table = table.to(tl.pointer_type(tl.int32))
        words = tl.load(table + rows * (self.width // 4) + offsets % self.width // 4)
        if self.flagged == 1:  # The signs are the last plane. No byte borrows from the next.
            words = (words ^ fields * 0xFF) - fields * (255 + 2 * self.lowest)
        return as_bytes(words)
