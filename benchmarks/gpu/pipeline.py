"""Two GPU stages on a private Ray, through a kill and a move. One GPU is enough, or none."""

import argparse
import asyncio
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable

import torch

from cluster.config import load_settings
from cluster.engine.request import Output, Request
from cluster.errors import PipelineError
from cluster.messages import Sampling
from cluster.runtime.executor.ray_executor import RayExecutor
from cluster.runtime.model_info import inspect_model
from cluster.runtime.pipeline import Pipeline
from tests.support import tiny
from tests.support.claimed_gpus import claimed_gpus

_PROMPT = [5, 80, 211, 17]
_SIZES = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}


async def stream_through(pipeline: Pipeline, fault: Callable[[], Awaitable[None]]) -> list[int]:
    """One greedy stream, from before `fault` until two tokens after it."""
    outputs = asyncio.Queue[Output | PipelineError]()
    request = Request(list(_PROMPT), pipeline.max_model_len, Sampling())
    pipeline.submit(request, outputs.put_nowait)

    async def next_token() -> None:
        if isinstance(output := await outputs.get(), PipelineError):
            raise output

    await next_token()
    await fault()
    length = min(len(request.tokens) + 2, request.max_length)
    while len(request.tokens) < length:
        await next_token()
    pipeline.abort(request)
    return request.tokens


async def run(model: str, link: str) -> None:
    # NCCL is asked for by name, so that a fallback cannot pass for it.
    chosen = {"link": "collective" if link == "nccl" else "auto", "dtype": "float32"}
    settings = load_settings(
        model, layers=[1, 2], max_num_seqs=2, max_num_batched_tokens=8, **chosen
    )
    pipeline = Pipeline(inspect_model(settings), settings.pipeline, RayExecutor())

    def pids() -> list[int]:
        return [stage["pids"][0] for stage in pipeline.describe()["stages"]]

    async def kill() -> None:
        survivor, victim = pids()
        os.kill(victim, signal.SIGKILL)
        while not pipeline.describe()["recoveries"]:
            await asyncio.sleep(0.1)
        assert pids()[0] == survivor, "the other stage was lost too"

    try:
        await pipeline.start()
        faults = {"kill": kill, "move": lambda: pipeline.repartition({"layers": [2, 1]})}
        for name, fault in faults.items():
            tokens = await stream_through(pipeline, fault)
            logits = tiny.oracle_logits(model, tokens[:-1])[len(_PROMPT) - 1 :]
            taken = logits[range(len(logits)), tokens[len(_PROMPT) :]]
            assert (logits.amax(1) - taken).max() < 1e-3, f"a token changed in the {name}"
            state = pipeline.describe()
            assert state["stages"][1]["link"] == link, state["stages"]
            print(f"{name}: {len(logits)} tokens as Transformers'; {state['events'][-1]['detail']}")
    finally:
        pipeline.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("link", choices=["socket", "nccl"])
    link = parser.parse_args().link
    # Stages that share a GPU use sockets.
    with (
        tempfile.TemporaryDirectory() as folder,
        claimed_gpus(2 if link == "nccl" else 1, real=torch.cuda.device_count()),
    ):
        asyncio.run(run(tiny.save_model(folder, **_SIZES, max_position_embeddings=8192), link))


if __name__ == "__main__":
    main()
