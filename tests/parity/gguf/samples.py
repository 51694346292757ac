"""The sample files, and Transformers reading them."""

import functools
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cluster.checkpoint import causal_lm
from cluster.checkpoint.gguf.blocks import TYPES
from cluster.checkpoint.quantized import ModelWeights
from cluster.checkpoint.source import ModelSource
from cluster.checkpoint.weights import Weights
from cluster.messages import Chunk, Sampling
from cluster.model.hf.families import read_family
from cluster.model.hf.traced_model import TracedModel
from tests.support.in_process import PROMPTS, Chain

FOLDER = Path(__file__).with_name("files")
NAMES = sorted(path.stem for path in FOLDER.glob("*.gguf"))
# Transformers cannot read these. Each has the logits of the model that it was made from beside it.
LOSSLESS = sorted(path.stem for path in FOLDER.glob("*.npy"))


def sample(name):
    return FOLDER / f"{name}.gguf"


def two_stages(path, **options):
    """Cut where it first can be."""
    layers = TracedModel(ModelSource.find(str(path)).folder()).describe("auto").layers
    cuts = [index for index, layer in enumerate(layers) if index and layer.can_begin_range]
    return Chain(str(path), (0, *cuts[:1], len(layers)), **options)


def mtp_guess(model):
    """The token that the MTP layer of a model of two layers guesses, and its logprob."""
    chain = Chain(str(model), (0, 2), head="mtp")
    chain.allocate(1, chain.pools())
    return chain.step([Chunk(PROMPTS[1], 0, [0], Sampling(), 0)])[0].guess


@functools.lru_cache(maxsize=2)
def oracle(path, with_our_config=False):
    """Our config has the settings that the file states and Transformers leaves out."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options["dtype"] = torch.float32
    if with_our_config:
        options["config"] = AutoConfig.from_pretrained(ModelSource.find(str(path)).folder())
        del options["config"].quantization_config
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, **options).eval()


@torch.inference_mode()
def oracle_logits(path, tokens, with_our_config=False):
    model = oracle(path, with_our_config)
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def read_into_transformers(path):
    source = ModelSource.find(str(path))
    family = read_family(source.folder())
    weights = ModelWeights(Weights(source, lambda *_: None), family.quantization)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = causal_lm.build(family.config, dtype=torch.float32, **options).eval()
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            matrix = weights.matrix(name, weights.plain.gguf.parameters[name].is_transposed)
            tensor.copy_(matrix.widened() if matrix else weights.read(name))
    for name, other in model.all_tied_weights_keys.items():
        model.get_parameter(name).data = model.get_parameter(other).data
    return model


def oracle_greedy(path, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle_logits(path, tokens, True)[-1].argmax()))
    return tokens[len(prompt) :]


def random_blocks(name, rows, depth, seed=0, largest=0.01):
    """Any bytes, but for those of the floats, which are of a usual size."""
    draw, kind = np.random.default_rng(seed), TYPES[name]
    fields = []
    for size in kind.sizes:
        shape = rows, depth // kind.weights, size
        if size == 2:
            halves = draw.uniform(-largest, largest, (*shape[:2], 1)).astype(np.float16)
            fields.append(halves.view(np.uint8))
        else:
            fields.append(draw.integers(*((120, 128) if size == 1 else (256,)), size=shape))
    if name == "NVFP4":
        fields[0] &= 0x1F
    if name == "IQ1_M":  # The top of its float16.
        fields[-1][..., -1] = fields[-1][..., -1] & 0x8F | 0x10
    return np.concatenate(fields, 2).astype(np.uint8).reshape(rows, -1)


def assert_as_transformers(path, prompts, results, with_our_config=False):
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        right = oracle_logits(path, prompt + tokens[:-1], with_our_config)[-len(tokens) :]
        assert np.abs(logits - right).max() < 1e-3 and np.ptp(right, axis=1).min() > 0.1
        assert tokens == right.argmax(axis=1).tolist()
