"""Run the GPU tests, then time one stage and the quantized products. Needs no Ray or download.

python -m benchmarks.gpu [--skip-tests] [--dtype float16]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from cluster.checkpoint.source import ModelSource
from cluster.engine.request import Request
from cluster.engine.scheduler import Scheduler
from cluster.kernels.gpu import cuda
from cluster.messages import BatchResult, Sample, Sampling, blocks_for
from cluster.model.backends.base import Backend, Product
from cluster.model.backends.factory import open_backend
from cluster.model.stage import Stage
from cluster.quantization import QuantizedWeight, Scheme

Prompts = list[list[int]]


class Workload(NamedTuple):
    config: dict[str, Any]  # A Llama config.
    batches: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    repeats: int


# The shape of Llama 3.2 1B.
FULL = Workload(
    {
        "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 8192, "tie_word_embeddings": True,
    },
    batches=(1, 8, 64), prompt_tokens=512, new_tokens=64, repeats=3,
)  # fmt: skip
_STEP_TOKENS = 4096


class Row(NamedTuple):
    system: str
    batch: int
    prompt_s: float  # Time to generate one token for every prompt.
    total_s: float  # Time to generate all the new tokens.
    logprob_error: float | None  # The largest difference from Transformers' logprobs.


class Products(NamedTuple):
    shapes: tuple[tuple[int, int], ...]  # Columns and depth.
    rows: tuple[int, ...]
    schemes: dict[str, Scheme]
    weights: int  # Cycle through matrices with this many weights in all, to defeat the caches.
    repeats: int


# The projections of Llama 3.1 8B.
PRODUCTS = Products(
    shapes=((4096, 4096), (14336, 4096), (4096, 14336)),
    rows=(1, 16, 64, 2048),
    schemes={
        "int8, by column": Scheme("int8", 1 << 20, torch.float16),
        "e4m3, groups of 128": Scheme("e4m3", 128, torch.float32),
        "int4 with zeros, groups of 128": Scheme("int4", 128, torch.float16, has_zeros=True),
        "e2m1, groups of 32": Scheme("e2m1", 32, torch.bfloat16),
    },
    weights=1 << 30,
    repeats=5,
)


class ProductRow(NamedTuple):
    weights: str
    shape: tuple[int, int]
    rows: int
    nbytes: int
    ours_s: float
    torch_s: float  # torch's time with the same weights in 16 bits.
    error: float  # The largest difference between the two, relative to the largest result.


def run_tests() -> int:
    """Run without plugins or `conftest.py` files, which may need Ray or other absent packages."""
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "tests/gpu"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode


def measure(workload: Workload, device: str, dtype: str) -> Iterator[Row]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **workload.config)
    with torch.device("cpu" if device == "interpreter" else device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.eval()
    layers, limit = (0, config.num_hidden_layers), max(workload.batches)
    blocks = limit * blocks_for(workload.prompt_tokens + workload.new_tokens)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        open_stage = partial(Stage, ModelSource.find(folder), [layers], dtype=dtype, device=device)
        stages = {
            "Stagecoach": open_stage(max_graph_seqs=limit),
            "Stagecoach, no graphs": open_stage(max_graph_seqs=0),
        }
    for stage in stages.values():
        stage.allocate(blocks)
    if not stages["Stagecoach"].graphs:
        del stages["Stagecoach"]  # The stage has logged why it has none.

    for batch in workload.batches:
        prompts = torch.randint(config.vocab_size, (batch, workload.prompt_tokens)).tolist()
        yield Row(
            "Transformers",
            batch,
            *_time(partial(_generate_transformers, model, prompts), workload),
            None,
        )
        for name, stage in stages.items():
            generate = partial(_generate_stagecoach, stage, layers, blocks, prompts)
            samples = generate(workload.new_tokens, logprobs=0)
            error = _logprob_error(model, prompts[0], samples)
            yield Row(name, batch, *_time(generate, workload), error)


def _generate_stagecoach(
    stage: Stage,
    layers: tuple[int, int],
    blocks: int,
    prompts: Prompts,
    count: int,
    logprobs: int | None = None,
) -> list[Sample]:
    """Generate through the engine, and return the first request's samples."""
    scheduler, first = Scheduler(blocks, 1, _STEP_TOKENS, len(prompts)), []
    requests = [Request(list(p), len(p) + count, Sampling(logprobs=logprobs)) for p in prompts]
    for request in requests:
        scheduler.add(request)
    while batch := scheduler.next_batch():
        samples = stage.step(layers, batch.chunks, {})
        assert isinstance(samples, list)
        outputs = scheduler.complete(BatchResult(batch.id, samples))
        first += [output.sample for output in outputs if output.request is requests[0]]
    return first


def _generate_transformers(model: Any, prompts: Prompts, count: int) -> Any:
    ids = torch.tensor(prompts, device=model.device)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
    )
    return output.tolist()


