"""Guess the token after each sampled one, with the model's MTP layer.

The layer's KV is in the same blocks as the main layers'. That of a block's last token depends on
the token after it, which the prefix cache does not cover. This can only cost a wrong guess.
"""

import torch

from cluster.checkpoint.weights import Weights
from cluster.errors import ModelError
from cluster.messages import Chunk, Sample
from cluster.model.backends.base import Array, Backend, Outputs, Wanted
from cluster.model.heads.lm import LmHead
from cluster.model.hf.mtp import MtpModel
from cluster.model.hf.traced_model import TracedModel
from cluster.model.loading.loader import HEAD, Loader
from cluster.model.runner import Runner
from cluster.model.spec import StageSpec


class MtpHead(LmHead):
    def __init__(
        self, spec: StageSpec, model: TracedModel, backend: Backend, weights: Weights
    ) -> None:
        super().__init__(spec, model, backend, weights)
        self._mtp = MtpModel(spec.source.folder(), model, spec.quantize)
        self._mtp.check_stored(weights.names())

    def load(self, loader: Loader) -> None:
        self._mtp.place(self.backend.device, self.backend.dtype)
        try:
            loader.fill(self._mtp, self._mtp.modules_of(0, 1), "loading the MTP layer", HEAD)
        except ModelError as error:
            raise ModelError(f"--draft mtp cannot load the MTP layer: {error}") from error
        self.runners = [Runner(self._mtp, self.backend, [(0, 1)], self._mtp.shapes)]

    def wanted(self, chunks: list[Chunk]) -> Wanted:
        return super().wanted(chunks)._replace(hidden=True)

    @torch.inference_mode()
    def answer(self, chunks: list[Chunk], outputs: Outputs[Array]) -> list[Sample]:
        samples = super().answer(chunks, outputs)
        backend, drawn, shifted = self.backend, iter(samples), []
        for chunk in chunks:
            following = max(0, next(drawn).token_id) if chunk.sampling else chunk.next_token or 0
            shifted.append(chunk._replace(token_ids=[*chunk.token_ids[1:], following]))
        # With the request's seed it makes the same draw, and so more often the same choice.
        wanted = [
            (chunk.sampling._replace(logits_edits=None, logprobs=0), chunk.end + 1)
            for chunk in chunks
            if chunk.sampling
        ]
        self._mtp.hidden = self.model.base.norm(torch.as_tensor(outputs.hidden))
        own = self.runners[0].run((0, 1), backend.inputs(shifted), {}, Wanted(logits=bool(wanted)))
        for index, guess in enumerate(backend.sample(own.sampled, wanted) if wanted else ()):
            if not guess.error:
                samples[index] = samples[index]._replace(
                    guess=(guess.token_id, guess.logprob or 0.0)
                )
        return samples
