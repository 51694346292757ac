"""A step through the model's own `forward`. It can run any batch of any model."""

from collections.abc import Callable

import torch

from cluster.kernels.gpu import cuda
from cluster.messages import Chunk
from cluster.model.backends.base import Array, Boundary, Inputs, Outputs, Wanted, received
from cluster.model.batch_images import BatchImages
from cluster.model.hf.vision import VisionSpec
from cluster.model.image_encoder import ImageEncoder
from cluster.model.runner import Runner, Tensors
from cluster.model.spec import Layers


class EagerStep:
    def __init__(
        self,
        runner: Runner,
        layers: Layers,
        vision: VisionSpec | None,
        encoder: ImageEncoder | None,
    ) -> None:
        self._runner, self._backend, self._layers = runner, runner.backend, layers
        self._vision, self._encoder = vision, encoder
        self._names = list(runner.traced_model.boundary(layers[0]))

    def run(self, chunks: list[Chunk], boundary: Boundary, wanted: Wanted) -> Outputs[Array]:
        backend, layers, images = self._backend, self._layers, self._images(chunks, boundary)
        incoming = {name: received(backend, boundary[name]) for name in self._names}
        inputs = backend.inputs(chunks)._replace(images=images)
        if wanted.logits_of:
            return self._run_to_head(inputs, incoming)
        outgoing, logits, _ = self._runner.run(layers, inputs, incoming, wanted)
        exported = {name: backend.export(tensor) for name, tensor in outgoing.items()}
        if images and images.features is not None and images.adds_to(layers[1]):
            exported["image_features"] = backend.export(images.features)
        return Outputs(exported, None if logits is None else backend.export(logits))

    def _run_to_head(self, inputs: Inputs, boundary: Tensors) -> Outputs[Array]:
        runner, device, end = self._runner, self._backend.device, self._layers[1]
        head: Callable[[torch.Tensor], torch.Tensor]
        if end in runner.traced_model.trace.illegal_cuts:  # The head reads more than `hidden`.
            inputs = inputs._replace(
                sampled_rows=torch.arange(len(inputs.token_ids), device=device)
            )
            output = runner.run(self._layers, inputs, boundary, Wanted(hidden=True, logits=True))
            head = output.sampled.__getitem__
        else:
            output = runner.run(self._layers, inputs, boundary)

            def head(rows: torch.Tensor) -> torch.Tensor:
                each, hidden = torch.arange(len(rows), device=device), output.hidden[rows]
                own = Inputs(inputs.token_ids[rows], inputs.positions[rows], each, inputs.layout)
                return runner.run((end, end), own, {"hidden": hidden}, Wanted(logits=True)).sampled

        def logits_of(rows: list[int]) -> Array:
            return self._backend.export(head(cuda.upload(torch.tensor(rows), device)))

        return Outputs({"hidden": self._backend.export(output.hidden)}, None, logits_of)

    def _images(self, chunks: list[Chunk], boundary: Boundary) -> BatchImages | None:
        if not (self._vision and (images := [one for chunk in chunks for one in chunk.images])):
            return None
        features = None
        if self._encoder and not self._layers[0]:
            features = torch.cat(list(map(self._encoder.encode, images)))
        elif "image_features" in boundary:
            features = received(self._backend, boundary["image_features"])
        return BatchImages(chunks, self._vision, features, self._backend.device)
