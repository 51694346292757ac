"""Turn an image's file into features, on the stage that has the embedding."""

import contextlib
import inspect
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from cluster.errors import ModelError
from cluster.messages import ChunkImage
from cluster.model.backends.base import Backend
from cluster.model.hf import weightless
from cluster.model.hf.image_processor import Prepared, processor_for
from cluster.model.hf.traced_model import TracedModel
from cluster.model.hf.vision import VisionModel, VisionSpec
from cluster.model.loading.loader import VISION, Loader
from cluster.model.pictures.picture import Picture

_UNFINISHED_IMAGES = 4  # Those whose later rows may yet be asked for.
_TRIAL_SIZE = 1920, 1080


class ImageEncoder:
    """It keeps nothing that a chunk does not bring again, so any image can be replayed."""

    def __init__(
        self, folder: Path, spec: VisionSpec, main: TracedModel, backend: Backend, loader: Loader
    ) -> None:
        """Every rank loads all of it."""
        own = VisionModel(spec, main.stored_dtype)
        weightless.place(own.model, backend.device, backend.dtype)
        try:
            loader.fill(own, dict(own.model.named_modules()), "loading the vision encoder", VISION)
        except ModelError as error:
            raise ModelError(f"{error}. To serve only text, give --max-images 0") from error
        self._features, self._spec = own.model.model.get_image_features, spec
        self._processor, self._backend = processor_for(folder, spec.config), backend
        self._unfinished = OrderedDict[bytes, tuple[Prepared, dict[int, torch.Tensor]]]()

    def encode(self, image: ChunkImage) -> torch.Tensor:
        """[rows, 1 + layers of deepstack, hidden size]"""
        known = self._unfinished.pop(image.digest, None)
        prepared, tiles = known or (self._processor.prepare(Picture(image.data).shown()), {})
        count = len(prepared.inputs["pixel_values"][0]) if self._spec.is_tiled else 1
        size, end = prepared.tokens // count, image.first + len(image.rows)
        # Tile by tile, a large image holds up other requests for less long.
        wanted = range(image.first // size, -(-end // size))
        tiles = {at: tiles[at] if at in tiles else self._run(prepared, at) for at in wanted}
        if end < prepared.tokens:
            self._unfinished[image.digest] = prepared, tiles
            if len(self._unfinished) > _UNFINISHED_IMAGES:
                self._unfinished.popitem(last=False)
        first = image.first % size
        return torch.cat(list(tiles.values()))[first : first + len(image.rows)]

    def trial(self) -> None:
        """Encode a screenshot's worth of pixels, for a measurement of the memory that it takes."""
        self._run(self._processor.prepare(Image.new("RGB", _TRIAL_SIZE)), 0)

    @torch.inference_mode()
    def _run(self, prepared: Prepared, tile: int) -> torch.Tensor:
        backend, inputs, given = self._backend, prepared.inputs, {}
        for name in inputs.keys() & inspect.signature(self._features).parameters:
            value = torch.as_tensor(np.asarray(inputs[name]))
            value = value[:, tile : tile + 1] if self._spec.is_tiled else value
            dtype = backend.dtype if value.is_floating_point() else None
            given[name] = value.to(backend.device, dtype)
        with torch_threads(backend.threads):  # Its attention and convolutions are torch's own.
            output = self._features(**given, return_dict=True)
        levels = [
            output.pooler_output,
            *(output.deepstack_features if self._spec.deepstack else ()),
        ]
        return torch.stack([torch.cat([*level]).flatten(0, -2) for level in levels], 1)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """They inherit the cores of the calling thread, so that leaves its NUMA domain meanwhile."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux pins, and it may refuse.
            own = os.sched_getaffinity(0)
            os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
            stack.callback(os.sched_setaffinity, 0, own)
        stack.callback(torch.set_num_threads, 1)
        torch.set_num_threads(count)
        yield
