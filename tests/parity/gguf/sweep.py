"""Convert a tiny model of each architecture with llama.cpp's converter, and compare the two.

    python -m tests.parity.gguf.sweep LLAMA_CPP_SOURCE [--quick | --mixed SEED] [CASE ...]

A CASE may be a pattern, such as 'qwen*'. The matrices have values that Q8_0 holds exactly, so the
file of floats and the quantized one must both give the original's logits. The first is read into
Transformers' model, and the second runs on two stages. `--quick` reads both the first way, which
compiles no kernel, and records nothing. `--mixed` records nothing either: it widens each model to
suit every type, and checks it with a random type for each matrix.
"""

import argparse
import json
import re
import shutil
import tempfile
import traceback
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from cluster.checkpoint.gguf.names import GGUF_INDEX
from cluster.checkpoint.source import ModelSource
from cluster.model.hf.families import read_family
from tests.parity.gguf import cases, mixes
from tests.parity.gguf.converter import converter, tokenizer
from tests.parity.gguf.edited import rewritten
from tests.parity.gguf.samples import FOLDER, mtp_guess, read_into_transformers, two_stages
from tests.support import tiny
from tests.support.in_process import PROMPTS
from tests.support.tiny_configs import settings_for

# Each value, for every setting of these names that a type has. A row is whole blocks of 32. Sizes
# differ from each other, and the rest from any default, so that no mistake is without effect.
_SETTINGS = {
    64: "hidden_size n_embd d_model",
    96: "intermediate_size ffn_dim dense_intermediate_size intermediate_size_mlp",
    32: "moe_intermediate_size kv_lora_rank",
    160: "shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size",
    16: "head_dim",
    320: "vocab_size",  # Some families' tokenizers add tokens.
    2: "num_hidden_layers n_layer",
    1 / 64: "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon",
}
_BY_NAME = {name: value for value, names in _SETTINGS.items() for name in names.split()}
# How many times larger `--mixed` makes each.
_WIDER = {
    4: "hidden_size n_embd d_model head_dim global_head_dim linear_value_head_dim"
    " mamba_d_head mamba_head_dim mamba_d_ssm",
    8: f"{_SETTINGS[96]} {_SETTINGS[32]} {_SETTINGS[160]} q_lora_rank moe_latent_size",
}
_TIMES = {name: times for times, names in _WIDER.items() for name in names.split()}
_THETA = 300.0
_MXFP4 = "gpt_oss", "deepseek_v4"  # The converter stores their experts so.


def _settings(model_type, own):
    usual = settings_for(model_type)
    default = transformers.CONFIG_MAPPING[model_type]()
    if "text_config" in usual:
        text = own.get("text_config", {})
        kind = text.get("model_type", usual["text_config"]["model_type"])
        return usual | own | {"text_config": _settings(kind, text) | {"model_type": kind}}
    known = usual.keys() | {name for name in vars(default) if "_eps" in name}
    settings = usual | {name: _BY_NAME[name] for name in known & _BY_NAME.keys()}
    settings |= {k: v for k, v in own.items() if k in usual or (k, v) not in cases.FEW.items()}
    for name in usual.keys() - own.keys():
        if name.endswith(("layer_types", "block_type")) and "num_hidden_layers" in settings:
            settings[name] = (usual[name] * 4)[: settings["num_hidden_layers"]]
    rope = getattr(default, "rope_parameters", None) or {}
    if "rope_theta" in rope:
        stated = settings.get("rope_parameters", {"rope_type": "default"})
        settings["rope_parameters"] = {"rope_theta": _THETA} | stated
    return settings


def _widened(settings):
    wide = {k: v * _TIMES[k] for k, v in settings.items() if k in _TIMES and type(v) is int}
    wide |= {k: v / 4 for k, v in settings.items() if k == "partial_rotary_factor"}
    return settings | wide | {k: _widened(v) for k, v in settings.items() if k == "text_config"}