@torch.inference_mode()
def _logprob_error(model: Any, prompt: list[int], samples: list[Sample]) -> float:
    tokens = [sample.token_id for sample in samples]
    ids = torch.tensor([prompt + tokens[:-1]], device=model.device)
    logprobs = model(ids, logits_to_keep=len(tokens)).logits[0].float().log_softmax(1)
    expected = logprobs[range(len(tokens)), tokens].cpu()
    return float((torch.tensor([sample.logprob for sample in samples]) - expected).abs().max())


def _time(generate: Callable[[int], object], workload: Workload) -> tuple[float, float]:
    """The best of a few runs. Each ends by reading its tokens, so the device has finished."""

    def once(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    runs = range(workload.repeats)
    return min(once(1) for _ in runs), min(once(workload.new_tokens) for _ in runs)


def report(rows: Iterator[Row], workload: Workload) -> None:
    print("| System | Batch | Prompt tokens/s | Decode tokens/s | Logprob error |")
    print("|---|---|---|---|---|")
    for row in rows:
        prompt = row.batch * workload.prompt_tokens / row.prompt_s
        decode = row.batch * (workload.new_tokens - 1) / (row.total_s - row.prompt_s)
        error = "" if row.logprob_error is None else f"{row.logprob_error:.3f}"
        print(
            f"| {row.system} | {row.batch} | {prompt:,.0f} | {decode:,.0f} | {error} |", flush=True
        )


def measure_products(workload: Products, device: str, dtype: str) -> Iterator[ProductRow]:
    torch.manual_seed(0)
    backend = open_backend(device, dtype, getattr(torch, dtype), threads=1)
    for (columns, depth), (name, scheme) in product(workload.shapes, workload.schemes.items()):
        piece = _random_piece(columns, depth, scheme, backend.device)
        widened, ours, theirs = piece.widened(scheme), [], []
        for _ in range(-(-workload.weights // (columns * depth))):
            quantized = backend.quantized_matrix(columns, depth, scheme)
            plain = backend.matrix(columns, depth, backend.dtype)
            quantized.write(piece)
            plain.write(widened)
            ours.append(backend.product(quantized, None))
            theirs.append(backend.product(plain, None))
        for rows in workload.rows:
            x = torch.randn(rows, depth, dtype=backend.dtype, device=backend.device)
            expected = theirs[0](x).float()
            error = float((ours[0](x) - expected).abs().max() / expected.abs().max())
            times = (_time_products(backend, side, x, workload.repeats) for side in (ours, theirs))
            yield ProductRow(name, (columns, depth), rows, quantized.nbytes, *times, error)


def _random_piece(
    columns: int, depth: int, scheme: Scheme, device: torch.device
) -> QuantizedWeight:
    limit = 16 if scheme.bits == 4 else 0x7C  # Stays below FP8's codes for infinity and NaN.
    codes = torch.randint(limit, (columns, depth), dtype=torch.uint8, device=device)
    scales = torch.rand(columns, scheme.groups(depth), device=device) / 256
    zeros = torch.full_like(scales, 8, dtype=torch.float16) if scheme.has_zeros else None
    return QuantizedWeight(codes, scales.to(scheme.scale_dtype), zeros)


def _time_products(backend: Backend, products: list[Product], x: torch.Tensor, runs: int) -> float:
    """The best time of one matmul, in seconds. As in decode, a CUDA graph hides Python's time."""

    def work() -> None:
        for multiply in products:
            multiply(x)

    replay = cuda.Recorder(backend.device).capture(work)

    def once() -> float:
        start = time.perf_counter()
        replay()
        x[0, 0].item()  # Waits for the device.
        return time.perf_counter() - start

    return min(once() for _ in range(runs)) / len(products)


def report_products(rows: Iterator[ProductRow]) -> None:
    print("| Weights | Columns, depth | Rows | µs | torch, µs | Speed-up | GB/s | Error |")
    print("|---|---|---|---|---|---|---|---|")
    for row in rows:
        print(
            f"| {row.weights} | {row.shape[0]}, {row.shape[1]} | {row.rows} "
            f"| {row.ours_s * 1e6:,.1f} | {row.torch_s * 1e6:,.1f} "
            f"| {row.torch_s / row.ours_s:.2f} | {row.nbytes / row.ours_s / 1e9:,.0f} "
            f"| {row.error:.4f} |",
            flush=True,
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--skip-tests", action="store_true", help="run only the benchmark")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        print("There is no GPU here. `pytest tests/gpu` checks the GPU path on a CPU.")
        return 1
    status = 0 if options.skip_tests else run_tests()
    versions = f"torch {torch.__version__}, Transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {options.dtype}, {versions}", flush=True)
    report(measure(FULL, "cuda:0", options.dtype), FULL)
    print()
    report_products(measure_products(PRODUCTS, "cuda:0", options.dtype))
    if status:
        print("The GPU tests failed: see above.")
    return status


if __name__ == "__main__":
    sys.exit(main())
