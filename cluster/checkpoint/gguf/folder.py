"""Write a GGUF file's metadata as a model's folder: a config, a tokenizer and an index of tensors.

All that reads a model's folder then works for a GGUF file too. No weights are copied.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from cluster.checkpoint.gguf import mapping
from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.config import ROPE_TENSORS, read_config
from cluster.checkpoint.gguf.fused import separate_tensors
from cluster.checkpoint.gguf.header import Header, Part
from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.errors import ModelError, one_line

# llama.cpp knows these by name, so a file need not list them. Each counts if the template has it.
_ENDS_OF_TURNS = (
    "<end_of_turn>", "<|call|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|return|>",
)  # fmt: skip
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def write_folder(parts: Mapping[str, Part], folder: Path) -> None:
    """`folder` is made in a scratch folder of the caller's."""
    header = Header(parts)
    header.check_types()
    # Transformers would prefer any tokenizer's files that lie beside it.
    (first := folder.with_name("model.gguf")).symlink_to(next(iter(parts.values())).path.absolute())
    try:
        header.tensors = separate_tensors(header)
        config = read_config(header, first)
        try:
            found = mapping.parameters(header.architecture, config, header.tensors)
            _check_all_are_used(header, found, config.num_hidden_layers)
        except ModelError as error:
            raise ModelError(f"{header.name} cannot be served: {error}") from error
        tokenizer = PreTrainedTokenizerFast.from_pretrained(first.parent, gguf_file=first.name)
    except ModelError:
        raise
    except Exception as error:  # Transformers raises any kind for a key that is missing or wrong.
        raise ModelError(f"Transformers cannot read {header.name}: {one_line(error)}") from error
    stored = {name: parameter.tensors[0].type for name, parameter in found.items()}
    if types := {name: kind for name, kind in stored.items() if kind in TYPES}:
        config.quantization_config = {"quant_method": "gguf", "types": types}
    else:
        config.dtype = next(FLOATS[k] for k in ("BF16", "F16", "F32") if k in stored.values())
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(_generation(header, tokenizer)))
    index = {"architecture": header.architecture, "parameters": found}
    (folder / GGUF_INDEX).write_text(json.dumps(index))


def _check_all_are_used(header: Header, found: dict[str, mapping.Parameter], layers: int) -> None:
    """Blocks past the last layer are for multi-token prediction."""
    used = {tensor.name for parameter in found.values() for tensor in parameter.tensors}
    for name in sorted(header.tensors.keys() - used - set(ROPE_TENSORS)):
        if not (block := re.match(r"blk\.(\d+)\.", name)) or int(block[1]) < layers:
            raise ModelError(f"Transformers' model has no place for its tensor {name:.100}")
    for parameter in found.values():
        if not parameter.is_matrix and (first := parameter.tensors[0]).type in TYPES:
            raise ModelError(f"{first.name} is {first.type}, and only matrices may be quantized")


def _generation(header: Header, tokenizer: Any) -> dict[str, Any]:
    ends = [header.value(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    named = *_ENDS_OF_TURNS, *["<|end|>"] * (header.architecture == "phi3")
    added, template = tokenizer.get_added_vocab(), tokenizer.chat_template or ""
    ends += [added.get(token) for token in named if token in template]
    stated = {name: header.value(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}
    if sampling:
        sampling["do_sample"] = True
    return {"eos_token_id": sorted({end for end in ends if end is not None}), **sampling}
