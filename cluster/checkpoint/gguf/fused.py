"""Matrices that newer converters store one below another, and Transformers' mapping knows apart."""

from collections.abc import Iterator

from cluster.checkpoint.gguf.architectures import Architecture
from cluster.checkpoint.gguf.container import TensorRecord
from cluster.checkpoint.gguf.header import Header


def separate_tensors(header: Header, architecture: Architecture) -> Iterator[TensorRecord]:
    for tensor in header.tensors.values():
        stack = tensor.name.removesuffix(".weight").rpartition(".")[2]
        if stack not in architecture.stacked:
            yield tensor
            continue
        (*parts, key), rows, offset = architecture.stacked[stack], tensor.shape[0], tensor.offset
        lower = header.settings.need(key, int) if key else rows // 2
        if key and not 0 < lower < rows:
            raise header.settings.refusal(key, f"which does not fit {tensor.name:.100}")
        for part, count in zip(parts, (rows - lower, lower), strict=True):
            name, shape = tensor.name.replace(stack, str(part)), (count, tensor.shape[1])
            yield (one := tensor._replace(name=name, offset=offset, shape=shape))
            offset += one.form.nbytes
