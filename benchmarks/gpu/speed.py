"""One stage's speed against the card's measured limit, and against Transformers' `generate`."""

import argparse
import gc
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.gpu.models import NAMES, config_of, random_stage, shapes_of
from cluster.kernels.gpu import cuda
from cluster.messages import Chunk, Sampling, blocks_for

_REPEATS = 20  # Launches for each wait, when the limits are measured.
_PROFILED_KERNELS = 16
_MEMORY_SHARE = 0.8  # For 16-bit weights. A model that needs more is timed with fewer layers.


class Workload(NamedTuple):
    name: str
    streams: int
    context: int  # Tokens that each stream has before the step.
    tokens: int  # In the step, for each stream.

    @property
    def blocks(self) -> int:
        return blocks_for(self.context + self.tokens)

    def chunks(self, vocab_size: int) -> list[Chunk]:
        ids = torch.randint(vocab_size, (self.streams, self.tokens)).tolist()
        tables = torch.arange(self.streams * self.blocks).view(self.streams, -1).tolist()
        return [Chunk(i, self.context, t, Sampling()) for i, t in zip(ids, tables, strict=True)]


WORKLOADS = [
    Workload("one stream", 1, 128, 1),
    Workload("64 streams", 64, 512, 1),
    Workload("one stream at 32,000 tokens", 1, 32_000, 1),
    Workload("a prompt of 2,048 tokens", 1, 0, 2048),
    Workload("2,048 more after 30,000", 1, 30_000, 2048),
    Workload("128 more after 30,000", 1, 30_000, 128),
]
TINY_WORKLOADS = [Workload("two streams", 2, 3, 1), Workload("a prompt of 4 tokens", 1, 0, 4)]


class Rates(NamedTuple):
    bytes_per_s: float
    flops: float


