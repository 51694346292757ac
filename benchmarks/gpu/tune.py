"""Rank launch configs of the kernels on this GPU: `python -m benchmarks.gpu.tune [FAMILY ...]`.

Every core compiles first. Then one process times each config in a CUDA graph, over enough copies of
the weights or KV that the GPU's cache holds none of them.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.launches import Launch, intercepted
from benchmarks.gpu.speed import Workload
from cluster.checkpoint.rounding import SCHEMES
from cluster.kernels.gpu import attention_kernel, experts, quantized
from cluster.kernels.gpu.attention import DeviceCache
from cluster.kernels.gpu.layout import PackedLayout
from cluster.kernels.gpu.matmul import DeviceMatrix
from cluster.messages import AttentionShape

BF16, GPU = torch.bfloat16, torch.device("cuda:0")
_COLD_BYTES, _MOST_COPIES, _SHOWN = 200 << 20, 12, 12
_MOST_SHARED_BYTES = 99 << 10  # A consumer GPU's limit.
Calls = list[Callable[[], object]]


def copies(nbytes: int) -> range:
    return range(min(_MOST_COPIES, -(-_COLD_BYTES // nbytes)))


def attention(kv_heads: int, streams: int, context: int, tokens: int) -> Calls:
    work, calls = Workload("", streams, context, tokens), Calls()
    packed = PackedLayout(work.chunks(1))
    layout = packed.over(packed.values.to(GPU))
    if tokens == 1:  # As in a graph, which must suit any context.
        layout = layout._replace(longest=40_960)
    query = torch.randn(streams * tokens, 32, 128, dtype=BF16, device=GPU)
    for _ in copies(streams * (context + tokens) * kv_heads * 512 * tokens):
        cache = DeviceCache(
            AttentionShape(32, kv_heads, 128, 0.1), streams * work.blocks, BF16, GPU
        )
        cache.keys.normal_(), cache.values.normal_()
        calls.append(partial(cache.attend_stored, layout, query))
    return calls


def matrix(scheme: str | None, columns: int, depth: int) -> Any:
    if not scheme:
        (made := DeviceMatrix(columns, depth, BF16, GPU)).weight.normal_()
        return made
    made = quantized.DeviceQuantizedMatrix(columns, depth, SCHEMES[scheme], BF16, GPU)
    made.codes.random_(256), made.scales.normal_()
    if made.zeros is not None:
        made.zeros.fill_(8)
    made._arrivals = made._arrivals.new_zeros(1 << 13)  # For any config's programs.
    return made


def matmul(scheme: str, rows: int, columns: int, depth: int) -> Calls:
    x = torch.randn(rows, depth, dtype=BF16, device=GPU)
    return [
        partial(matrix(scheme, columns, depth).multiply, x) for _ in copies(columns * depth // 2)
    ]


def grouped(scheme: str | None, tokens: int, columns: int, depth: int) -> Calls:
    stack, one = experts.DeviceExperts(128, None), matrix(scheme, columns, depth)
    for expert in range(128):
        stack.write(expert, one, None)
    x = torch.randn(tokens, depth, dtype=BF16, device=GPU)
    choices = [torch.rand(tokens, 128, device=GPU).topk(8).indices for _ in copies(tokens << 23)]
    return [lambda chosen=chosen: stack.multiply(x, stack.route(chosen)) for chosen in choices]


class Family(NamedTuple):
    """Kernels that share one config."""

    home: dict[Any, Any]  # Holds the config at `key`.
    key: Any
    cases: list[partial[Calls]]
    configs: list[Any]  # The first is in use.


def family(home: dict[Any, Any], key: Any, cases: list[Any], **tried: tuple[int, ...]) -> Family:
    changes = (dict(zip(tried, each, strict=True)) for each in itertools.product(*tried.values()))
    configs = [home[key], *(home[key]._replace(**change) for change in changes)]
    return Family(home, key, cases, list(dict.fromkeys(configs)))


def _of(make: Callable[..., Calls], *arguments: tuple[Any, ...]) -> list[partial[Calls]]:
    return [partial(make, *each) for each in arguments]


def _dense(*rows: int) -> list[partial[Calls]]:
    sizes = (4096, 4096), (28_672, 4096), (4096, 14_336)
    cases = [("int4", count, *size) for count in rows for size in sizes]
    return _of(matmul, *cases, ("int8", rows[0], *sizes[1]))


def _experts(scheme: str | None, *tokens: int) -> list[partial[Calls]]:
    return _of(
        grouped, *((scheme, n, *size) for n in tokens for size in ((1536, 2048), (2048, 768)))
    )


_DECODES = (8, 1, 128, 1), (8, 64, 512, 1), (8, 1, 32_000, 1), (4, 1, 32_000, 1), (8, 16, 8000, 1)
_CHUNKS = (8, 1, 0, 2048), (8, 1, 30_000, 2048), (4, 1, 30_000, 128), (8, 1, 30_000, 4)
_FLOAT, _QUANTIZED = experts.FLOAT_TILES, experts.QUANTIZED_TILES
FAMILIES = {
    "decode": family(
        vars(attention_kernel), "DECODE", _of(attention, *_DECODES),
        keys=(32, 64, 128), warps=(2, 4), stages=(3, 5), programs=(512, 2048),
        least_split=(128, 256),
    ),
    "prompt": family(
        vars(attention_kernel), "PROMPT", _of(attention, *_CHUNKS),
        rows=(64, 128), keys=(32, 64, 128), warps=(4, 8), stages=(3, 5), programs=(256, 512),
    ),
    "quantized-few": family(
        vars(quantized), "FEW", _dense(1),
        lanes=(32, 64, 128), step=(64, 128, 256), warps=(2, 4), stages=(3, 5), programs=(512, 1024),
    ),
    "quantized-some": family(
        vars(quantized), "SOME", _dense(64, 256),
        lanes=(64, 128), step=(64, 128), warps=(4, 8), stages=(3, 4), programs=(256, 512),
    ),
    "experts-few": family(
        _FLOAT, min(_FLOAT), _experts(None, 1, 64),
        lanes=(16, 32, 64), step=(128, 256), warps=(2, 4), stages=(3, 4),
    ),
    "experts-many": family(
        _FLOAT, max(_FLOAT), _experts(None, 512, 2048),
        lanes=(64, 128, 256), step=(32, 64), warps=(4, 8), stages=(3, 4),
    ),
    "quantized-experts-few": family(
        _QUANTIZED, min(_QUANTIZED), _experts("int4", 1, 64),
        lanes=(16, 32, 64), step=(128, 256), warps=(2, 4),
    ),
    "quantized-experts-many": family(
        _QUANTIZED, max(_QUANTIZED), _experts("int4", 512, 2048),
        lanes=(64, 128), step=(64, 128), warps=(4, 8),
    ),
}  # fmt: skip


@contextlib.contextmanager
def using(family: Family, config: Any) -> Iterator[None]:
    with mock.patch.dict(family.home, {family.key: config}), contextlib.suppress(OutOfResources):
        yield


def compile_share(names: list[str], share: int, shares: int) -> None:
    # The number of programs needs no compilation of its own.
    unlike = {(n, c._replace(programs=0)): (n, c) for n in names for c in FAMILIES[n].configs}
    jobs = list(unlike.values())
    for name, own in itertools.groupby(jobs[share::shares], lambda job: job[0]):
        calls = [case()[0] for case in FAMILIES[name].cases]
        for _, config in own:
            with using(FAMILIES[name], config):
                for call in calls:
                    call()


def microseconds(calls: Calls) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    calls[0]()
    graph.capture_begin()
    for call in calls * 2:
        call()
    graph.capture_end()
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end))
    return 1e3 * statistics.median(times) / (2 * len(calls))


def faults(call: Callable[[], object]) -> str:
    kernels = []
    with intercepted(lambda launch: kernels.append(Launch.run(launch))):
        call()
    spills = any(kernel.n_spills for kernel in kernels)
    return " spills" * spills + " large" * any(
        k.metadata.shared > _MOST_SHARED_BYTES for k in kernels
    )


def rank(name: str) -> None:
    family, rows = FAMILIES[name], {}
    cases = [case() for case in family.cases]
    for config in family.configs:
        with using(family, config):
            rows[config] = [microseconds(calls) for calls in cases], faults(cases[0][0])
    now = family.home[family.key]
    print(f"{name}: {', '.join(now._fields)}; microseconds for {[c.args for c in family.cases]}")
    best = sorted(rows, key=lambda config: math.prod(rows[config][0]))[:_SHOWN]
    for config in dict.fromkeys([now, *best]):
        times = "".join(f"{time:9.1f}" for time in rows[config][0])
        print(f"  {tuple(config)!s:32}{times}{rows[config][1]}{' in use' * (config == now)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    names, cores = parser.parse_args().families or list(FAMILIES), os.cpu_count() or 1
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(partial(compile_share, names, shares=cores), range(cores)))
    print(torch.cuda.get_device_name())
    with torch.cuda.stream(torch.cuda.Stream()):  # The default stream cannot be captured.
        for name in names:
            rank(name)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
