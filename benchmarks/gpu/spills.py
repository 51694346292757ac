"""Compile the kernels for real GPUs, and print their registers and spills as JSON.

It needs no GPU. The product's own code launches each kernel at published sizes, on tensors that
have no memory, so Triton specialises it just as it would in a step.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.launches import Launch, intercepted
from cluster.cache_spec import CacheSpec
from cluster.checkpoint.gguf.blocks import TYPES
from cluster.checkpoint.rounding import SCHEMES
from cluster.codecs.floats import E2M1, E4M3, E5M2
from cluster.codecs.integers import INT4, INT8
from cluster.kernels.gpu import block
from cluster.kernels.gpu.attention import DeviceCache, index_scores
from cluster.kernels.gpu.experts import DeviceExperts
from cluster.kernels.gpu.layout import PackedLayout
from cluster.kernels.gpu.matmul import DeviceMatrix
from cluster.kernels.gpu.quantized import DeviceQuantizedMatrix
from cluster.kernels.gpu.router import Routing, choose_experts
from cluster.kernels.pages import Pages, Selection, Tables
from cluster.messages import AttentionShape, Chunk, blocks_for
from cluster.quantization import Scheme

ARCHITECTURES = 80, 86, 89, 90, 120
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
META = torch.device("meta")
empty = partial(torch.empty, device=META)


def attention(
    shape: AttentionShape,
    dtype: torch.dtype = BF16,
    sinks: bool = False,
    kv_dtype: torch.dtype | None = None,
) -> None:
    cache = DeviceCache(
        shape, 64, kv_dtype or dtype, META, empty(shape.heads, dtype=dtype) if sinks else None
    )
    table = [0] * blocks_for(32_000)
    packed = PackedLayout([Chunk([0] * 64, 0, table, None), Chunk([0], 31_999, table, None)])
    query = empty(65, shape.heads, shape.head_size, dtype=dtype)
    cache.attend_stored(packed.over(packed.values.to(META)), query)


def sparse_attention(shape: AttentionShape, stride: int) -> None:
    cache, integers = DeviceCache(shape, 64, BF16, META), partial(empty, dtype=torch.int64)
    for tokens in 64, 2048:
        query = empty(tokens, shape.heads, shape.head_size, dtype=BF16)
        cache.attend_selected(query, Selection(integers(tokens, 2048), integers(tokens)))
    keys = Pages.empty(CacheSpec("index", 1, 128, stride=stride), 64, BF16, META)
    query, tables = empty(64, 64, 128, dtype=BF16), Tables(integers(1024), integers(64), 32_768)
    index_scores(query, query[..., 0], keys, tables, integers(64))


def fused_block(hidden: int, shape: AttentionShape, head_norms: bool) -> None:
    rows, size = partial(empty, 64, dtype=BF16), shape.head_size
    norm, head_norm = (block.RmsNorm(empty(n, dtype=BF16), 1e-6) for n in (hidden, size))
    block.add_and_normalise(rows(hidden), rows(hidden), norm)
    widths = [n * size for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
    block.rotate_and_store(
        rows(sum(widths)).split(widths, 1),
        (head_norm, head_norm) if head_norms else None,
        block.Rotation(rows(size), rows(size), size),
        DeviceCache(shape, 64, BF16, META),
        empty(64, dtype=torch.int64),
    )
    block.silu_and_multiply(*rows(8 * hidden).chunk(2, 1))


def matmul(scheme: Scheme, dtype: torch.dtype = BF16) -> None:
    matrix = DeviceQuantizedMatrix(6144, 4096, scheme, dtype, META)
    for rows in 1, 64, 2048:
        matrix.multiply(empty(rows, 4096, dtype=dtype))


def experts(scheme: Scheme | None, dtype: torch.dtype = BF16, biased: bool = False) -> None:
    stack = DeviceExperts(128, empty(128, 1536, dtype=dtype) if biased else None)
    if scheme:
        stack.write(0, DeviceQuantizedMatrix(1536, 2048, scheme, dtype, META), None)
    else:
        stack.write(0, DeviceMatrix(1536, 2048, dtype, META), None)
    for tokens in 1, 2048:
        routes = stack.route(empty(tokens, 8, dtype=torch.int64))
        rows = stack.multiply(empty(tokens, 2048, dtype=dtype), routes)
        stack.combine(rows, empty(tokens, 8, dtype=dtype))
    choose_experts(empty(64, 128, dtype=dtype), Routing(8), dtype)


_LLAMA, _QWEN = AttentionShape(32, 8, 128, 0.1), AttentionShape(32, 4, 128, 0.1)
_GGUF_TYPES = "Q4_1", "Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ3_S", "IQ1_M", "NVFP4"
_OTHER_SCHEMES = {
    "int8": (SCHEMES["int8"], BF16),
    "int8 by column": (Scheme(INT8, 1 << 20, FP32), FP16),
    "AWQ": (Scheme(INT4, 128, FP16, has_zeros=True), FP16),
    "GPTQ in groups of 32": (Scheme(INT4, 32, FP16, has_zeros=True), BF16),
    "int4 in groups of 16": (Scheme(INT4, 16, FP32, has_zeros=True), BF16),
    "int4 in groups of 24": (Scheme(INT4, 24, FP32, has_zeros=True), BF16),
    "FP8 e4m3": (Scheme(E4M3, 128, FP32), BF16),
    "FP8 e5m2": (Scheme(E5M2, 64, FP16), FP16),
    "MXFP4": (Scheme(E2M1, 32, BF16), BF16),
    **{name: (TYPES[name].scheme, BF16) for name in _GGUF_TYPES},
    "NVFP4 with a scale": (TYPES["NVFP4"].scheme._replace(has_gains=True), BF16),
    "NVFP4 of safetensors": (Scheme(E2M1, 16, BF16, has_gains=True), BF16),
}
# What Llama 3.1 8B and Qwen3-30B-A3B launch, in bfloat16 and int4.
USUAL: dict[str, Callable[[], None]] = {
    "matmul, int4": partial(matmul, SCHEMES["int4"]),
    "experts, int4": partial(experts, SCHEMES["int4"]),
    "experts, bfloat16": partial(experts, None),
    "attention, Llama": partial(attention, _LLAMA),
    "attention, Qwen": partial(attention, _QWEN),
    "block, Llama": partial(fused_block, 4096, _LLAMA, False),
    "block, Qwen": partial(fused_block, 2048, _QWEN, True),
}
CASES = USUAL | {
    "attention, gpt-oss": partial(attention, AttentionShape(64, 8, 64, 0.1, 128), sinks=True),
    "attention, Gemma": partial(attention, AttentionShape(16, 8, 256, 0.1, 4096, 50.0)),
    "attention, int8 KV": partial(attention, _LLAMA, kv_dtype=torch.int8),
    "attention, Llama 4": partial(
        attention, AttentionShape(40, 8, 128, 0.1, 8192, is_chunked=True)
    ),
    "attention, latent": partial(attention, AttentionShape(128, 1, 576, 0.1, latent=512)),
    "attention, sparse": partial(sparse_attention, AttentionShape(128, 1, 576, 0.1, latent=512), 1),
    "attention, heads of 80": partial(attention, AttentionShape(9, 3, 80, 0.1), FP16),
    "attention, no groups": partial(attention, AttentionShape(32, 32, 128, 0.1), FP16),
    "block, Llama 405B": partial(fused_block, 16_384, AttentionShape(128, 8, 128, 0.1), False),
    "router, DeepSeek": partial(
        choose_experts, empty(64, 256), Routing(8, True, True, 2.5, empty(256), 8, 4), FP32
    ),
    "experts, float16": partial(experts, None, FP16, biased=True),
    **{f"matmul, {name}": partial(matmul, *form) for name, form in _OTHER_SCHEMES.items()},
    **{f"experts, {name}": partial(experts, *form) for name, form in _OTHER_SCHEMES.items()},
}
# Slow by design, so they need only compile and fit.
EXTRAS = {
    "attention, float32": partial(attention, _LLAMA, FP32),
    "matmul, float32": partial(matmul, SCHEMES["int4"], FP32),
    "experts, float32": partial(experts, None, FP32),
}


def compile_case(case: str, architecture: int) -> list[dict[str, Any]]:
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    launches = list[Launch]()
    with intercepted(launches.append):
        (CASES | EXTRAS)[case]()
    kernels = {launch.run(only_compile=True): launch.name for launch in launches}
    return [
        {"case": case, "kernel": name, "architecture": architecture} | describe(kernel)
        for kernel, name in kernels.items()
    ]


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "overlapped_loads": "cp.async" in kernel.asm["ptx"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(USUAL), help="names, or all")
    parser.add_argument("--architectures", type=int, nargs="+", default=ARCHITECTURES)
    given = parser.parse_args()
    cases = list(CASES) if given.cases == ["all"] else given.cases
    pairs = [(case, architecture) for case in cases for architecture in given.architectures]
    with ProcessPoolExecutor(min(len(pairs), os.cpu_count() or 1)) as processes:
        results = processes.map(compile_case, *zip(*pairs, strict=True))
        print(json.dumps([kernel for kernels in results for kernel in kernels], indent=1))


if __name__ == "__main__":
    main()
