"""On the last stage, guess the token after each sampled one with the model's MTP layer.

The layer's KV is in the same blocks as the main layers'. That of a block's last token depends on
the token after it, which the prefix cache does not cover. This can only cost a wrong guess.
"""

from dataclasses import dataclass

import torch

from cluster.messages import Chunk, Sample
from cluster.model.hf.mtp import MtpModel
from cluster.model.runner import Runner


@dataclass(frozen=True)
class MtpHead:
    model: MtpModel
    runner: Runner
    main: Runner

    @torch.inference_mode()
    def guess(
        self, chunks: list[Chunk], hidden: torch.Tensor, samples: list[Sample]
    ) -> list[Sample]:
        """`samples` with their guesses. `hidden` is the output of the main model's last layer."""
        backend, drawn, shifted = self.runner.backend, iter(samples), []
        for chunk in chunks:
            following = max(0, next(drawn).token_id) if chunk.sampling else chunk.next_token or 0
            shifted.append(chunk._replace(token_ids=[*chunk.token_ids[1:], following]))
        self.model.hidden = self.main.traced_model.base.norm(hidden)
        output = self.runner.run((0, 1), backend.inputs(shifted), {}, head=bool(samples))
        # With the request's seed it makes the same draw, and so more often the same choice.
        wanted = [
            (chunk.sampling._replace(logits_edits=None, logprobs=0), chunk.end + 1)
            for chunk in chunks
            if chunk.sampling
        ]
        guesses = backend.sample(backend.export(output["logits"]), wanted) if samples else []
        return [
            sample if guess.error else sample._replace(guess=(guess.token_id, guess.logprob or 0.0))
            for sample, guess in zip(samples, guesses, strict=True)
        ]
