"""One tensor, read from the slices that it is stored in."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cluster.checkpoint.tensor_file import RUN_BYTES, Box, Form, Readable
from cluster.errors import ModelError


class Slice(NamedTuple):
    """Indices `start` to `end`, exclusive, along one axis of a tensor as it is stored."""

    axis: int
    start: int
    end: int

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], self.end - self.start, *whole[self.axis + 1 :])


def form_of(whole: Form, part: Slice | None) -> Form:
    return Form(whole.dtype, part.shape_in(whole.shape)) if part else whole


class JoinedTensor(NamedTuple):
    """`parts` are in order along `axis`, each with its start index. Unneeded ones may be absent."""

    form: Form
    axis: int
    parts: Sequence[tuple[int, Readable]]

    @classmethod
    def whole(cls, stored: Readable) -> "JoinedTensor":
        return cls(stored.form, 0, [(0, stored)])

    def box(self, part: Slice | None) -> Box:
        box, shape = list(map(range, self.form.byte_shape)), self.form.shape
        if part:
            if not (0 <= part.axis < len(shape) and 0 <= part.start < part.end <= shape[part.axis]):
                raise ModelError(f"a tensor of shape {list(shape)} has no {part}")
            box[part.axis] = range(part.start, part.end)
        return tuple(box)

    def read(self, box: Box) -> np.ndarray:
        wanted, found = box[self.axis], []
        for start, stored in self.parts:
            size = stored.form.byte_shape[self.axis]
            if inside := range(max(0, wanted.start - start), min(size, wanted.stop - start)):
                found.append(stored.read((*box[: self.axis], inside, *box[self.axis + 1 :])))
        return np.ascontiguousarray(np.concatenate(found, self.axis) if found[1:] else found[0])

    def runs(self, part: Slice | None = None) -> Iterator[np.ndarray]:
        """The bytes of the tensor or of its `part`, in order, a few megabytes at a time."""
        box, shape = self.box(part), self.form.byte_shape
        if not all(box):
            return
        # One row can exceed RUN_BYTES, so cut along the first axis whose stride does not.
        axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= RUN_BYTES)
        step = RUN_BYTES // math.prod(shape[axis + 1 :])
        for outer in itertools.product(*box[:axis]):
            for first in range(0, len(box[axis]), step):
                cut = *(range(i, i + 1) for i in outer), box[axis][first : first + step]
                yield self.read((*cut, *box[axis + 1 :])).reshape(-1)


def halves_of(name: str) -> list[str]:
    """What a joined weight's gates and ups are called where their types keep them apart."""
    return [f"{name}.gates", f"{name}.ups"]
