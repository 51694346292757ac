"""How long planning takes, and plans on paper for large models: `python -m benchmarks.planning`."""

import json
import random
import tempfile
import time
from pathlib import Path

from cluster.config import load_settings
from cluster.errors import CapacityError
from cluster.plan.choosing.planner import plan_pipeline
from cluster.plan.description import ModelDescription
from cluster.plan.nodes import GB, Link, Node, Speed, read_nodes
from cluster.runtime.model_info import inspect_model

CLUSTERS = Path(__file__).parent.parent / "configs/clusters"
CONTEXT = 8192


def llama(layers: int, hidden: int, intermediate: int) -> ModelDescription:
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": CONTEXT,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return inspect_model(load_settings(folder)).description


def time_planning() -> None:
    model, draw = llama(128, 8192, 28672), random.Random(0)
    nodes = [
        Node(
            f"n{i}", f"n{i}", 8, 0, gpu_memory_bytes=int(draw.uniform(8, 48) * GB),
            speed=Speed(draw.uniform(200e9, 2000e9), draw.uniform(20e12, 300e12)),
            gpus=1, link=Link(draw.uniform(1e-4, 1e-3), draw.uniform(1e8, 1e10)),
        )
        for i in range(64)
    ]  # fmt: skip
    for stages in (None, 32):
        start = time.perf_counter()
        plan = plan_pipeline(model, nodes, load_settings("m", stages=stages))
        seconds = time.perf_counter() - start
        print(f"128 layers, 64 nodes, --stages {stages}: {seconds:.2f} s, {len(plan.stages)} used")


def on_paper(name: str, model: ModelDescription, cluster: str) -> None:
    nodes = read_nodes(str(CLUSTERS / cluster))
    order = [node.id for node in nodes for _ in range(node.gpus)]
    share, rest = divmod(len(model.layers), len(order))
    even = {"layers": [share + (i < rest) for i in range(len(order))], "nodes": order}
    for split, given in {"even": even, "planned": {}, "planned, --tp auto": {"tp": "auto"}}.items():
        try:
            plan = plan_pipeline(model, nodes, load_settings("m", **given))
        except CapacityError as error:
            print(f"| {name} | {split} | {error} | | | |")
            continue
        layers = " ".join(str(part.end - part.start) for part in plan.ranges)
        times = f"{1e3 * plan.slowest_s:.1f} ms | {1e3 * plan.latency_s:.0f} ms"
        degree = plan.stages[0].device.ranks
        print(f"| {name} | {split} | {layers} (tp {degree}) | {times} | {plan.kv_tokens:,} |")


if __name__ == "__main__":
    time_planning()
    print(
        "\n| Model | Split | Layers | Slowest stage | All stages | KV tokens |\n" + "|---" * 6 + "|"
    )
    on_paper("70B", llama(80, 8192, 28672), "8x24gb.yaml")
    on_paper("405B", llama(126, 16384, 53248), "16-mixed.yaml")
