"""Write `samples/`: small matrices that each layout's own library packed and unpacked.

The libraries are too heavy for the tests, so a sample keeps the packed tensors, the config, and a
digest of what the library made of them again. To write some anew, install their library, then:

    python -m tests.parity.quantized.make_samples awq gptq-sym ...

Each file names the version that wrote it. `compressed-reordered` needs compressed-tensors 0.12,
since later versions no longer write that form.
"""

import hashlib
import importlib.util
import json
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).with_name("samples")
# [columns, depth] of a model with a hidden size of 64, 32 KV values and an MLP of 96.
SHAPES = [(64, 64), (32, 64), (96, 64), (64, 96)]
FUSED_SHAPE = 192, 64  # GPT-2's queries, keys and values.


def digest(weight):
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def without_init(*packages):
    """Their `__init__` imports every model that they know, which needs an older Transformers."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def on_a_grid(shape, bits, group, symmetric, reordered=False, least_zero=0):
    """A linear layer that is exactly codes of every value, with its scales, zeros and groups."""
    (columns, depth), half = shape, 2 ** (bits - 1)
    groups = torch.arange(depth, dtype=torch.int32) // (depth if group == -1 else group)
    grid = columns, int(groups[-1]) + 1
    groups = groups[torch.randperm(depth)] if reordered else groups
    scales = ((torch.rand(grid) + 0.5) * 0.2 / half).half().float()
    zeros = torch.full(grid, half) if symmetric else torch.randint(least_zero, 2 * half, grid)
    linear = torch.nn.Linear(depth, columns, bias=False).requires_grad_(False)
    linear.weight[:] = (torch.randint(2 * half, shape) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros.float(), groups


def awq(shape):
    without_init("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = on_a_grid(shape, 4, 32, symmetric=False)
    packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return "autoawq", config | {"zero_point": True}, packed.state_dict(), weight


def auto_gptq(shape, bits=4, group_size=32, sym=False, desc_act=False):
    without_init("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    # It cannot store a zero of 0.
    linear, *terms = on_a_grid(shape, bits, group_size, sym, desc_act, least_zero=1)
    packed = QuantLinear(bits, group_size, shape[1], shape[0], False)
    packed.pack(linear, *terms)
    tensors = packed.half().state_dict()
    weight = packed.float()(torch.eye(shape[1])).T
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return "auto-gptq", config | {"quant_method": "gptq"}, tensors, weight


def gptqmodel(shape, checkpoint_format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    terms = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}
    packed = TorchLinear(
        **terms, in_features=shape[1], out_features=shape[0], bias=False, register_buffers=True
    )
    packed.pack_original(*on_a_grid(shape, 4, 32, symmetric=False))
    weight = packed.dequantize_weight().T
    config = QuantizeConfig(**terms, format=checkpoint_format)
    if checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    stated = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return "gptqmodel", stated, packed.state_dict(), weight


def compressed(shape, form="pack-quantized", **terms):
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import BaseCompressor

    arguments = library.QuantizationArgs(**{"num_bits": 4, "strategy": "group"} | terms)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme},
        format=form,
        ignore=["lm_head"],
        quantization_status="compressed",
    )
    rows, group = terms.get("block_structure", (1, terms.get("group_size", shape[1])))
    grid = (1,) if terms.get("strategy") == "tensor" else (shape[0] // rows, shape[1] // group)
    top = 448 if form == "float-quantized" else 2 ** (arguments.num_bits - 1)
    state = {"weight": (torch.randn(shape) * 0.15).bfloat16()}
    state["weight_scale"] = ((torch.rand(grid) + 0.5) * 0.3 / top).bfloat16()
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(form)
    if "actorder" in terms:
        order = (torch.randperm(shape[1]) // group).int()
        tensors = compressor().compress_weight(*state.values(), arguments, g_idx=order)
        tensors |= {"weight_scale": state["weight_scale"], "weight_g_idx": order}
        weight = compressor().decompress_weight(tensors, arguments)
    else:
        tensors = compressor.compress(state, scheme)
        weight = compressor.decompress(tensors, scheme)["weight"]
    return "compressed-tensors", config.model_dump(mode="json"), tensors, weight


_FP8 = partial(compressed, form="float-quantized", num_bits=8, type="float")
MAKERS = {
    "awq": awq,
    "gptq-sym": partial(auto_gptq, sym=True),
    "gptq-channel": partial(auto_gptq, group_size=-1),
    "gptq-reordered": partial(auto_gptq, group_size=64, desc_act=True),
    "gptq-8": partial(auto_gptq, bits=8, sym=True),
    "gptq-v1": partial(gptqmodel, checkpoint_format="gptq"),
    "gptq-v2": partial(gptqmodel, checkpoint_format="gptq_v2"),
    "compressed-sym": partial(compressed, group_size=32),
    "compressed-asym": partial(compressed, group_size=32, symmetric=False),
    "compressed-channel": partial(compressed, strategy="channel", symmetric=False),
    "compressed-reordered": partial(compressed, group_size=32, actorder="group"),
    "compressed-8": partial(compressed, num_bits=8, group_size=32),
    "compressed-int8": partial(compressed, form="int-quantized", num_bits=8, strategy="channel"),
    "compressed-fp8": partial(_FP8, strategy="tensor"),
    "compressed-fp8-block": partial(_FP8, strategy="block", block_structure=[16, 32]),
}


def write(name):
    torch.manual_seed(0)
    stored, block_hashes = {}, {}
    for shape in SHAPES + [FUSED_SHAPE] * (name == "gptq-sym"):
        library, config, tensors, weight = MAKERS[name](shape)
        stem = "{}x{}".format(*shape)
        stored |= {f"{stem}.{key}": value.contiguous() for key, value in tensors.items()}
        block_hashes[f"{stem}.weight"] = digest(weight)
    notes = {
        "library": f"{library} {version(library)}",
        "config": json.dumps(config),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "digests": json.dumps(block_hashes),
    }
    save_file(stored, FOLDER / f"{name}.safetensors", notes)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        write(wanted)
