"""Matrices that newer converters store one below another, and Transformers' mapping knows apart."""

from collections.abc import Iterator

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.container import TensorRecord
from cluster.checkpoint.gguf.header import Header
from cluster.checkpoint.tensor_file import Form


def separate_tensors(header: Header) -> dict[str, TensorRecord]:
    return {one.name: one for t in header.tensors.values() for one in _separated(header, t)}


def stored_form(record: TensorRecord) -> Form:
    if record.type in FLOATS:
        return Form(record.type, tuple(record.shape))
    return Form("U8", (*record.shape[:-1], TYPES[record.type].row_bytes(record.shape[-1])))


def _separated(header: Header, tensor: TensorRecord) -> Iterator[TensorRecord]:
    rows, offset = tensor.shape[0], tensor.offset
    if tensor.name.endswith(ending := "attn_qkv_gate.weight"):
        if not 0 < (gate := header.settings.need("ssm.inner_size", int)) < rows:
            raise header.settings.refusal(
                "ssm.inner_size", f"which does not fit {tensor.name:.100}"
            )
        parts = {"attn_qkv": rows - gate, "attn_gate": gate}
    elif tensor.name.endswith(ending := "ssm_beta_alpha.weight"):
        parts = dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
    else:
        yield tensor
        return
    for part, count in parts.items():
        name = f"{tensor.name.removesuffix(ending)}{part}.weight"
        yield (one := tensor._replace(name=name, offset=offset, shape=(count, tensor.shape[1])))
        offset += stored_form(one).nbytes
