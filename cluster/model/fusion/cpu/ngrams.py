"""A mixer that embeds n-grams and convolves them. All between those two is taped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster.kernels.cpu.layers import convolution
from cluster.messages import Chunk
from cluster.model.fusion.cpu.recurrent import write_convolution
from cluster.model.fusion.cpu.wiring import Swap, Wiring
from cluster.model.fusion.trial import Call, Unfit
from cluster.model.layers.recurrent import Mixer
from cluster.model.runner import Runner

_INPUTS, _IDS = ("conv", 1), ("conv", 2)


def swaps_of(mixer: Mixer, wiring: Wiring, runner: Runner) -> list[Swap]:
    module, shapes = mixer.module, {key: shape for key, shape, _ in mixer.trace.states}
    if shapes.keys() != {_INPUTS, _IDS} or not hasattr(module, "ple_embedding"):
        raise Unfit
    record, (channels, kept) = np.zeros(1, convolution.CONVOLUTION), shapes[_INPUTS]
    wiring.held.append(write_convolution(record[0], module.conv1d, kept, has_silu=True))
    embedding = module.ple_embedding

    def bind() -> None:
        record["states"] = mixer.slots[_INPUTS].data_ptr()

    def embed(ids: Tensor, *_: object, **__: object) -> Tensor:
        """No layer changes it, so it is an input of the graph."""
        feed_ids = wiring.feed_of(ids)

        def feed(call: Call) -> Tensor:
            return _embedded(embedding, mixer.slots[_IDS], runner.inputs.chunks, feed_ids(call))

        return wiring.fed(f"n-grams {id(mixer)}", feed, module.key_proj.in_features)

    def convolve(rows: Tensor, *_: object, **__: object) -> Tensor:
        wiring.binds.append(bind)
        return wiring.call(convolution.lone_routine_of(record), rows, channels).view(rows.shape)

    own = (module, "forward", mixer.own_forward), (module, "_short_conv", convolve)
    return [*own, (embedding, "forward", embed)]


def _embedded(embedding: Any, states: Tensor, chunks: Sequence[Chunk], ids: Tensor) -> Tensor:
    """Each chunk follows the ids that its slot keeps, and so needs no others."""
    kept, pieces, rows = states.shape[1], list[int](), list[int]()
    for chunk, own in zip(chunks, ids.split([len(one.token_ids) for one in chunks]), strict=True):
        if chunk.slot is None:
            raise ValueError("this model has recurrent state, so each chunk needs a state slot")
        pieces += (
            states[chunk.read_slot].tolist() if chunk.start else [embedding.eos_token_id] * kept
        )
        rows += range(len(pieces), len(pieces) + len(own))
        pieces += own.tolist()
        states[chunk.slot] = torch.tensor(pieces[-kept:])
    return embedding(torch.tensor([pieces]), None)[0, rows]
