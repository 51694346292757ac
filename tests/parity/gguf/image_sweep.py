"""Convert tiny models that take images, and compare a chat's answer with Transformers' own.

    python -m tests.parity.gguf.image_sweep LLAMA_CPP_SOURCE [CASE ...]

As in `sweep.py`, both the files of floats and those in Q8_0 must give the original's logprobs.
"""

import json
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import transformers
from safetensors.torch import load_file, save_file

from cluster.checkpoint.gguf.names import GGUF_INDEX, MMPROJ_FOLDER
from cluster.checkpoint.source import ModelSource
from cluster.model.hf.families import read_family
from tests.parity.gguf import cases
from tests.parity.gguf.converter import converter, tokenizer
from tests.parity.gguf.edited import rewritten
from tests.parity.gguf.image_cases import CASES
from tests.parity.gguf.sweep import save_original
from tests.parity.gguf.test_mmproj import FOLDER, PARTS, PASSED, assert_answers
from tests.support import multimodal

_COLOURS = {"image_mean": [0.25, 0.5, 0.625], "image_std": [0.375, 0.25, 0.5]}


def _save(case, folder):
    original, published = map(Path, save_original(case.model, folder))
    core = tokenizer().backend_tokenizer
    own = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", extra_special_tokens=dict(case.tokens)
    )
    own.chat_template = multimodal.TEMPLATE.replace("IMAGE", case.written)
    for one in original, published:
        own.save_pretrained(one)
        (one / "preprocessor_config.json").write_text(json.dumps(case.processor | _COLOURS))
        (one / "processor_config.json").write_text(json.dumps(case.options))
        if case.weights:
            case.weights(tensors := load_file(one / "model.safetensors"))
            save_file(tensors, one / "model.safetensors", {"format": "pt"})
    return str(original), published


def judge(name, case, convert, scratch):
    """The projector and the type of language model that were read rightly."""
    original, published = _save(case, scratch)
    expected = multimodal.oracle(original, PARTS, 4)
    for kind in ("f32", "q8_0"):
        (folder := scratch / kind).mkdir()
        model, mmproj = folder / "model.gguf", folder / "mmproj.gguf"
        convert(published, f"--outtype={kind}", f"--outfile={model}", *case.model.flags)
        convert(published, f"--outtype={kind}", f"--outfile={scratch / kind}.gguf", "--mmproj")
        rewritten(scratch / f"{kind}.gguf", mmproj, case.keys, case.older)
        assert_answers(model, expected)
    if case.is_kept:
        (folder / "answer.json").write_text(json.dumps(expected))
        shutil.copytree(folder, FOLDER / name, dirs_exist_ok=True)
    described = ModelSource.find(str(model)).folder()
    projector = json.loads((described / MMPROJ_FOLDER / GGUF_INDEX).read_text())["architecture"]
    return projector, read_family(described).config.model_type


def main(source, *patterns):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = cases.passed(PASSED)
    with converter(source) as convert, tempfile.TemporaryDirectory() as scratch:
        for name in (n for n in CASES if any(fnmatch(n, one) for one in patterns or "*")):
            passed.pop(name, None)
            try:
                passed[name] = judge(name, CASES[name], convert, Path(scratch, name))
                print(name, "passed", flush=True)
            except Exception as error:
                print(name, "FAILED:", repr(error), flush=True)
    PASSED.write_text("".join(f"{n} {' '.join(passed[n])}\n" for n in CASES if n in passed))
    return not passed.keys() >= CASES.keys()


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
