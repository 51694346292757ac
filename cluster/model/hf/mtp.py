"""A model's first multi-token-prediction layer, as a model of one layer.

It reads a position's final hidden state and the next token, and predicts the token after that. It
shares the embedding and the LM head, and has a final norm of its own.
"""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from cluster.errors import ConfigError, ModelError
from cluster.model.hf import weightless
from cluster.model.hf.traced_model import TracedModel
from cluster.model.layers.linear import PackedLinear

_COUNTS = "num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers"
_LAYER = "model.layers.0."
# From published names, by DeepSeek's convention and by Qwen's. N is the number of main layers.
_RENAMINGS = {
    r"(model\.layers\.N\.shared_head\.|mtp\.)norm\.": "model.norm.",
    r"model\.layers\.N\.|mtp\.layers\.0\.": _LAYER,
    r"mtp\.fc\.": f"{_LAYER}eh_proj.",
    r"mtp\.pre_fc_norm_embedding\.": f"{_LAYER}enorm.",
    r"mtp\.pre_fc_norm_hidden\.": f"{_LAYER}hnorm.",
}
_MAIN_ONLY = re.compile(r"(^|\.)layers\.\d+\.|(^|model\.)norm\.weight$")
# The types whose MTP layer is a decoder layer behind two norms and a projection, by those names.
_TYPES = (
    "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa",
    "qwen3_5_moe_text", "qwen3_5_text",
)  # fmt: skip


class MtpModel(TracedModel):
    def __init__(self, folder: Path, main: TracedModel, quantize: str | None = None) -> None:
        self._renamings = {
            re.compile(pattern.replace("N", str(len(main.layers)))): name
            for pattern, name in _RENAMINGS.items()
        }
        layout = main.family.quantization and main.family.quantization.renamed(self.own_name)
        family = main.family._replace(config=_config(main), quantization=layout)
        super().__init__(folder, quantize, family)
        layer, size = self.layers[0], self.config.hidden_size
        layer.enorm, layer.hnorm = (copy.deepcopy(self.base.norm) for _ in range(2))
        layer.eh_proj = PackedLinear(nn.Linear(2 * size, size, bias=False, device="meta"))
        weightless.empty(layer, torch.device("cpu"), torch.float32)
        self.hidden = torch.empty(0)  # The main model's, after its final norm. Set before each run.
        layer.register_forward_pre_hook(self._join)

    def own_name(self, stored: str) -> str | None:
        for pattern, name in self._renamings.items():
            if match := pattern.match(stored.removeprefix("language_model.")):
                return name + match.string[match.end() :]
        return None if _MAIN_ONLY.search(stored) else stored

    def check_stored(self, names: list[str]) -> None:
        """Many quantized checkpoints drop the layer, and leave it in their config."""
        if not any((self.own_name(name) or "").startswith(_LAYER) for name in names):
            raise ModelError("--draft mtp needs MTP layers, and this checkpoint stores none")

    def _join(self, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        both = torch.cat([layer.enorm(args[0]), layer.hnorm(self.hidden[None])], -1)
        return layer.eh_proj(both), *args[1:]


def _config(main: TracedModel) -> PreTrainedConfig:
    config = copy.deepcopy(main.config)
    if config.model_type not in _TYPES:
        raise ConfigError(
            f"--draft mtp cannot read the MTP layers of {config.model_type!r}, "
            f"only those of {', '.join(_TYPES)}"
        )
    if not any(getattr(config, name, 0) for name in _COUNTS):
        raise ConfigError("--draft mtp needs MTP layers, and this model's config names none")
    for name in "layer_types", "mlp_layer_types":
        if kinds := getattr(config, name, None):
            setattr(config, name, [kinds[-1].replace("linear", "full")])
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    config.indexer_types = ["full"]
    return config