def median_seconds(work: Callable[[], object], runs: int) -> float:
    """`work` must wait for the device. Its first run, which compiles, is left out."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure_rates(device: torch.device, dtype: torch.dtype, side: int) -> Rates:
    square = torch.randn(side, side, dtype=dtype, device=device)
    source = square.repeat(8, 1)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], object]) -> float:
        def repeatedly() -> None:
            for _ in range(_REPEATS):
                work()
            cuda.finish(device)

        return median_seconds(repeatedly, 3) / _REPEATS

    return Rates(
        2 * source.nbytes / seconds(partial(target.copy_, source)),
        2 * side**3 / seconds(partial(torch.mm, square, square.T, out=target[:side])),
    )


def least_seconds(config: Any, weight_bytes: int, work: Workload, rates: Rates) -> float:
    """Weights, then KV: each is read once or multiplied, whichever takes longer."""
    sizes = {name: shape.numel() for name, shape in shapes_of(config).items()}
    head, total = sizes["lm_head.weight"], sum(sizes.values())
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense, tokens = total - experts - 2 * head, work.streams * work.tokens
    chosen = config.num_experts_per_tok / config.num_experts if experts else 0
    read = (dense + head + experts * (1 - (1 - chosen) ** tokens)) * weight_bytes / total
    flops = 2 * (tokens * (dense + experts * chosen) + work.streams * head)

    per_token = work.streams * config.num_hidden_layers * config.head_dim
    kv_read = 4 * per_token * config.num_key_value_heads * (work.context + work.tokens)
    pairs = work.tokens * (work.context + (work.tokens + 1) / 2)
    kv_flops = 4 * per_token * config.num_attention_heads * pairs
    return sum(
        max(size / rates.bytes_per_s, count / rates.flops)
        for size, count in ((read, flops), (kv_read, kv_flops))
    )


def report(system: str, work: Workload, seconds: float, least_s: float) -> None:
    rate = work.streams * work.tokens / seconds
    print(
        f"{system}, {work.name}: {1e3 * seconds:,.2f} ms a step, {rate:,.0f} tokens/s, "
        f"{least_s / seconds:.0%} of the limit"
    )


def print_profile(step: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"  {sum(kernel.device_time_total for kernel in kernels) / 1e3:8.2f} ms in kernels")
    for kernel in kernels[:_PROFILED_KERNELS]:
        print(f"  {kernel.device_time_total / 1e3:8.2f} ms {kernel.count:5} x {kernel.key[:80]}")


def time_stagecoach(
    config: Any,
    device: str,
    workloads: list[Workload],
    rates: Rates,
    runs: int,
    profile: bool = False,
    **options: Any,
) -> None:
    blocks = max(work.streams * work.blocks for work in workloads)
    rows = max(work.streams for work in workloads)
    stage = random_stage(config, device, blocks, max_graph_seqs=rows, **options)
    system = f"Stagecoach, {options['quantize'] or options['dtype']}"
    layers = config.num_hidden_layers
    graphs = "with" if stage.compiler.steps != stage.compiler.eager else "WITHOUT"
    print(f"{system}: {len(stage.compiler.fused)} of {layers} layers fused, {graphs} graphs")
    for work in workloads:
        step = partial(stage.step, (0, layers), work.chunks(config.vocab_size), {})
        if errors := {sample.error for sample in step()} - {None}:
            raise RuntimeError(f"{system}, {work.name}: {errors.pop()}")
        least_s = least_seconds(config, stage.weight_bytes, work, rates)
        report(system, work, median_seconds(step, runs), least_s)
        if profile:
            print_profile(step)


def time_transformers(
    config: Any, device: str, workloads: list[Workload], rates: Rates, runs: int, dtype: str
) -> None:
    with cuda.find_device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    weight_bytes = sum(parameter.nbytes for parameter in model.eval().parameters())
    for work in workloads:
        if work.context and work.tokens > 1:  # `generate` takes a prompt whole.
            continue
        shape = work.streams, work.context or work.tokens
        ids = torch.randint(config.vocab_size, shape, device=model.device)
        generate = partial(_token_times, model, ids)
        if work.context:
            seconds = statistics.median(generate(runs + 2)[2:])
        else:
            seconds = median_seconds(partial(generate, 1), min(runs, 2))
        least_s = least_seconds(config, weight_bytes, work, rates)
        report(f"Transformers, {dtype}", work, seconds, least_s)


def _token_times(model: Any, ids: torch.Tensor, count: int) -> list[float]:
    """Each new token's seconds. A streamer is handed the prompt, then each token, on the host."""
    stamps = []

    class Stamper(transformers.generation.BaseStreamer):
        def put(self, _: torch.Tensor) -> None:
            stamps.append(time.perf_counter())

        def end(self) -> None:
            pass

    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "streamer": Stamper()}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return torch.tensor(stamps, dtype=torch.float64).diff().tolist()


def that_fits(kind: str) -> Any:
    config = config_of(kind, tiny=False)
    nbytes = 2 * sum(shape.numel() for shape in shapes_of(config).values())
    share = min(1, _MEMORY_SHARE * torch.cuda.mem_get_info()[0] / nbytes)
    layers = max(1, int(share * config.num_hidden_layers))
    return config_of(kind, tiny=False, num_hidden_layers=layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=NAMES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tiny", action="store_true", help="in Triton's interpreter")
    parser.add_argument("--profile", action="store_true", help="our costliest kernels, and no more")
    given = parser.parse_args()
    if given.tiny:
        config, device, workloads = config_of(given.kind, tiny=True), "interpreter", TINY_WORKLOADS
    else:
        config, device, workloads = that_fits(given.kind), "cuda:0", WORKLOADS
    found, runs = cuda.find_device(device), 1 if given.tiny else 10
    rates = measure_rates(found, getattr(torch, given.dtype), 32 if given.tiny else 8192)
    print(f"Measured: {rates.bytes_per_s / 1e9:,.0f} GB/s and {rates.flops / 1e12:,.0f} TFLOP/s")
    print(f"{NAMES[given.kind]}{', shrunk' * given.tiny}, with {config.num_hidden_layers} layers")
    ours = [partial(time_stagecoach, quantize=q, profile=given.profile) for q in (None, "int4")]
    failures = 0
    for timing in ours if given.profile else [*ours, time_transformers]:
        gc.collect()
        cuda.release_memory(found)
        try:
            timing(config, device, workloads, rates, runs, dtype=given.dtype)
        except Exception:
            failures += 1
            traceback.print_exc()
    sys.exit(failures)


if __name__ == "__main__":
    main()
