"""Some files give the experts' gates one type and their ups another."""

import gguf
import numpy as np
import pytest
import torch

from tests.parity.gguf.edited import keys_of, write
from tests.parity.gguf.samples import sample
from tests.parity.quantized.sizes import assert_planned_bytes
from tests.support.in_process import PROMPTS, Chain, steps_of

Type = gguf.GGMLQuantizationType


def retyped(path, gate, up, as_floats=False):
    """A sample, in floats but for its gates and ups."""
    tensors = []
    for tensor in gguf.GGUFReader(sample("experts")).tensors:
        kind = {"ffn_gate_exps": gate, "ffn_up_exps": up}.get(tensor.name.split(".")[-2], Type.F16)
        kind = kind if len(tensor.shape) > 1 and tensor.name.endswith("weight") else Type.F32
        data = gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind)
        if as_floats:
            data, kind = gguf.dequantize(data, kind), Type.F32
        tensors.append(tensor._replace(data=data, tensor_type=kind))
    return str(write(path, keys_of("experts"), tensors))


@pytest.mark.parametrize(("gate", "up"), [(Type.Q4_0, Type.Q8_0), (Type.F16, Type.Q8_0)])
def test_they_give_what_the_same_weights_give_as_floats(tmp_path, gate, up):
    path, layers = retyped(tmp_path / "a.gguf", gate, up), (0, 2)
    plain = Chain(retyped(tmp_path / "b.gguf", gate, up, as_floats=True), layers)
    right = np.array([logits for _, logits in plain.greedy(PROMPTS, 1)])
    for fuse in True, False:
        chain = Chain(path, layers, threads=2, fuse=fuse)
        assert ("FusedStep" in steps_of(*chain.stages)) == fuse
        ours = np.array([logits for _, logits in chain.greedy(PROMPTS, 1)])
        assert np.abs(ours - right).max() < 1e-4 * np.ptp(right)
    assert_planned_bytes(path, chain)
    # One block alone, since rounding could change the choices of a later one's router.
    rounding = Chain(path, layers, activations="int8")
    assert steps_of(*rounding.stages) == {"FusedStep"}
    blocks = [one.stages[0]._traced_model.layers[0].mlp for one in (rounding, plain)]
    x = torch.randn(1, 40, blocks[0].forward.size, generator=torch.Generator().manual_seed(0))
    ours, right = (block(x) for block in blocks)
    assert 1e-4 < ((ours - right).norm(dim=-1) / right.norm(dim=-1)).max() < 0.03
