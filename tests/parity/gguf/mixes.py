"""Give each matrix of a file a type of its own, as a dynamic quantization does, and check it."""

import random
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from cluster.checkpoint.gguf.blocks import FLOATS, TYPES
from cluster.checkpoint.gguf.names import GGUF_INDEX
from tests.parity.gguf.edited import folder_of, read, write
from tests.parity.gguf.samples import mtp_guess, random_blocks, read_into_transformers, two_stages
from tests.parity.quantized.sizes import planned_bytes
from tests.support.in_process import PROMPTS

Type = gguf.GGMLQuantizationType
_NEVER_QUANTIZED = re.compile(r"norm|conv|tid2eid|altup|laurel|position_embd")
_QUANTIZERS_KEYS = {
    "general.quantized_by": "Someone", "general.file_type": 24, "quantize.imatrix.file": "a.dat",
    "quantize.imatrix.entries_count": 7, "quantize.imatrix.chunks_count": 9,
}  # fmt: skip


def at_random(seed, types=(*TYPES, *FLOATS)):
    """Chooses among the types whose blocks divide a tensor's rows."""
    draw = random.Random(seed)
    return lambda _, depth: draw.choice([t for t in types if not depth % _block(t)])


def _block(kind):
    return gguf.GGML_QUANT_SIZES[Type[kind]][0]


def _stored(values, kind, seed):
    """`gguf` cannot quantize to most types, so they get random blocks of the values' size."""
    if kind in (*FLOATS, "Q8_0", "MXFP4"):
        return gguf.quantize(values, Type[kind])
    shape = values.size // values.shape[-1], values.shape[-1]
    spread = gguf.dequantize(random_blocks(kind, 4, shape[1]), Type[kind]).std()
    blocks = random_blocks(kind, *shape, seed, 0.01 * values.std() / spread)
    return blocks.reshape(*values.shape[:-1], -1)


def mixed(source, folder, choose):
    """A file in three parts, of which the first has no tensors, and the same weights in float32."""
    (keys, tensors), packed, plain = read(source), [], []

    def add(to, name, data, kind=Type.F32):
        to.append(SimpleNamespace(name=name, data=data, tensor_type=kind))

    for seed, (name, kind, *_, data, _) in enumerate(tensors):
        values = data if kind == Type.I32 else gguf.dequantize(data, kind)
        if values.ndim > 1 and name.endswith(".weight") and not _NEVER_QUANTIZED.search(name):
            kind = Type[choose(name, values.shape[-1])]
            data, spread = _stored(values, kind.name, seed), values.std()
            values, scale = gguf.dequantize(data, kind), name.replace(".weight", ".scale")
            if kind == Type.NVFP4 and all(tensor.name != scale for tensor in tensors):
                gains = np.random.default_rng(seed).uniform(0.5, 1.5, (*values.shape[:-2], 1, 1))
                values = values * (gains := (gains * spread / values.std()).astype(np.float32))
                add(packed, scale, gains.flatten())
                add(packed, name.replace(".weight", ".input_scale"), 3 * gains.flatten())
        add(packed, name, data, kind)
        add(plain, name, values, kind if kind == Type.I32 else Type.F32)
    paths = [folder / f"mixed-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for index, own in enumerate([[], packed[::2], packed[1::2]]):
        split = {"split.no": index, "split.count": 3, "split.tensors.count": len(packed)}
        write(paths[index], split if index else keys | _QUANTIZERS_KEYS | split, own)
    return paths[0], write(folder / "plain.gguf", keys, plain)


def check(path, plain, most):
    """It may take `most` times the file's bytes."""
    with torch.inference_mode():
        model = read_into_transformers(plain)
        options = {"use_cache": False, "logits_to_keep": torch.tensor([-1])}
        outputs = (model(input_ids=torch.tensor([one]), **options) for one in PROMPTS)
        right = np.stack([output.logits[0, -1].numpy() for output in outputs])
    chain, floats = two_stages(path), two_stages(plain)
    ours = np.stack([logits[0] for _, logits in chain.greedy(PROMPTS, 1)])
    assert (error := np.abs(ours - right).max() / np.ptp(right)) < 2e-4, f"it is off by {error:.2g}"
    assert _fused(chain) == _fused(floats)

    held = [stage.weight_bytes for stage in chain.stages]
    planned = planned_bytes(str(path), chain.ranges)
    assert planned == pytest.approx(held, rel=0.005), f"{planned} bytes planned, and {held} held"
    [whole] = planned_bytes(str(path), [(0, chain.ranges[-1][1])])
    assert (times := whole / _stored_bytes(path)) <= most, f"it takes {times:.2f} times its bytes"

    rounding = two_stages(path, activations="int8")
    assert _fused(rounding) == _fused(floats)
    ours = np.stack([logits[0] for _, logits in rounding.greedy(PROMPTS, 1)])
    # The best prompt, since rounding may change a router's choice.
    error = (np.linalg.norm(ours - right, axis=1) / np.linalg.norm(right, axis=1)).min()
    assert error < 0.1, f"with rounded activations it is off by {error:.2g}"
    if "eh_proj" in (folder_of(path) / GGUF_INDEX).read_text():
        assert mtp_guess(path) == pytest.approx(mtp_guess(plain), abs=1e-3), "MTP differs"


def _fused(chain):
    return [stage.compiler.fused for stage in chain.stages]


def _stored_bytes(path):
    """Routers and an older file's keys, which are held in float32, count as that."""
    tensors = (one for part in path.parent.glob("mixed-*.gguf") for one in read(part)[1])
    return sum(
        4 * one.n_elements if re.search("gate_inp|attn_kv_b", one.name) else one.n_bytes
        for one in tensors
    )
