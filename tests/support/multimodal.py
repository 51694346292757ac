"""Tiny models that take images, each with Transformers' processor, and their oracle."""

import base64
import importlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from cluster.model.hf.image_processor import processor_for
from tests.support import tiny
from tests.support.tiny_configs import settings_for

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content if m.role == 'user' or p.type == 'text' %}"
    "{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endfor %}[assistant]"
)
_SMALL = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4}
_VIT = _SMALL | {"num_hidden_layers": 2, "num_attention_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>"},
    "written": "(<|image_pad|>)",
    "vision": _SMALL | {"depth": 3, "num_heads": 2, "out_hidden_size": 48},
    "text": {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}},
    "processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 256, "longest_edge": 4096},
    },
}
_QWEN_VL = _QWEN | {"vision": _QWEN["vision"] | {"deepstack_visual_indexes": [0, 1]}}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_GEMMA_4 = {
    "tokens": _GEMMA_TOKENS | {"boa_token": "<boa>", "eoa_token": "<eoa>"},
    "written": "<soft>",
    "vision": _VIT | {"num_key_value_heads": 2, "head_dim": 16, "use_clipped_linears": False},
    "processor": {
        "image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70
    },
}  # fmt: skip
# By model type, and after a comma what is special.
FAMILIES = {
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": {
        "tokens": _GEMMA_TOKENS,
        "written": "<boi>",
        "vision": _VIT | {"image_size": 48},
        "text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
        "whole": {"mm_tokens_per_image": 36},
        "processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 48, "width": 48},
        },
        "options": {"image_seq_length": 36},
    },
    "gemma4": _GEMMA_4,
    "gemma4, bidirectional": _GEMMA_4 | {"text": {"use_bidirectional_attention": "vision"}},
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "written": "[IMG]",
        "vision": _VIT | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
        "processor": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 4,
            "size": {"longest_edge": 64},
        },
        "options": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "idefics3": {
        "tokens": {"image_token": "<image>", "fake_token": "<fake_token_around_image>"},
        "written": "<image>",
        "vision": _VIT | {"image_size": 24},
        "whole": {"scale_factor": 2},
        "processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        "options": {"image_seq_len": 9},
    },
}


def save(folder, name):
    own, kind, folder = FAMILIES[name], name.partition(",")[0], Path(folder)
    settings = settings_for(kind) | own.get("whole", {})
    settings["text_config"] |= own.get("text", {})
    settings["vision_config"] = dict(own["vision"])
    settings["audio_config"] = None
    config = transformers.AutoConfig.for_model(kind, **settings)
    core = tiny.byte_tokenizer().backend_tokenizer
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", extra_special_tokens=own["tokens"]
    )
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", own["written"])
    config.image_token_id = tokenizer.convert_tokens_to_ids(own["tokens"]["image_token"])
    tiny.save_config(folder, config)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(own["processor"]))
    (folder / "processor_config.json").write_text(json.dumps(own.get("options", {})))
    return str(folder)


def noise(seed, width=56, height=40):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def url_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*parts):
    """The messages of a user who sends these texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def _processor(folder, config):
    if config.model_type != "mistral3":
        return processor_for(folder, config)._loaded
    # The class imports one function from a module that needs torchvision, and this one has it too.
    prefix = "transformers.models.pixtral."
    plain = importlib.import_module(f"{prefix}image_processing_pil_pixtral")
    sys.modules.setdefault(f"{prefix}image_processing_pixtral", plain)
    return importlib.import_module(f"{prefix}processing_pixtral").PixtralProcessor.from_pretrained(
        folder
    )


@torch.inference_mode()
def oracle(model, parts, count, processor=None):
    """Transformers' prompt for `asking(*parts)`, its greedy tokens, and their logprobs."""
    reference = tiny.oracle(model)
    processor = processor or _processor(Path(model), reference.config)
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in parts
    ]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    images = [[part for part in parts if not isinstance(part, str)]]
    plain = {"return_tensors": "pt", "add_special_tokens": False, "padding": False}
    inputs = processor(text=[text], images=images, **plain)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "output_logits": True}
    made = reference.generate(
        **inputs, max_new_tokens=count, return_dict_in_generate=True, **options
    )
    tokens = made.sequences[0, -count:].tolist()
    logprobs = torch.cat(made.logits).log_softmax(1)[range(count), tokens]
    return inputs["input_ids"][0].tolist(), tokens, logprobs.tolist()
