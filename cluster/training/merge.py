"""Merge the ranks' tensors into one set, by the rules of each training strategy."""

import warnings
from itertools import accumulate

import numpy as np

from cluster.checkpoint.joined import JoinedTensor, Slice, form_of
from cluster.checkpoint.meta import TrainingMeta
from cluster.checkpoint.output import OnProgress, counter
from cluster.checkpoint.tensor_file import Form, StoredTensor
from cluster.errors import ModelError

Header = dict[str, StoredTensor]


def merge(
    meta: TrainingMeta, ranks: list[Header], split_dims: dict[str, int], on_progress: OnProgress
) -> dict[str, JoinedTensor]:
    """`ranks` holds one kind of file, model or optimizer, of every rank."""
    total = sum(stored.form.nbytes for header in ranks for stored in header.values())
    advance = counter(on_progress, "comparing ranks", total)
    merged = {}
    for name in dict.fromkeys(name for header in ranks for name in header):
        copies = {rank: header[name] for rank, header in enumerate(ranks) if name in header}
        if meta.strategy == "TensorParallel" and name in split_dims:
            merged[name] = _join(name, copies, len(ranks), split_dims[name])
        else:
            merged[name] = JoinedTensor.whole(_choose(meta, name, copies))
        advance(sum(stored.form.nbytes for stored in copies.values()))
    return merged


def optimizer_split_dims(
    split_dims: dict[str, int], model: Header, optimizer: Header
) -> dict[str, int]:
    """A moment such as `wq.exp_avg` or `m.wq`, if it has the shape of `wq`, is split as `wq` is."""
    moments = {}
    for name, stored in optimizer.items():
        words = name.split(".")
        cuts = range(len(words), 0, -1)
        names = (".".join(part) for n in cuts for part in (words[:n], words[-n:]))
        owner = next((owner for owner in names if owner in model), None)
        if owner in split_dims and model[owner].form.shape == stored.form.shape:
            moments[name] = split_dims[owner]
    return moments | split_dims


def _join(name: str, copies: dict[int, StoredTensor], world_size: int, axis: int) -> JoinedTensor:
    if missing := [rank for rank in range(world_size) if rank not in copies]:
        path = next(iter(copies.values())).path
        raise ModelError(f"split tensor {name} of {path} is missing on rank {missing[0]}")
    first = copies[0].form
    if not -len(first.shape) <= axis < len(first.shape):
        raise ModelError(f"tensor {name} is split on axis {axis}, but its shape is {first}")
    axis %= len(first.shape)

    def resized(form: Form, size: int) -> Form:
        return form_of(form, Slice(axis, 0, size))

    for stored in copies.values():
        form = stored.form
        if len(form.shape) != len(first.shape) or resized(form, 0) != resized(first, 0):
            raise ModelError(
                f"the shapes of tensor {name} do not join along axis {axis}: "
                f"{first} in {copies[0].path} and {form} in {stored.path}"
            )
    *starts, end = accumulate((stored.form.shape[axis] for stored in copies.values()), initial=0)
    return JoinedTensor(resized(first, end), axis, list(zip(starts, copies.values(), strict=True)))


def _choose(meta: TrainingMeta, name: str, copies: dict[int, StoredTensor]) -> StoredTensor:
    """The copy to keep of a tensor that is not split."""
    first, *others = copies.values()
    missing = [rank for rank in range(meta.world_size) if rank not in copies]
    if meta.strategy == "Replicated" and missing:
        raise ModelError(f"replicas differ: {name} is in {first.path} but not on rank {missing[0]}")
    if meta.strategy == "TensorParallel" and 0 in missing:
        raise ModelError(f"tensor {name} of {first.path} is neither in split_dims nor on rank 0")
    if other := next((other for other in others if not _same(first, other)), None):
        where = f"tensor {name} has two different values, in {first.path} and {other.path}"
        if meta.strategy != "TensorParallel":
            raise ModelError(
                f"replicas differ: {where}" if meta.strategy == "Replicated" else where
            )
        warnings.warn(f"{where}. It is not in split_dims, so only rank 0's is kept", stacklevel=1)
    return first


def _same(one: StoredTensor, other: StoredTensor) -> bool:
    """Bit for bit, so a NaN equals itself."""
    runs = JoinedTensor.whole(one).runs(), JoinedTensor.whole(other).runs()
    return one.form == other.form and all(map(np.array_equal, *runs))
