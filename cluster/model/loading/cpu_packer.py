"""Pack a CPU stage's matrices on all of its threads, or read them from the weight cache.

All are allocated first. Then each section of them is placed in its NUMA domains, and filled.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cluster.errors import ModelError, one_line
from cluster.kernels.cpu.base import jit
from cluster.kernels.cpu.base.memory import ALIGNMENT, trim_heap
from cluster.kernels.cpu.base.tile import PANEL
from cluster.kernels.cpu.dense.matmul import Panels, padded
from cluster.model.backends.base import Backend, Reordered, Weight
from cluster.model.backends.cpu import CpuBackend
from cluster.model.loading import weight_cache
from cluster.model.loading.packing import Advance, Packer, Stack, allocate, shape_of, write
from cluster.model.loading.weight_cache import CacheFile, Span, WeightCache

_SECTION_BYTES = 16 << 20
_LEAST_THREADS = 4  # With fewer, the disk and the cores each wait for the other.


class _Block(NamedTuple):
    """Like matrices, one below another in one matrix, so that Python handles them as one."""

    matrix: Weight
    indices: range  # In their stack.
    columns: int  # Of each.
    spans: list[Span]  # The arrays, each of which is in the order of the panels.


class _Section(NamedTuple):
    """One thread's work at a time: some of a block's matrices."""

    block: _Block
    indices: range

    @property
    def spans(self) -> list[Span]:
        whole, found = self.block.indices, []
        for offset, memory in self.block.spans:
            each = len(memory) // len(whole)
            start = (self.indices.start - whole.start) * each
            found.append(Span(offset + start, memory[start : start + len(self.indices) * each]))
        return found


class _Work(NamedTuple):
    values: int
    run: Callable[[], bool]  # Returns whether the cache had the section.
    is_read_whole: bool


class _Expert(Panels):
    """One matrix of a block."""

    def __init__(self, block: _Block, whole: Panels, record: np.ndarray) -> None:
        self.columns, self.depth = block.columns, whole.depth
        self.nbytes = sum(span.memory.nbytes for span in block.spans) // len(block.indices)
        self._whole, self._record = whole, record

    def record(self, bias: torch.Tensor | None) -> np.ndarray:
        if bias is None:
            return self._record
        record = self._record.copy()
        record["bias"] = bias.data_ptr()
        return record


class _Allocation:
    def __init__(
        self, backend: CpuBackend, stack: Stack, path: Path, mapped: np.ndarray | None = None
    ) -> None:
        """Its arrays lie in `mapped`, if that is given, as far as it is long enough."""
        self._backend, self._stack, self._mapped = backend, stack, mapped
        self.nbytes, self._spans = 0, list[Span]()
        count, step = stack.matrices, stack.matrices if stack.are_alike else 1
        backend.arena.source = self._take
        try:
            self._blocks = [self._block(range(at, at + step)) for at in range(0, count, step)]
        finally:
            backend.arena.source = None
        step = count if stack.is_read_whole else max(1, _SECTION_BYTES * count // self.nbytes)
        self._sections = [
            _Section(block, block.indices[at : at + step])
            for block in self._blocks
            for at in range(0, len(block.indices), step)
        ]
        self.file = CacheFile(path, self.nbytes, [section.spans for section in self._sections])

    def works(self, is_cached: bool) -> list[_Work]:
        fill = partial(self._fill, is_cached) if self._mapped is None else self._check
        sizes = (len(section.indices) * self._stack.values for section in self._sections)
        is_whole = self._stack.is_read_whole
        return [_Work(values, partial(fill, at), is_whole) for at, values in enumerate(sizes)]

    def matrices(self) -> Iterator[Weight]:
        for block in self._blocks:
            yield from _experts(block) if block.indices[1:] else [block.matrix]

    def _take(self, size: int) -> np.ndarray:
        mapped, end = self._mapped, self.nbytes + size
        is_mapped = mapped is not None and end <= len(mapped)
        memory = mapped[self.nbytes : end] if is_mapped else self._backend.arena.take(size)  # type: ignore[index]
        self._spans.append(Span(self.nbytes, memory))
        self.nbytes = end + -end % ALIGNMENT
        return memory

    def _block(self, indices: range) -> _Block:
        first, self._spans = next(self._stack.open(indices[:1])), []
        columns = shape_of(first)[0]
        matrix = allocate(self._backend, first, padded(columns) * (len(indices) - 1) + columns)
        if self._stack.is_multiplied:
            with jit.ahead():  # Its routine is compiled while the weights load.
                _panels(matrix).fields()
        return _Block(matrix, indices, columns, self._spans)

    def _check(self, index: int) -> bool:
        assert self._mapped is not None
        return len(self._mapped) == self.file.nbytes and self.file.read(index, is_mapped=True)

    def _fill(self, is_cached: bool, index: int) -> bool:
        block, indices = section = self._sections[index]
        arrays, panels = [span.memory for span in section.spans], padded(block.columns) // PANEL
        first, stack = indices.start - block.indices.start, self._stack
        band, rest = divmod(stack.matrices * panels, stack.bands)
        own = range(first * panels, (first + len(indices)) * panels)
        self._backend.domains.place(arrays, own, panels if rest else band)
        if is_cached and self.file.read(index):
            return True
        for array in arrays if is_cached else ():
            array.fill(0)  # Padding is not written.
        column = own.start * PANEL
        for weight in stack.open(indices):
            write(block.matrix, weight, column)
            column += padded(shape_of(weight)[0])
        return False


class CpuPacker(Packer):
    _backend: CpuBackend

    def __init__(self, backend: Backend, cache: WeightCache | None, resident_bytes: int) -> None:
        """The stage already holds `resident_bytes`."""
        super().__init__(backend)
        self._cache, self._resident_bytes = cache, resident_bytes
        # A huge page lies in one domain, and is larger than a domain's share of an expert.
        self._backend.arena.is_huge = not self._backend.domains.are_several

    def pack(self, stacks: Sequence[Stack], model: str, advance: Advance) -> list[Iterable[Weight]]:
        cache, allocations, resident = self._cache, [], dict[_Allocation, list[_Work]]()
        most = cache.resident_bytes if cache else None
        for stack in stacks:
            path = cache.path((model, stack.key)) if cache else Path()
            if most is not None and self._resident_bytes >= most:
                allocations.append(self._paged(stack, path))
                advance(stack.matrices * stack.values)
                continue
            allocations.append(one := _Allocation(self._backend, stack, path))
            self._resident_bytes += one.nbytes
            resident[one] = one.works(bool(cache and cache.most_bytes and weight_cache.has(path)))
        missed = self._run([work for works in resident.values() for work in works], advance)
        for one, works in resident.items():
            if cache and one.nbytes >= weight_cache.LEAST_BYTES and missed.intersection(works):
                cache.unsaved.append(one.file)
        trim_heap()
        return [one.matrices() for one in allocations]

    def _paged(self, stack: Stack, path: Path) -> _Allocation:
        """One at a time, since there is no memory for more."""

        def stored() -> _Allocation | None:
            if not weight_cache.has(path):
                return None
            one = _Allocation(self._backend, stack, path, weight_cache.mapped(path))
            return None if self._run(one.works(True)) else one

        self.paged.add(stack.key)
        if found := stored():
            return found
        self._run((packed := _Allocation(self._backend, stack, path)).works(False))
        if packed.nbytes < weight_cache.LEAST_BYTES:
            return packed
        try:
            packed.file.write()
        except OSError as error:
            folder = weight_cache.folder()
            raise ModelError(f"cannot page weights from {folder}: {one_line(error)}") from error
        return stored() or packed

    def _run(self, works: list[_Work], advance: Advance = lambda _: None) -> set[_Work]:
        """Returns those that the cache lacked."""
        # Those with the largest copies go first, while most of the memory is untouched.
        works, missed = (
            sorted(works, key=lambda work: (not work.is_read_whole, -work.values)),
            set(),
        )
        threads = ThreadPoolExecutor(max(self._backend.threads, _LEAST_THREADS), "packing")
        try:
            for work, was_cached in zip(works, threads.map(lambda w: w.run(), works), strict=True):
                missed |= set() if was_cached else {work}
                advance(work.values)
        finally:
            threads.shutdown(cancel_futures=True)
        return missed


def _panels(matrix: Weight) -> Panels:
    own = matrix.matrix if isinstance(matrix, Reordered) else matrix
    assert isinstance(own, Panels)
    return own


def _experts(block: _Block) -> Iterator[Weight]:
    whole, inputs = _panels(block.matrix), getattr(block.matrix, "inputs", None)
    records = whole.record(None).repeat(count := len(block.indices))
    records["panels"] //= count
    numbers = records.view(np.int64).reshape(count, -1)
    for _, memory in block.spans:
        offsets = numbers[0] - memory.ctypes.data
        is_inside = (offsets >= 0) & (offsets < len(memory))
        numbers += np.outer(np.arange(count), is_inside) * (len(memory) // count)
    for record in records[:, None]:
        expert = _Expert(block, whole, record)
        yield expert if inputs is None else Reordered(expert, inputs)  # type: ignore[misc, arg-type]
