"""Quantized checkpoints, each with a twin that has the same weights as floats for Transformers."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cluster.checkpoint.quantized import ModelWeights, read_layout
from cluster.checkpoint.rounding import rounded
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.model.hf.quant_schemes import is_transposed
from cluster.model.hf.traced_model import TracedModel
from tests.parity.quantized.make_samples import FOLDER
from tests.support import tiny
from tests.support.checkpoints import FILE, variant

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_OWN_SIZES = {"gpt2": {"n_inner": 96}, "mixtral": {"head_dim": 16, "num_local_experts": 3}}


def notes_of(sample):
    with safe_open(FOLDER / f"{sample}.safetensors", "pt") as file:
        notes = file.metadata()
    return notes | {key: json.loads(notes[key]) for key in ("config", "digests")}


def open_sample(sample, folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(FOLDER / f"{sample}.safetensors", folder / FILE)
    layout = read_layout(notes_of(sample)["config"], tiny.AutoConfig.for_model("llama"))
    return ModelWeights(Weights(ModelSource(str(folder), None), lambda *_: None), layout)


def from_sample(sample, folder, family="llama", skipped=(), **settings):
    """The checkpoint and its twin. Each matrix is the sample of its shape, scaled by its place."""
    weights = open_sample(sample, folder / "sample")
    pieces = load_file(folder / "sample" / FILE)
    twin = tiny.save_model(folder / "model", family, **SIZES | _OWN_SIZES.get(family, {}))
    floats = load_file(Path(twin, FILE))
    stored = dict(floats)
    for place, (name, tensor) in enumerate(sorted(floats.items())):
        stem = "x".join(map(str, (tensor.T if "c_" in name and tensor.dim() > 1 else tensor).shape))
        if f"{stem}.weight" not in weights.names() or any(part in name for part in skipped):
            continue
        factor = (1, -1, 0.5, -0.5, 2)[place % 5]  # Exact in any precision.
        del stored[name]
        for key in (key for key in pieces if key.startswith(f"{stem}.")):
            piece = pieces[key] * factor if "scale" in key else pieces[key].clone()
            stored[key.replace(stem, name.removesuffix(".weight"))] = piece
        wide = weights.read(f"{stem}.weight") * factor
        floats[name] = (wide.T if "c_" in name else wide).contiguous()
    save_file(floats, Path(twin, FILE))
    return variant(twin, stored, quantization_config=notes_of(sample)["config"] | settings), twin


def rounded_twin(model, quantize):
    """The model with each whole matrix rounded as `--quantize` chooses, and widened again."""
    traced_model, tensors = (
        TracedModel(Path(model), quantize),
        dict(tiny.oracle(model).state_dict()),
    )
    for path, module in traced_model.model.named_modules():
        for name, _ in module.named_parameters(recurse=False):
            if scheme := traced_model.schemes.rounding(module, name):
                weight = tensors[f"{path}.{name}"]
                weight = weight.mT if is_transposed(module) else weight
                wide = rounded(weight.flatten(0, -2), scheme).widened(scheme).view(weight.shape)
                tensors[f"{path}.{name}"] = wide.mT if is_transposed(module) else wide
    return variant(model, tensors)
