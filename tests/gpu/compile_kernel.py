"""Compile the attention kernel for real GPUs. Run as a script, away from the interpreter."""

import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cluster.kernels.gpu.attention_kernel import constants, paged_attention
from cluster.messages import AttentionShape

# Architecture, type, shape, sinks and whether the batch is all decodes.
CASES = [
    (80, "bf16", AttentionShape(32, 8, 128, 0.1), False, False),
    (80, "fp16", AttentionShape(9, 3, 80, 0.1, window=128, soft_cap=50.0), True, True),
    (90, "bf16", AttentionShape(8, 4, 256, 0.1, window=4096, soft_cap=50.0), True, False),
    (90, "fp16", AttentionShape(32, 8, 128, 0.1), False, True),
]


def compile_case(architecture, kind, shape, sinks, decoding):
    fixed = constants(shape, 2, decoding) | {"WIDEN": False} | ({} if sinks else {"sinks": None})
    types = dict.fromkeys(("query", "keys", "values", "sinks", "out"), f"*{kind}")
    types |= dict.fromkeys(("positions", "tiles", "blocks"), "*i64") | {"scale": "fp32"}
    types |= dict.fromkeys(fixed, "constexpr")
    signature = {name: types[name] for name in paged_attention.arg_names}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(signature)
        if signature[name].startswith("*")
    }
    source = ASTSource(paged_attention, signature, fixed, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    return {
        "architecture": architecture,
        "binary_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "overlapped_loads": "cp.async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps([compile_case(*case) for case in CASES]))
