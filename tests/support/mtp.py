"""Tiny models with an MTP layer, which Transformers does not save."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.checkpoints import FILE


def save_with_mtp(folder, family, **options):
    """Under the names that DeepSeek publishes or, for Qwen's types, Qwen."""
    layer, count = "model.layers.4.", "num_nextn_predict_layers"
    own = [layer + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    if family.startswith("qwen"):
        layer, count = "mtp.layers.0.", "mtp_num_hidden_layers"
        own = [
            f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
        ]
    model = tiny.save_model(folder, family, **{count: 1} | options)
    tensors = load_file(Path(model, FILE))
    size, last = len(tensors["model.norm.weight"]), "model.layers.3."
    tensors |= {k.replace(last, layer): v.flip(0) for k, v in tensors.items() if k.startswith(last)}
    tensors |= {f"{name}.weight": 1 + 0.2 * torch.randn(size) for name in own[:3]}
    tensors[f"{own[3]}.weight"] = 0.15 * torch.randn(size, 2 * size)
    save_file(tensors, Path(model, FILE))
    return model
