"""Write a GGUF file's metadata as a model's folder: a config, a tokenizer and an index of tensors.

All that reads a model's folder then works for a GGUF file too. No weights are copied.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from cluster.checkpoint.gguf import mapping
from cluster.checkpoint.gguf.architectures.record import Architecture
from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.config import architecture_of, read_config
from cluster.checkpoint.gguf.container import TensorRecord
from cluster.checkpoint.gguf.header import Header, Part
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.checkpoint.gguf.rope import ROPE_TENSORS
from cluster.checkpoint.gguf.tokenizer_files import write_tokenizer
from cluster.checkpoint.gguf.vocabulary import read_vocabulary
from cluster.errors import ModelError, one_line

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}


def write_folder(parts: Mapping[str, Part], folder: Path) -> None:
    header = Header(parts)
    header.check_types()
    architecture = architecture_of(header)
    try:
        header.tensors = {one.name: one for one in _unstacked(header, architecture)}
        config = read_config(header)
        try:
            found = mapping.parameters(architecture, config, header.tensors)
            _check_all_are_used(header, found, config.num_hidden_layers)
        except ModelError as error:
            raise ModelError(f"{header.name} cannot be served: {error}") from error
    except ModelError:
        raise
    except Exception as error:  # Transformers raises any kind for settings that do not fit.
        raise ModelError(f"Transformers cannot read {header.name}: {one_line(error)}") from error
    vocabulary = read_vocabulary(header)
    if (size := len(vocabulary.ids)) > config.vocab_size:
        raise ModelError(f"{header.name} has {size} tokens, but embeds only {config.vocab_size}")
    stored = {name: parameter.tensors[0].type for name, parameter in found.items()}
    if types := {name: kind for name, kind in stored.items() if kind in TYPES}:
        own = {"types": types, "embedding": header.tensors["token_embd.weight"].type}
        config.quantization_config = {"quant_method": "gguf", **own}
    else:
        config.dtype = next(FLOATS[k] for k in ("BF16", "F16", "F32") if k in stored.values())
    config.save_pretrained(folder)
    write_tokenizer(vocabulary, folder)
    generation = {"eos_token_id": sorted(vocabulary.ends), **_sampling(header)}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    index = {"architecture": header.architecture, "parameters": found}
    (folder / GGUF_INDEX).write_text(json.dumps(index))


def _unstacked(header: Header, architecture: Architecture) -> Iterator[TensorRecord]:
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


def _check_all_are_used(header: Header, found: dict[str, mapping.Parameter], layers: int) -> None:
    """Blocks past the last layer are for multi-token prediction."""
    used = {tensor.name for parameter in found.values() for tensor in parameter.tensors}
    for name in sorted(header.tensors.keys() - used - set(ROPE_TENSORS)):
        if not (block := re.match(r"blk\.(\d+)\.", name)) or int(block[1]) < layers:
            raise ModelError(f"Transformers' model has no place for its tensor {name:.100}")
    for parameter in found.values():
        if not parameter.is_matrix and (first := parameter.tensors[0]).type in TYPES:
            raise ModelError(f"{first.name} is {first.type}, and only matrices may be quantized")


def _sampling(header: Header) -> dict[str, float]:
    stated = {name: header.general.get(f"sampling.{key}", float) for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}
    if (top_k := header.general.get("sampling.top_k", int)) is not None:
        sampling["top_k"] = top_k
    return sampling | {"do_sample": True} if sampling else {}
