"""Compare every model type with Transformers, and write down which can be served.

    python -m tests.support.sweep [TYPE ...]

A TYPE may be a pattern, such as 'qwen*'. Types that are not named keep their present rows.
"""

import re
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from cluster.checkpoint import causal_lm
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError, one_line
from cluster.model.hf import families
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.weight_map import WeightMap
from tests.support import tiny
from tests.support.in_process import assert_right_at_every_cut
from tests.support.tiny_configs import tiny_config

PAGE = Path(__file__).parents[2] / "docs" / "model-types.md"
MARK = "<!-- The sweep writes everything below. -->"
DECODERS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_ROW = re.compile(r"^\| `(\S+)` \| (supported|refused) \| (.*) \|$", re.MULTILINE)


def model_types():
    """Every decoder, and every multimodal type with a language model of its own."""
    types = {*DECODERS, "mistral4"}
    for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if "text_config" in CONFIG_MAPPING[name].sub_configs:
            try:
                found = causal_lm.model_class(CONFIG_MAPPING[name]().text_config)
            except Exception:  # Some have no default.
                continue
            types.update([name] if found else [])
    return sorted(types)


def mechanisms(traced_model):
    layers, shapes = traced_model.describe("auto").layers, list(filter(None, traced_model.shapes))
    specs = list(filter(None, traced_model.attention))
    found = {
        f"multimodal: serves its {traced_model.config.model_type}": (
            traced_model.family.is_multimodal
        ),
        "experts": any(layer.expert_parameters for layer in layers),
        "recurrent state": any(layer.state_bytes for layer in layers),
        "latent attention": any(shape.latent for shape in shapes),
        "sparse attention": any(spec.indexer for spec in specs),
        "compressed context": any(spec.compressor for spec in specs),
        "windows": any(shape.window and not shape.is_chunked for shape in shapes),
        "chunks": any(shape.window and shape.is_chunked for shape in shapes),
        "sinks": any(spec.sinks for spec in specs),
        "shared KV": any(layer.shares_kv for layer in layers),
        "wider boundary": any(layer.extra_inputs for layer in layers),
        "some cuts illegal": not all(layer.can_begin_range for layer in layers),
    }
    return ", ".join(name for name, present in found.items() if present) or "dense"


def judge(model_type, folder):
    """Whether the type is supported, with what it uses or why not."""
    step = "the sweep has no tiny config for it"
    try:
        config = tiny_config(model_type)
        config.save_pretrained(folder)
        step = "it cannot be built without weights"
        try:
            traced_model = TracedModel(folder)
        except ModelError as error:
            if "is not supported: " not in str(error):
                raise error.__cause__ or error from None
            return "refused", str(error).partition("is not supported: ")[2]
        step = "Transformers cannot save and run the sweep's tiny model"
        tiny.save_config(folder, config)
        tiny.oracle_logits(str(folder), [1, 2, 3])
        step = "its published tensors cannot be found"
        weight_map = WeightMap(
            traced_model, Weights(ModelSource.find(str(folder)), lambda *_: None)
        )
        for path, module in traced_model.modules_of(0, len(traced_model.layers)).items():
            for name, parameter in module.named_parameters(path, recurse=False):
                weight_map.find(name, parameter.shape)
        step = "it differs from Transformers"
        assert_right_at_every_cut(
            str(folder), traced_model.cuts, len(traced_model.layers), each_alone=True
        )
    except Exception as error:
        print(f"    {model_type}: {one_line(error)[:300]}", file=sys.stderr)
        return "refused", f"not proven: {step}"
    return "supported", mechanisms(traced_model)


def read_rows():
    return {name: (verdict, why) for name, verdict, why in _ROW.findall(PAGE.read_text())}


def proven(rows):
    """With the language models that Transformers has only inside a supported multimodal type."""
    served = {name: why for name, (verdict, why) in rows.items() if verdict == "supported"}
    inner = re.findall(r"serves its (\w+)", " ".join(served.values()))
    return served.keys() | (set(inner) - rows.keys())


def write(rows):
    supported = sorted(name for name, (verdict, _) in rows.items() if verdict == "supported")
    multimodal = sum(rows[name][1].startswith("multimodal") for name in supported)
    lines = [
        PAGE.read_text().partition(MARK)[0] + MARK,
        "",
        f"Of {len(rows)} types in Transformers {transformers.__version__}, {len(supported)} are "
        f"supported: {len(supported) - multimodal} decoders and {multimodal} multimodal types.",
        "",
        "| Type | Verdict | What it uses, or why it is refused |",
        "|---|---|---|",
        *(f"| `{name}` | {verdict} | {why} |" for name, (verdict, why) in sorted(rows.items())),
    ]
    PAGE.write_text("\n".join(lines) + "\n")
    families.PROVEN_FILE.write_text("\n".join(sorted(proven(rows))) + "\n")


def main(patterns):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    types = model_types()
    rows = {name: row for name, row in read_rows().items() if name in types}
    for name in types:
        if any(fnmatch(name, pattern) for pattern in patterns):
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.object(families, "check_proven"),
            ):
                rows[name] = judge(name, Path(folder))
            print(name, *rows[name], sep=": ", flush=True)
            write(rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
