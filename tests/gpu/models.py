"""Tiny models made smaller still, since the interpreter takes milliseconds for each program."""

import random

import torch

from tests.gpu import DEVICE
from tests.support import tiny
from tests.support.in_process import stage_of
from tests.support.tiny_configs import settings_for

WHOLE = (0, 2)


def save_two_layers(folder, family="llama", dtype=torch.float32, **overrides):
    sizes = {"num_hidden_layers": 2}
    usual = tiny.FAMILIES[family] if family in tiny.FAMILIES else settings_for(family)
    if family in tiny.FAMILIES:
        sizes["num_attention_heads"] = 2
    if "num_key_value_heads" in usual and family in tiny.FAMILIES:
        sizes["num_key_value_heads"] = 1
    sizes |= {name: usual[name][:2] for name in ("layer_types", "mlp_layer_types") if name in usual}
    if family == "bamba":
        sizes["attn_layer_indices"] = [1]
    if family == "smollm3":
        sizes["no_rope_layers"] = [1, 0]
    return tiny.save_model(folder, family, dtype, **sizes | overrides)


def open_stage(model, ranges=(WHOLE,), blocks=8, **options):
    stage = stage_of(model, ranges, **{"device": DEVICE} | options)
    stage.allocate(blocks, 2)
    return stage


def random_prompts(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(tiny.VOCAB) for _ in range(length)] for length in lengths]
