"""Where a prompt's images are, and what each chunk must carry of them."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import TypedDict

from cluster.engine_client import PromptImage
from cluster.messages import BLOCK_TOKENS, ChunkImage, runs_of


class ImageFields(TypedDict, total=False):
    images: tuple[ChunkImage, ...]
    rope_shift: int
    rope_axes: list[list[int]]


class PromptImages:
    def __init__(self, images: Sequence[PromptImage]) -> None:
        self._images = images
        self._ends = [image.positions[-1] + 1 for image in images]
        self.whole_runs = [r for i in images if i.is_bidirectional for r in runs_of(i.positions)]
        self._shifts = [0]  # RoPE's, before each image and after the last.
        for _, _, positions, columns, *_ in images:
            side = max(columns, len(positions) // columns) if columns else len(positions)
            self._shifts.append(self._shifts[-1] + side - len(positions))

    def digests_by_block(self) -> dict[int, bytes]:
        """Token ids do not tell images apart, so these enter the hashes of the prefix cache."""
        by_block = groupby(self._images, lambda image: image.positions[0] // BLOCK_TOKENS)
        return {block: b"".join(image.digest for image in own) for block, own in by_block}

    def run_around(self, position: int) -> range | None:
        """A run that no chunk may cut at `position`."""
        return next((run for run in self.whole_runs if run.start < position < run.stop), None)

    def cost_between(self, start: int, end: int) -> int:
        """Of the images that begin there."""
        return sum(image.cost for image in self._images if start <= image.positions[0] < end)

    def affordable_end(self, start: int, end: int, room: int) -> int:
        """A chunk may begin images for as long as it has `room`, and stops before the next."""
        for image in self._images[bisect_left(self._ends, start + 1) :]:
            if start <= image.positions[0] < end:
                if room <= 0:
                    return image.positions[0]
                room -= image.cost
        return end

    def chunk_fields(self, start: int, end: int) -> ImageFields:
        index = first_index = bisect_left(self._ends, start + 1)
        shift, carried = self._shifts[index], []
        while index < len(self._images) and (image := self._images[index]).positions[0] < end:
            first, last = (bisect_left(image.positions, at) for at in (start, end))
            if rows := [position - start for position in image.positions[first:last]]:
                carried.append(ChunkImage(image.digest, image.data, first, rows))
            index += 1
        if not (carried and self._images[first_index].columns):
            return {"images": tuple(carried), "rope_shift": shift}
        axes = zip(*map(self._rope_at, range(start, end)), strict=True)
        return {"images": tuple(carried), "rope_axes": list(map(list, axes))}

    def _rope_at(self, position: int) -> tuple[int, int, int]:
        """Time, row and column."""
        shift = self._shifts[index := bisect_left(self._ends, position + 1)]
        if index == len(self._images) or position < (first := self._images[index].positions[0]):
            return position + shift, position + shift, position + shift
        row, column = divmod(position - first, self._images[index].columns)
        return first + shift, first + shift + row, first + shift + column
