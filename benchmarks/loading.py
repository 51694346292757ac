"""Peak memory while loading one layer of DeepSeek-R1's size: `python -m benchmarks.loading`.

The layer has random FP8 weights under the published names, and takes 11.5 GB of disk and of memory.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.shards import in_new_process
from benchmarks.speed_report import table
from cluster.checkpoint.identity import MODEL_FILE
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.tensor_file import Form, write_tensors
from cluster.kernels.cpu.precompile import ensure_compiled
from cluster.messages import Chunk
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.weightless import own_tensors
from cluster.model.spec import StageSpec
from cluster.model.stage import Stage

BLOCK, LAYER = 128, (1, 2)


def write_layer(folder: Path, experts: int) -> int:
    """Returns its bytes. Transformers' defaults for this type are R1's sizes."""
    config = {
        "model_type": "deepseek_v3", "num_hidden_layers": 3, "first_k_dense_replace": 0,
        "n_routed_experts": experts, "dtype": "bfloat16",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
    }  # fmt: skip
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    forms = {}
    for path, module in TracedModel(folder).modules_of(*LAYER).items():
        for name, tensor in own_tensors(module).items():
            for stored, shape in _as_published(path, name, tuple(tensor.shape)):
                is_fp8 = "proj" in stored
                forms[stored] = Form("F8_E4M3" if is_fp8 else "F32", shape)
                if is_fp8:
                    forms[f"{stored}_scale_inv"] = Form("F32", tuple(-(-n // BLOCK) for n in shape))
    codes = np.random.default_rng(0).integers(0x20, 0x40, 1 << 22, dtype=np.uint8)

    def runs(name: str) -> Iterator[np.ndarray]:
        nbytes, run = forms[name].nbytes, codes
        if forms[name].dtype == "F32":
            run = np.full(len(codes) // 4, 1e-3, np.float32).view(np.uint8)
        return (run[: nbytes - done] for done in range(0, nbytes, len(run)))

    return write_tensors(folder / MODEL_FILE, forms, runs, lambda _: None).nbytes


def _as_published(
    path: str, name: str, shape: tuple[int, ...]
) -> list[tuple[str, tuple[int, ...]]]:
    if len(shape) < 3:
        return [(f"{path}.{name}", shape)]
    kinds = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
    each = shape[1] // len(kinds), shape[2]
    return [(f"{path}.{index}.{kind}.weight", each) for index in range(shape[0]) for kind in kinds]


def trace(folder: Path) -> None:
    """The baseline: the libraries, and the model without weights."""
    TracedModel(folder)


def load_and_step(folder: Path) -> None:
    stage = Stage(StageSpec(ModelSource.find(str(folder)), [LAYER], threads=2))
    stage.warm_up()
    hidden = np.ones((4, 7168), np.float32)
    output = stage.step(LAYER, [Chunk([0] * 4, 0, [0], None)], {"hidden": hidden})
    assert isinstance(output, dict) and np.isfinite(output["hidden"]).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=256, help="a multiple of 16")
    parser.add_argument("--scratch", help="a folder with room for the layer")
    given = parser.parse_args()
    ensure_compiled()
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        write_layer(small := Path(scratch, "small"), 16)
        in_new_process(load_and_step, small)  # So that no kernel is compiled while measuring.
        stored = write_layer(folder := Path(scratch, "layer"), given.experts)
        (idle, _), (peak, seconds) = (in_new_process(s, folder) for s in (trace, load_and_step))
    sizes = (f"{count / 1e9:.2f} GB" for count in (stored, idle, peak - idle))
    row = [*sizes, f"{(peak - idle) / stored:.2f}", f"{seconds:.0f} s"]
    table(["In the checkpoint", "Without weights", "Peak over that", "Ratio", "Time"], [row])


if __name__ == "__main__":
    main()
