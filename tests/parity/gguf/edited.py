"""Write GGUF files with the keys that a test needs."""

import functools
from types import SimpleNamespace

import gguf

from cluster.checkpoint.source import ModelSource
from tests.parity.gguf.samples import sample


@functools.cache
def read(path):
    reader = gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    return fields, reader.tensors


def keys_of(name):
    return dict(read(sample(name))[0])


def write(path, keys, tensors=()):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"))
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType
            writer.add_key_value(
                key, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    for tensor in tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(name, folder, changes):
    """A copy of a sample."""
    return rewritten(sample(name), folder / f"{len(list(folder.iterdir()))}.gguf", changes)


def rewritten(source, target, changes, change_tensors=None):
    """In `changes`, a key that begins with a dot is the architecture's.

    `change_tensors` takes them as floats, by name. New matrices get the embedding's type.
    """
    keys, tensors = read(source)
    if change_tensors:
        types = {tensor.name: tensor.tensor_type for tensor in tensors}
        floats = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}
        change_tensors(floats)
        types = dict.fromkeys(floats, types.get("token_embd.weight")) | types
        tensors = [
            SimpleNamespace(name=n, data=gguf.quantize(one, types[n]), tensor_type=types[n])
            for n, one in floats.items()
        ]
    own = keys["general.architecture"]
    changes = {own + key if key[0] == "." else key: value for key, value in changes.items()}
    keys = keys | changes
    name = keys["general.architecture"]
    return write(target, {k.replace(f"{own}.", f"{name}.", 1): v for k, v in keys.items()}, tensors)


def folder_of(path):
    return ModelSource.find(str(path)).folder()