def save_original(case, folder, change=dict):
    """The original's folder, and a copy of it for the converter. `change` takes its settings."""
    settings = change(_settings(case.model_type, case.settings))
    config = AutoConfig.for_model(case.model_type, **settings)
    original, published = Path(tiny.save_config(folder / "original", config)), folder / "published"
    tokenizer().save_pretrained(original)
    tensors = load_file(original / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and tensor.is_floating_point() and "A_log" not in name:
            unit = 1 / 8 if config.model_type in _MXFP4 and ".experts." in name else 127 / 1024
            tensors[name] = (tensor / unit).round().clamp(-1, 1) * unit
    save_file(tensors, original / "model.safetensors", {"format": "pt"})
    shutil.copytree(original, published)
    if case.tensors:
        case.tensors(tensors)
        save_file(tensors, published / "model.safetensors", {"format": "pt"})
    stated = json.loads((original / "config.json").read_text()) | case.published
    stated = {k: v for k, v in stated.items() if v is not None or k not in case.published}
    (published / "config.json").write_text(json.dumps(stated))
    return str(original), published


def _differences(ours, theirs):
    """Where to look for a fault."""
    stated, right = ours.config.to_dict(), theirs.config.get_text_config().to_dict()
    keys = (key for key in right if not re.search("_token_id|^_|architectures|dtype", key))
    found = [f"{k}: {stated.get(k)} for {right[k]}" for k in keys if stated.get(k) != right[k]]
    tensors = {k.replace("language_model.", ""): v for k, v in theirs.state_dict().items()}
    for name, tensor in ours.state_dict().items():
        other = tensors.get(name, tensor)
        if other.shape != tensor.shape or not torch.allclose(tensor, other, atol=1e-5):
            found.append(name)
    return "; ".join(found)


@torch.inference_mode()
def _compare(path, original):
    model, prompt = read_into_transformers(path), max(PROMPTS, key=len)
    right, rows = tiny.oracle_logits(original, prompt), torch.arange(len(prompt))
    ours = model(input_ids=torch.tensor([prompt]), use_cache=False, logits_to_keep=rows).logits[0]
    assert np.ptp(right.numpy(), axis=1).min() > 0.1, "the logits are too flat to show a fault"
    error = float((ours - right).abs().max())
    assert error < 1e-3, f"{path.name} is off by {error:.2g}: " + _differences(
        model, tiny.oracle(original)
    )


def judge(name, case, convert, folder, is_quick):
    """The architecture and the model type of the record that read it rightly."""
    original, published = save_original(case, folder)
    for kind in ("f32", "q8_0"):
        path = folder / f"{kind}.gguf"
        convert(published, f"--outtype={kind}", f"--outfile={path}", *case.flags)
        if case.keys or case.older:
            path = rewritten(path, folder / f"older-{kind}.gguf", case.keys, case.older)
        if kind == "f32" or is_quick:
            _compare(path, original)
    if not is_quick:
        right = np.stack([tiny.oracle_logits(original, prompt)[-1] for prompt in PROMPTS])
        ours = np.stack([logits[0] for _, logits in two_stages(path).greedy(PROMPTS, 1)])
        assert (error := np.abs(ours - right).max()) < 1e-3, f"stages are off by {error:.2g}"
        if "eh_proj" in (ModelSource.find(str(path)).folder() / GGUF_INDEX).read_text():
            assert mtp_guess(path) == pytest.approx(mtp_guess(published), abs=1e-3), "MTP differs"
        if case.is_kept:
            shutil.copy(path, FOLDER / f"{name}.gguf")
            np.save(FOLDER / name, right)
    described = ModelSource.find(str(path)).folder()
    architecture = json.loads((described / GGUF_INDEX).read_text())["architecture"]
    return architecture, read_family(described).config.model_type


def judge_mixed(case, convert, folder, seed):
    _, published = save_original(case, folder, _widened)
    convert(published, "--outtype=f32", f"--outfile={(path := folder / 'f32.gguf')}", *case.flags)
    if case.keys or case.older:
        path = rewritten(path, folder / "older.gguf", case.keys, case.older)
    mixes.check(*mixes.mixed(path, folder, mixes.at_random(seed)), most=1.1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--mixed", metavar="SEED")
    parser.add_argument("--keep", type=Path, help="leave each case's files in this folder")
    given, failures = parser.parse_intermixed_args(), 0
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with converter(given.source) as convert, tempfile.TemporaryDirectory() as scratch:
        for path, own in cases.kinds().items():
            passed = cases.passed(path)
            for name in (n for n in own if any(fnmatch(n, one) for one in given.patterns)):
                shutil.rmtree(folder := Path(given.keep or scratch, name), ignore_errors=True)
                folder.mkdir(parents=True)
                try:
                    if given.mixed:
                        judge_mixed(own[name], convert, folder, given.mixed + name)
                    else:
                        passed[name] = judge(name, own[name], convert, folder, given.quick)
                    print(name, "passed", flush=True)
                except Exception as error:
                    passed.pop(name, None)
                    failures += 1
                    print(name, "FAILED:", repr(error), flush=True)
                    if given.keep:
                        (folder / "error.txt").write_text(traceback.format_exc())
                if not (given.quick or given.mixed):
                    rows = (" ".join([n, *passed[n]]) for n in sorted(own.keys() & passed))
                    path.write_text("".join(f"{row}\n" for row in rows))
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
