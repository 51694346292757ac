"""A step through the model's own `forward`. It can run any batch of any model."""

from dataclasses import dataclass

import numpy as np
import torch

from cluster.kernels.gpu import cuda
from cluster.messages import Chunk
from cluster.model.backends.base import Array, Boundary, Inputs, Outputs, Wanted
from cluster.model.batch_images import BatchImages
from cluster.model.hf.vision import VisionSpec
from cluster.model.image_encoder import ImageEncoder
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers


@dataclass
class EagerStep:
    runner: Runner
    layers: Layers
    vision: VisionSpec | None
    encoder: ImageEncoder | None

    def __post_init__(self) -> None:
        self._backend = self.runner.backend
        self.incoming = self.runner.traced_model.boundary(self.layers[0])  # One token's shapes.

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[torch.Tensor]:
        images = self._images(chunks, boundary)
        incoming = {name: self.received(boundary[name]) for name in self.incoming}
        inputs = self._backend.inputs(chunks)._replace(images=images)
        if wanted.logits_of:
            return self._run_to_head(inputs, incoming)
        outputs = self.runner.run(self.layers, inputs, incoming, wanted)
        if images and images.features is not None and images.adds_to(self.layers[1]):
            return Outputs({**outputs.boundary, "image_features": images.features}, outputs.logits)
        return outputs

    def received(self, values: Array) -> torch.Tensor:
        """A private copy, on the stage's device and in its dtype."""
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values.copy())  # Torch refuses read-only or reversed arrays.
        own = torch.empty(values.shape, dtype=self._backend.dtype, device=self._backend.device)
        return cuda.copy_in(own, values.detach())

    def random_boundary(self, tokens: int) -> Tensors:
        """For a trial batch. It is the same on every rank."""
        random = np.random.default_rng(0)
        return {
            name: self.received(random.standard_normal((tokens, *shape), np.float32))
            for name, shape in self.incoming.items()
        }

    def _run_to_head(self, inputs: Inputs, boundary: Tensors) -> Outputs[torch.Tensor]:
        runner, device, end = self.runner, self._backend.device, self.layers[1]
        every_row = torch.arange(len(inputs.token_ids), device=device)
        # A head that reads more than `hidden` cannot run apart, so it runs now on every row.
        wanted = Wanted(hidden=True, logits=end in runner.traced_model.trace.illegal_cuts)
        whole = runner.run(self.layers, inputs._replace(sampled_rows=every_row), boundary, wanted)

        def logits_of(chosen: list[int]) -> torch.Tensor:
            rows = cuda.upload(torch.tensor(chosen), device)
            if wanted.logits:
                return whole.sampled[rows]
            each, hidden = every_row[: len(rows)], whole.hidden[rows]
            own = Inputs(inputs.token_ids[rows], inputs.positions[rows], each, inputs.layout)
            return runner.run((end, end), own, {"hidden": hidden}, Wanted(logits=True)).sampled

        return Outputs(whole.boundary, None, logits_of)

    def _images(self, chunks: list[Chunk], boundary: Boundary) -> BatchImages | None:
        if not (self.vision and (images := [one for chunk in chunks for one in chunk.images])):
            return None
        features = None
        if self.encoder and not self.layers[0]:
            features = torch.cat(list(map(self.encoder.encode, images)))
        elif "image_features" in boundary:
            features = self.received(boundary["image_features"])
        return BatchImages(chunks, self.vision, features, self._backend.device)
