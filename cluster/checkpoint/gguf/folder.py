"""Write a GGUF file's metadata as a model's folder: a config, a tokenizer and an index of tensors.

All that reads a model's folder then works for a GGUF file too. No weights are copied.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedConfig

from cluster.checkpoint.gguf import mapping
from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.config import architecture_of, read_config
from cluster.checkpoint.gguf.header import Header, Part
from cluster.checkpoint.gguf.mmproj import Candidates, paired
from cluster.checkpoint.gguf.names import GGUF_INDEX, MMPROJ_FOLDER, MMPROJ_NOTE
from cluster.checkpoint.gguf.rope import ROPE_TENSORS
from cluster.checkpoint.gguf.tokenizer_files import write_tokenizer
from cluster.checkpoint.gguf.vocabulary import read_vocabulary
from cluster.errors import ModelError, one_line

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}


def write_folder(parts: Mapping[str, Part], folder: Path, candidates: Candidates = ()) -> None:
    header = Header(parts)
    header.check_types()
    try:
        config = read_config(header)
        found = _parameters(header, config)
    except ModelError:
        raise
    except Exception as error:  # Transformers raises any kind for settings that do not fit.
        raise ModelError(f"Transformers cannot read {header.name}: {one_line(error)}") from error
    vocabulary = read_vocabulary(header)
    if (size := len(vocabulary.ids)) > config.vocab_size:
        raise ModelError(f"{header.name} has {size} tokens, but embeds only {config.vocab_size}")
    pairing = paired(header, config, vocabulary, candidates)
    _write_model(folder, header.architecture, config, found)
    write_tokenizer(vocabulary, folder)
    generation = {"eos_token_id": sorted(vocabulary.ends), **_sampling(header)}
    generation["suppress_tokens"] = vocabulary.suppressed
    files: dict[str, object] = {"generation_config.json": generation}
    if isinstance(pairing, str):
        files[MMPROJ_NOTE] = {"why_none": pairing}
    else:
        _write_model(folder / MMPROJ_FOLDER, pairing.projector, pairing.config, pairing.parameters)
        files |= {MMPROJ_NOTE: {"file": pairing.file}, **pairing.processors}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _write_model(
    folder: Path, architecture: str, config: PreTrainedConfig, found: dict[str, mapping.Parameter]
) -> None:
    stored = {
        name: parameter.tensors[0].type for name, parameter in found.items() if parameter.is_matrix
    }
    if TYPES.keys() & stored.values():
        tables = (name for name in stored if found[name].known_as == "token_embd.weight")
        scaled = [name for name in stored if any(one.gains for one in found[name].tensors)]
        own = {"types": stored, "embedding": next(tables, None), "scaled": scaled}
        config.quantization_config = {"quant_method": "gguf", **own}
    else:
        config.dtype = next(FLOATS[k] for k in ("BF16", "F16", "F32") if k in stored.values())
    config.save_pretrained(folder)
    index = {"architecture": architecture, "parameters": found}
    (folder / GGUF_INDEX).write_text(json.dumps(index))


def _parameters(header: Header, config: PreTrainedConfig) -> dict[str, mapping.Parameter]:
    architecture, layers = architecture_of(header), config.num_hidden_layers
    wanted = mapping.wanted_by(mapping.weightless_model(config))

    def is_main(name: str) -> bool:
        """Blocks past the last layer are for multi-token prediction."""
        block = re.match(r"blk\.(\d+)\.", name)
        return int(block[1]) < layers if block else name not in ROPE_TENSORS

    main = {name: tensor for name, tensor in header.tensors.items() if is_main(name)}
    try:
        found = mapping.parameters(architecture, wanted, main)
    except ModelError as error:
        raise ModelError(f"{header.name} cannot be served: {error}") from error
    if mtp := mapping.mtp_parameters(architecture, wanted, header.tensors, layers):
        config.num_nextn_predict_layers = 1
    return found | mtp


def _sampling(header: Header) -> dict[str, float]:
    stated = {name: header.general.get(f"sampling.{key}", float) for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}
    if (top_k := header.general.get("sampling.top_k", int)) is not None:
        sampling["top_k"] = top_k
    return sampling | {"do_sample": True} if sampling else {}
