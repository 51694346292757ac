"""Compile a set of kernels for real GPUs. Run as a script, with the interpreter off."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cluster.kernels.gpu import attention_kernel, quantized, quantized_kernel
from cluster.messages import AttentionShape
from cluster.quantization import Scheme

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
POINTERS = {BF16: "*bf16", FP16: "*fp16", FP32: "*fp32"}
SCHEMES = [
    Scheme("int4", 128, FP16, has_zeros=True),
    Scheme("e4m3", 128, FP32),
    quantized.canonical_scheme(Scheme("int8", 4096, BF16), 4096),
    Scheme("e2m1", 32, BF16),
    Scheme("e5m2", 64, FP16),
    Scheme("int4", 24, FP32, has_zeros=True),
]


def build(function, architecture, types, fixed, warps=4):
    """Assume, as is usual, that arguments that do not vary with the batch are multiples of 16."""
    types = types | dict.fromkeys(fixed, "constexpr")
    signature = {name: types.get(name, "i32") for name in function.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name in ("columns", "depth")
    }
    source = ASTSource(function, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})


def attention(architecture, dtype, shape, sinks, decoding):
    fixed = attention_kernel.constants(shape, 2, decoding) | {"WIDEN": False}
    fixed |= {} if sinks else {"sinks": None}
    types = dict.fromkeys(("query", "keys", "values", "sinks", "out"), POINTERS[dtype])
    types |= dict.fromkeys(("positions", "tiles", "blocks"), "*i64") | {"scale": "fp32"}
    return build(attention_kernel.paged_attention, architecture, types, fixed)


def compile_quantized(function, architecture, dtype, scheme, tile=quantized.FEW, **ones):
    fixed = quantized.constants(scheme, dtype, tile) | {"WIDTH": quantized.WIDTH} | ones
    fixed |= {} if scheme.has_zeros else {"zeros": None, "bias": None}
    fixed = {name: value for name, value in fixed.items() if name in function.arg_names}
    types = dict.fromkeys(("x", "bias", "out"), POINTERS[dtype])
    types |= {"codes": "*u8", "scales": POINTERS[scheme.scale_dtype], "zeros": "*fp16"}
    types |= {"partials": "*fp32", "ids": "*i64"}
    return build(function, architecture, types, fixed, tile.warps)


def product(*case):
    return compile_quantized(quantized_kernel.multiply, *case)


SETS = {
    "usual": lambda: [
        attention(80, BF16, AttentionShape(32, 8, 128, 0.1), False, False),
        attention(80, FP16, AttentionShape(9, 3, 80, 0.1, window=128, soft_cap=50.0), True, True),
        attention(90, BF16, AttentionShape(8, 4, 256, 0.1, 4096, soft_cap=50.0), True, False),
        attention(90, FP16, AttentionShape(32, 8, 128, 0.1), False, True),
        product(90, BF16, SCHEMES[0]),
        product(80, FP16, SCHEMES[1]),
    ],
    "products": lambda: [
        product(architecture, (BF16, FP16)[(index + tile_index) % 2], scheme, tile)
        for architecture in (80, 90)
        for index, scheme in enumerate(SCHEMES)
        for tile_index, tile in enumerate(quantized.TILES)
    ],
    "others": lambda: [
        product(75, FP16, SCHEMES[1]),
        compile_quantized(quantized_kernel.multiply, 80, BF16, SCHEMES[3], columns=1, depth=1),
        product(80, FP32, SCHEMES[0]),
        product(90, FP32, SCHEMES[2], quantized.MANY),
        product(90, BF16, Scheme("int4", 16, FP32, has_zeros=True), quantized.MANY),
        *(
            compile_quantized(quantized_kernel.add_partials, sm, BF16, SCHEMES[0])
            for sm in (80, 90)
        ),
        *(
            compile_quantized(quantized_kernel.look_up, sm, BF16, one)
            for sm in (80, 90)
            for one in SCHEMES
        ),
    ],
}


def describe(kernel):
    return {
        "architecture": kernel.metadata.target.arch,
        "binary_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "overlapped_loads": "cp.async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps([describe(kernel) for kernel in SETS[sys.argv[1]]()]))
