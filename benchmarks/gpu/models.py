"""Models in published shapes, with random weights that are made on the device and never stored."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from cluster.checkpoint.joined import Slice
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import TensorInfo, Weights
from cluster.kernels.gpu import cuda
from cluster.model.spec import StageSpec
from cluster.model.stage import Stage

NAMES = {"dense": "Llama 3.1 8B", "experts": "Qwen3-30B-A3B"}
_PUBLISHED = {
    "dense": {
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096,
        "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128,
    },
    "experts": {
        "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048,
        "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}  # fmt: skip
_TINY = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    "num_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip


def config_of(kind: str, tiny: bool, **changes: Any) -> Any:
    sizes = {k: _TINY.get(k, v) if tiny else v for k, v in _PUBLISHED[kind].items()}
    return transformers.AutoConfig.for_model(**sizes | changes, max_position_embeddings=40_960)


def shapes_of(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


class RandomWeights(Weights):
    def __init__(self, config: Any, device: torch.device) -> None:
        self._shapes, self._device = shapes_of(config), device
        self.gguf = None

    def names(self) -> list[str]:
        return list(self._shapes)

    def info(self, name: str) -> TensorInfo:
        return TensorInfo(tuple(self._shapes[name]), torch.bfloat16)

    def read(self, name: str, part: Slice | None = None) -> torch.Tensor:
        shape = part.shape_in(self._shapes[name]) if part else self._shapes[name]
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if len(shape) == 1:
            return values.fill_(1)
        # Large embeddings keep tokens apart through the layers, so they choose different experts.
        return values.normal_(0, 1 if "embed" in name else 0.01)

    def prefetch(self, names: Iterable[str]) -> None:
        """They are made when they are read."""

    def pieces(self, name: str, part: Slice | None = None) -> Iterator[tuple[int, torch.Tensor]]:
        yield 0, self.read(name, part)


def random_stage(config: Any, device: str, blocks: int, **options: Any) -> Stage:
    """The whole model on one stage, with a KV pool that is already full of random values."""
    torch.manual_seed(0)
    weights, layers = RandomWeights(config, cuda.find_device(device)), (0, config.num_hidden_layers)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        stage = Stage(
            StageSpec(ModelSource.find(folder), [layers], device, **options), weights=weights
        )
    stage.warm_up()
    stage.allocate(blocks)
    for cache in stage._runner.caches.values():
        cache.keys.normal_()
        cache.values.normal_()
    return stage
